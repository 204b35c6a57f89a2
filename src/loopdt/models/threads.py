"""Keeps torch's CPU threads fast when other processes compete for the cores.

After each parallel operation, GNU OpenMP's threads spin for 300,000 iterations. That is fastest on
an idle machine. On a busy one it takes the core from the thread that they wait for, and a step
becomes several times slower.

`OMP_WAIT_POLICY` is read only once, when torch is imported. But the runtime also cuts the spin to
100 iterations while it manages more threads than there are CPUs (see `GOMP_SPINCOUNT` in its
manual). So a sleeping team of that size is kept for as long as the process is being preempted. The
number of working threads never changes, and so neither do results.
"""

import ctypes
import os
import sys
import threading
import time
from functools import cache
from pathlib import Path

import torch

_SAMPLE_CPU_SECONDS = 0.2
# Threads that sleep often are rarely preempted even on a busy machine, so a quiet sample ends the
# throttling only this long after the last busy one, and only if CPUs are idle.
_HOLD_CPU_SECONDS = 5.0
# Per CPU second. A thread that shares its core is preempted after each time slice of a few ms.
_MAX_IDLE_PREEMPTION_RATE = 100


def adapt_spin_waiting() -> None:
    """Call this before each update or decision. It respects the user's own OpenMP wait settings."""
    if torch.get_num_threads() > 1 and (controller := _get_controller()):
        controller.update()


class _SpinController:
    def __init__(self, openmp: ctypes.CDLL) -> None:
        self._openmp, self._lock = openmp, threading.Lock()
        self._release: threading.Event | None = None  # ends the sleeping team, if there is one
        self._cpu_seconds, self._preemption_count = time.process_time(), _count_preemptions()
        self._hold_until = 0.0
        self._set_throttled(True)  # until the first sample, since wrongly spinning costs far more

    def update(self) -> None:
        with self._lock:
            now = time.process_time()
            if (elapsed := now - self._cpu_seconds) < _SAMPLE_CPU_SECONDS:
                return
            count = _count_preemptions()
            if count - self._preemption_count > _MAX_IDLE_PREEMPTION_RATE * elapsed:
                self._hold_until = now + _HOLD_CPU_SECONDS
            is_throttled = self._release is not None
            self._set_throttled(now <= self._hold_until or (is_throttled and not _has_idle_cpus()))
            self._cpu_seconds, self._preemption_count = now, count

    def _set_throttled(self, is_throttled: bool) -> None:
        if is_throttled and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=self._hold_team, args=[self._release], daemon=True).start()
        elif not is_throttled and self._release is not None:
            self._release.set()
            self._release = None

    def _hold_team(self, release: threading.Event) -> None:
        """Runs an empty parallel region. Its threads then sleep until this thread ends."""
        no_op = ctypes.CDLL(None).getpid
        self._openmp.GOMP_parallel(no_op, None, (os.process_cpu_count() or 1) + 1, 0)
        release.wait()


@cache
def _get_controller() -> _SpinController | None:
    if sys.platform != "linux" or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ):
        return None
    openmp = ctypes.CDLL(torch._C.__file__)  # symbols resolve in its dependencies too
    return _SpinController(openmp) if hasattr(openmp, "GOMP_parallel") else None


def _has_idle_cpus() -> bool:
    """Returns whether each of torch's sleeping threads could have a CPU to itself right now."""
    runnable_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return runnable_count + torch.get_num_threads() - 1 <= (os.cpu_count() or 1)


def _count_preemptions() -> int:
    import resource  # POSIX only

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
