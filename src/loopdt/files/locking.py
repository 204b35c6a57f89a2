"""Exclusive write access to a run or study directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loopdt.files.atomic_write import PARTIAL
from loopdt.files.links import break_hard_link, check_all_contained, is_hard_linked
from loopdt.specs.errors import InputError

_LOCK_FILE = ".lock"


@contextmanager
def occupy(directory: Path, marker: str, kind: str) -> Iterator[None]:
    """Locks a new directory, or one that has the file `marker`, against any other process.

    On entry no symbolic link in it leads outside, and its top-level files have no hard links, so
    the caller can create subdirectories and append to those files.
    """
    from filelock import FileLock, Timeout  # a usage error must not wait for it

    lock_file = directory / _LOCK_FILE
    if directory.exists() and not (directory / marker).exists():
        leftovers = {lock_file, *directory.glob(PARTIAL)}
        if not directory.is_dir() or set(directory.iterdir()) - leftovers:
            raise InputError(
                f"{directory} already exists and is not a {kind} to resume. Choose another name."
            )
    directory.mkdir(parents=True, exist_ok=True)
    check_all_contained(directory)
    # filelock may truncate its file. An empty one keeps its inode, which another process may hold.
    if is_hard_linked(lock_file) and lock_file.stat().st_size:
        lock_file.unlink()
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is training {directory}. Wait for it, or stop it."
        ) from None
    with lock:
        for file in filter(is_hard_linked, set(directory.iterdir()) - {lock_file}):
            break_hard_link(file)
        yield
