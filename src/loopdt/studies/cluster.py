"""Workers on a Ray cluster. The study's folder stays on the machine that started it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from ray.job_config import JobConfig

from loopdt.data.load import load_episodes
from loopdt.specs.errors import InputError
from loopdt.specs.settings import checked
from loopdt.specs.version import __version__
from loopdt.studies.job import Job
from loopdt.studies.remote import RemoteJob, pack, unpack
from loopdt.studies.workers import ONE_THREAD, Failure, Outcome, Worker
from loopdt.training.config import Device

_DEATHS_WITHOUT_NEWS = 3


@contextmanager
def cluster_workers(address: str, device: str, count: int | None) -> Iterator[Sequence[Worker]]:
    """By default there is one for each of the cluster's GPUs, or else for each of its cores."""
    if ":" in checked(Device, device, "device"):
        raise InputError("Ray chooses each run's GPU. Give --device cuda.")
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)  # also after a failure, which leaves it half connected
            _connect(address)
        resources = ray.cluster_resources()
        on_gpus = device == "cuda" or (device == "auto" and "GPU" in resources)
        kind = "GPU" if on_gpus else "CPU"
        if not (count := count or int(resources.get(kind, 0))):
            raise InputError(
                f"The cluster has no {kind}. If it scales up on demand, give --workers."
            )
        needs: dict[str, Any] = {
            "num_cpus": 1,
            "num_gpus": int(on_gpus),
            "runtime_env": {"env_vars": ONE_THREAD},
        }
        actor: Any = ray.remote(**needs)(RemoteJob)
        # Ray keeps one copy on each machine, which its workers map.
        stored = cache(lambda folder: ray.put(load_episodes(folder)))

        def launch(job: Job) -> Any:
            files = pack(job.run_folder)
            return actor.remote(
                __version__, job, "cuda" if on_gpus else "cpu", stored(job.data), files
            )

        lock = Lock()
        yield [_Relay(launch, lock) for _ in range(count)]


def _connect(address: str) -> None:
    """Connects to a running cluster.

    It never starts one: a new head node queries cloud metadata addresses, even with usage
    statistics disabled.
    """
    if address in ("", "local"):
        raise InputError(
            f"--ray {address!r} is not the address of a running cluster. Pass ray://HOST:10001 or "
            "auto, or omit --ray to use local worker processes."
        )
    # `ray.init` adds the working directory to this list, which precedes each worker's `sys.path`.
    # Ray has no option to prevent that, so the list is replaced by one that stays empty.
    # A ray:// client sends no path, and accepts no job config.
    options: dict[str, Any] = {}
    if not address.startswith("ray://"):
        options["job_config"] = job_config = JobConfig()
        job_config._py_driver_sys_path = deque(maxlen=0)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(f"Cannot reach a Ray cluster at {address}: {cause}") from error


class _Relay:
    """A thread that follows a job on the cluster, and starts it again if its worker dies.

    Each job has a Ray actor of its own, so that an idle one never holds room that another needs.
    """

    def __init__(self, launch: Callable[[Job], Any], lock: Lock) -> None:
        self._launch, self._lock = launch, lock
        self._thread, self._stopping = ThreadPoolExecutor(1), False
        self._actor: Any = None

    def start(self, job: Job) -> Future[Outcome]:
        return self._thread.submit(self._follow, job)

    def stop(self) -> None:
        self._stopping = True
        self._kill()
        self._thread.submit(lambda: None).result()
        self._stopping = False

    def _follow(self, job: Job) -> Outcome:
        deaths, cause = 0, ""
        while deaths < _DEATHS_WITHOUT_NEWS:
            with self._lock:
                if self._stopping:
                    break
                actor = self._actor = self._launch(job)
            try:
                while True:
                    files, outcome = ray.get(actor.news.remote())
                    unpack(files, job.run_folder)
                    if outcome is not None:
                        return outcome
                    deaths = 0
            except (RayActorError, OutOfMemoryError, ObjectLostError) as error:
                deaths, cause = deaths + 1, str(error)
            finally:
                self._kill()
        reason = "Its worker keeps dying. It may be short of memory, or lack loopdt."
        return Failure(reason, cause)

    def _kill(self) -> None:
        with self._lock:
            if self._actor is not None:
                ray.kill(self._actor)
            self._actor = None
