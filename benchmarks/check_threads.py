"""Times training and evaluation with the default threads, on an idle machine and on a busy one.

The busy machine runs one spinning process for each core. One idle row keeps GNU OpenMP's own spin
count, which turns off loopdt's adaptation. Run nothing else beside it.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

ROUND_COUNT, STEP_COUNT, EPISODE_COUNT = 5, 30, 20
ENVIRONMENTS = {
    "default threads": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "default threads, spinning": {"GOMP_SPINCOUNT": "300000"},
}


def measure_workloads():
    import torch  # noqa: F401 (first, as in a user's program)

    import loopdt

    episodes, timestamps = loopdt.collect("Pendulum-v1", episodes=20), []
    policy = loopdt.train(
        episodes,
        steps=STEP_COUNT,
        rollouts=0,
        on_step=lambda *_: timestamps.append(time.perf_counter()),
    )
    start = time.perf_counter()
    loopdt.evaluate(policy, episodes=EPISODE_COUNT)
    return {"training": timestamps[-2] - timestamps[0], "evaluation": time.perf_counter() - start}


def compare_environments(label, names):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    samples = {name: [] for name in names}
    for _ in range(ROUND_COUNT):
        for name in names:
            command = [sys.executable, __file__, "--worker"]
            output = subprocess.check_output(command, env=inherited | ENVIRONMENTS[name])
            samples[name].append(json.loads(output))
    for name, runs in samples.items():
        medians = (f"{key} {statistics.median(run[key] for run in runs):.2f} s" for key in runs[0])
        print(label, name, *medians, sep=" | ", flush=True)


def main():
    if "--worker" in sys.argv:
        print(json.dumps(measure_workloads()))
        return
    compare_environments("idle", ENVIRONMENTS)
    with ExitStack() as stack:
        for _ in range(os.process_cpu_count()):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        # Spinning can take minutes here.
        compare_environments("busy", ["default threads", "one thread"])


if __name__ == "__main__":
    main()
