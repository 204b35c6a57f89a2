"""Kills a full-sized run at random moments until it ends, and compares it with an unbroken one."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOPDT = [sys.executable, "-m", "loopdt"]
TRAIN = [*LOOPDT, "train", "data", "--loops=2", "--steps=1500", "--checkpoint-every=20", "--out"]


def main(folder):
    def run(*command, timeout=None):
        subprocess.run(command, cwd=folder, timeout=timeout, check=True, capture_output=True)

    run(*LOOPDT, "collect", "loopdt/KeyToDoor-3x3-v0", "--out=data")
    started = time.perf_counter()
    run(*TRAIN, "unbroken")
    seconds = time.perf_counter() - started
    moments, kills = random.Random(0), 0
    while True:
        try:
            # The range grows, so that the run ends even where start-up takes most of its time.
            run(*TRAIN, "killed", timeout=seconds * moments.uniform(0.05, 0.3 + kills / 100))
            break
        except subprocess.TimeoutExpired:
            kills += 1
    policies = {path.read_bytes() for path in folder.glob("*/policy.safetensors")}
    starts = (folder / "killed" / "run.json").read_text().count("from_step")
    print(f"{kills} kills, {starts} stretches of training, same policy file: {len(policies) == 1}")
    sys.exit(len(policies) != 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
