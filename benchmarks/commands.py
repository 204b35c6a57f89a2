"""Times whole commands, start-up included, and reads their peak memory. Needs Linux.

Each D4RL file given is also trained and evaluated with no flags.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from race import measure

KEY_TO_DOOR, HOPPER = "loopdt/KeyToDoor-3x3-v0", "loopdt/Hopper-D4RL-v0"
RESULTS = Path(__file__).resolve().parent / "results"

MILLION_STEPS = """
import h5py, numpy as np
random, steps = np.random.default_rng(0), 1_000_000
sizes = {"observations": 17, "next_observations": 17, "actions": 6, "rewards": 1}
with h5py.File("halfcheetah_random-v2.hdf5", "w") as file:
    file.update({name: random.uniform(-1, 1, (steps, size)) for name, size in sizes.items()})
    file.update(terminals=np.zeros(steps), timeouts=np.arange(steps) % 1000 == 999)
"""


def timed(label, *arguments):
    seconds, peak, output = measure([sys.executable, *arguments])
    print(f"{label}: {seconds:.1f} s, {peak / 1e6:,.0f} MB", flush=True)
    return output


def command(line, *paths):
    label = " ".join(["loopdt", line, *(path.name for path in paths)])
    return timed(label, "-m", "loopdt", *line.split(), *paths)


def api(call):
    timed(f"loopdt.{call}", "-c", f"import loopdt; loopdt.{call}")


def main(files):
    print(" ", command("demo").splitlines()[1])
    command("evaluate loopdt-demo/run")
    api("evaluate('loopdt-demo/run')")
    for episodes in (6000, 300_000):
        command(f"collect {KEY_TO_DOOR} --episodes {episodes} --out {episodes}")
        api(f"collect('{KEY_TO_DOOR}', episodes={episodes})")

    command("collect loopdt/KeyChain-v0 --episodes 300000 --success-rate 0.5 --out chains")
    command("train chains --preset key-chain --loops 4 --out looped")
    for loops in ("4", "auto"):
        print(command(f"evaluate looped --episodes 2000 --loops {loops}"))
    for run in ("loopdt-demo/run", "looped"):
        command(f"probe {run}")
        api(f"probe('{run}')")
    command("report looped")
    command("report --out report", RESULTS / "coverage")
    api(f"report({str(RESULTS / 'coverage')!r}, 'report')")

    subprocess.run([sys.executable, "-c", MILLION_STEPS], check=True)
    data = "halfcheetah_random-v2.hdf5"
    command(f"inspect {data}")
    command(f"train {data} --out default --steps 100")
    api(f"train('{data}', steps=100)")
    command(f"train {data} --out paper --steps 100 --preset paper-gym --rollouts 1")
    command(f"train {data} --out iql --method iql --steps 5000")
    api(f"train('{data}', method='iql', steps=5000)")
    command("evaluate default --sweep --episodes 10")
    api("evaluate('default', sweep=True, episodes=10)")
    command("evaluate default --episodes 1 --video clip.mp4")
    api("evaluate('default', episodes=1, video='other.mp4')")
    command(f"collect {HOPPER} --policy sac --steps 5000 --out replay")
    api(f"collect('{HOPPER}', policy='sac', steps=5000)")

    for index, file in enumerate(files):
        command(f"train --out run-{index}", file)
        result = json.loads(command(f"evaluate run-{index} --json"))["results"][0]
        print(f"  score {result['normalized_score']:.1f} over {result['episodes']} episodes")


if __name__ == "__main__":
    given = [Path(name).resolve() for name in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(given)
