"""Runs jobs side by side, each in a process whose death costs only that job."""

import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

import loky
import psutil
import torch

from loopdt.specs.errors import LoopdtError
from loopdt.studies.job import Job, execute
from loopdt.training.hardware import choose_device

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# loky starts processes with `python -m` and `python -c`, which otherwise put the working directory
# first on `sys.path`. A worker then switches to the caller's `sys.path`.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}


class Failure(NamedTuple):
    reason: str
    traceback: str


Outcome = dict[str, Any] | Failure


class Worker(Protocol):
    def start(self, job: Job) -> Future[Outcome]: ...

    def stop(self) -> None:
        """End what it is doing. It can be started again."""


@contextmanager
def local_workers(device: str, count: int | None) -> Iterator[Sequence[Worker]]:
    yield [_Process(each) for each in choose_devices(device, count)]


def choose_devices(device: str, workers: int | None) -> list[str]:
    """A device for each worker. By default there is one for each GPU, or else for each core."""
    devices = [str(choose_device(device))]
    if devices == ["cpu"]:
        return devices * (workers or loky.cpu_count())
    if device in ("auto", "cuda"):
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return list(islice(cycle(devices), workers or len(devices)))


def run_jobs(jobs: Sequence[Job], workers: Sequence[Worker]) -> Generator[tuple[Job, Outcome]]:
    """Each job as it ends, with its result or the reason that it failed."""
    waiting = iter(jobs)
    running: dict[Future[Outcome], tuple[Worker, Job]] = {}
    try:
        for worker, job in zip(workers, waiting, strict=False):
            running[worker.start(job)] = worker, job
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, job = running.pop(future)
                if error := future.exception():
                    worker.stop()  # a failure can leave a process, or its GPU, in any state
                if following := next(waiting, None):
                    running[worker.start(following)] = worker, following
                yield job, failure(error) if error else future.result()
    finally:
        for worker in workers:
            worker.stop()


class _Process:
    """A pool of one process, since a larger pool fails all its jobs when any process dies."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._pool: loky.ProcessPoolExecutor | None = None

    def start(self, job: Job) -> Future[Outcome]:
        # The pool also starts resource tracker processes, to which `env` does not apply.
        with _override_environment(_SAFE_PATH):
            # Unlike the standard library's pool, loky does not run the caller's script again.
            self._pool = self._pool or loky.ProcessPoolExecutor(
                1, initializer=_end_with, initargs=(os.getpid(),), env=ONE_THREAD | _SAFE_PATH
            )
            return self._pool.submit(execute, job, self.device)

    def stop(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        self._pool = None


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _end_with(parent: int) -> None:
    """A worker that outlived a killed study would keep its run locked."""

    def watch() -> None:
        psutil.wait_procs([psutil.Process(parent)])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def failure(error: BaseException) -> Failure:
    reason = str(error) if isinstance(error, LoopdtError) else f"{type(error).__name__}: {error}"
    if isinstance(error, loky.BrokenProcessPool):
        reason = "Its process died. It may have run out of memory, so try fewer workers."
    return Failure(reason, str(error.__cause__ or error))  # loky's cause is the worker's traceback
