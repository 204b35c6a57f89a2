"""A fair clock: each library in a process of its own, taking turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE.parent / ".venv" / "peers"
WITH_PEERS = os.environ | {"PYTHONPATH": str(PEERS)}


class Side:
    """A script of `sides/`, which answers as `sides/serving.py` says."""

    def __init__(self, name):
        self.command = [sys.executable, "-W", "ignore", "-m", f"sides.{name}"]
        self.place = {"cwd": HERE, "env": WITH_PEERS if name == "d3rl" else None}
        self.process, self.fresh = None, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.communicate()
            self.errors.close()

    def work(self, work, **options):
        """A function from a number of calls to their seconds, and the last one's result."""

        def run(repeat=1):
            if not self.process:
                self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
                self.process = subprocess.Popen(self.command, **pipes, text=True, **self.place)
            print(self.request(work, options, repeat), file=self.process.stdin, flush=True)
            self.fresh = False
            if not (reply := self.process.stdout.readline()):
                self.errors.seek(0)
                sys.exit(self.errors.read()[-3000:])
            return json.loads(reply)

        return run

    def result(self, work, **options):
        return self.work(work, **options)()[1]

    def forget(self):
        """Free what earlier works set up."""
        self.fresh = True

    def whole(self, work, **options):
        """As `measure`, for a new process that does this once."""
        return measure(self.command, self.request(work, options, 1), **self.place)

    def request(self, work, options, repeat):
        request = {"work": work, "options": options, "repeat": repeat, "fresh": self.fresh}
        return json.dumps(request, default=str)


def race(runners, rounds, repeat=1, warm_up=True):
    """Each runner's median seconds, over rounds in which each has its turn."""
    times = defaultdict(list)
    for turn in range(-warm_up, rounds):
        for name, run in runners.items():
            seconds, _ = run(repeat)
            times[name] += seconds if turn >= 0 else []
    return {name: statistics.median(each) for name, each in times.items()}


def measure(command, given="", status=0, **place):
    """A new process's seconds, peak bytes and output. Needs Linux.

    A child's peak starts at its parent's, so the caller must import nothing large.
    """
    with tempfile.TemporaryFile("w+") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        started = time.perf_counter()
        process = subprocess.Popen(command, **pipes, text=True, **place)
        process.stdin.write(given)
        process.stdin.close()
        output = process.stdout.read()
        _, ended, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if os.waitstatus_to_exitcode(ended) != status:
            errors.seek(0)
            sys.exit(f"{command} failed: {errors.read()[-3000:]}")
    return seconds, usage.ru_maxrss * 1024, output
