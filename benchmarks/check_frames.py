"""Measures the disk that a data set of frames takes, and the memory of a run on it."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import loopdt


def memory(arguments):
    """Of the whole train command, with its held-out passes and rollouts. Linux only."""
    episodes = loopdt.load_episodes(arguments.data)
    stored = sum(path.stat().st_size for path in arguments.data.iterdir())
    print(f"{episodes.steps:,} steps, {stored / episodes.observations.nbytes:.3f} frames a step")
    with TemporaryDirectory() as out:
        command = "-m", "loopdt", "train", arguments.data, "--out", out, *arguments.flags
        process, peak = psutil.Popen([sys.executable, *command], stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            usage = process.memory_info()
            peak = max(peak, usage.rss - usage.shared)  # what files back can be dropped
            time.sleep(0.005)
    assert process.returncode == 0
    print(f"peak memory beyond the page cache: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="For loopdt train")
    memory(parser.parse_args())
