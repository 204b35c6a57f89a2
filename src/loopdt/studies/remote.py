"""A job on a machine that cannot see the study's folder, and the files that travel with it."""

import traceback
from dataclasses import replace
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from threading import Thread

from loopdt.data.episodes import Episodes
from loopdt.files import atomic
from loopdt.runs.folder import CHECKPOINT_FILE
from loopdt.runs.record import METRICS_FILE, RECORD_FILE
from loopdt.specs.errors import InputError
from loopdt.specs.version import __version__
from loopdt.studies.job import Job, execute
from loopdt.studies.workers import Outcome, failure

Files = dict[str, bytes]


def pack(run_folder: Path) -> Files:
    """Omits the lock file, writes in progress and symbolic links."""
    files = (path for path in run_folder.rglob("[!.]*") if path.is_file(follow_symlinks=False))
    return {path.relative_to(run_folder).as_posix(): path.read_bytes() for path in files}


def unpack(files: Files, run_folder: Path) -> None:
    """In a run's own order of writing, so that it can resume wherever this is cut off."""
    first = [name for name in (RECORD_FILE, METRICS_FILE, CHECKPOINT_FILE) if name in files]
    for name in dict.fromkeys([*first, *files]):
        with atomic(run_folder / name, replace=True) as partial:
            partial.write_bytes(files[name])


class RemoteJob:
    """Trains in a temporary folder, and hands over its files at each checkpoint."""

    def __init__(
        self, version: str, job: Job, device: str, episodes: Episodes, files: Files
    ) -> None:
        self._news: Queue[tuple[Files, Outcome | None]] = Queue(maxsize=1)
        Thread(target=self._work, args=(version, job, device, episodes, files), daemon=True).start()

    def news(self) -> tuple[Files, Outcome | None]:
        """Waits for the next checkpoint, or for the end, which has an outcome."""
        return self._news.get()

    def _work(self, version: str, job: Job, device: str, episodes: Episodes, files: Files) -> None:
        outcome: Outcome
        try:
            if version != __version__:
                raise InputError(f"Its worker has loopdt {__version__}. Install {version} there.")
            with TemporaryDirectory(prefix="loopdt-") as name:
                unpack(files, folder := Path(name))
                job = replace(job, data=episodes, run_folder=folder)
                outcome = execute(job, device, lambda: self._news.put((pack(folder), None)))
                files = pack(folder)
        except BaseException as error:  # or the study would wait for ever
            files, outcome = {}, failure(error)._replace(traceback=traceback.format_exc())
        self._news.put((files, outcome))
