"""Times a study on one worker and on two, then kills it at random moments until it ends.

All three must give the same results.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAN = """
seeds = [0, 1, 2]

[settings]
checkpoint_every = 100

[data.3x3]
env = "loopdt/KeyToDoor-3x3-v0"
episodes = 6000

[arms]
stacked = { blocks = 4, steps = 1000 }
looped = { blocks = 1, loops = 4, steps = 1000 }
"""


def main(folder):
    def study(out, workers, timeout=None):
        command = ["-m", "loopdt", "study", "plan.toml", "--out", out, "--workers", str(workers)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=folder, timeout=timeout, check=True, **quiet)
        return time.perf_counter() - started

    def results(out):
        records = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{out}/results/*"))]
        return [record | {"train_seconds": None, "machines": None} for record in records]

    (folder / "plan.toml").write_text(PLAN)
    one, two = study("one", 1), study("two", 2)
    print(f"One worker {one:.1f} s, two workers {two:.1f} s: {one / two:.2f}x")
    moments, kills = random.Random(0), 0
    while True:
        try:
            study("killed", 2, timeout=two * moments.uniform(0.15, 0.4))
            break
        except subprocess.TimeoutExpired:
            kills += 1
    same = len(results("one")) == 6 and results("one") == results("two") == results("killed")
    print(f"{kills} kills, same weights, curves and scores: {same}")
    sys.exit(not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
