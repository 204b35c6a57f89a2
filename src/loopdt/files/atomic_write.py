"""Writes that take effect completely or not at all, and replace nothing unless asked to."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loopdt.specs.errors import InputError

StrPath = str | os.PathLike[str]

PARTIAL = ".*.partial"
"""The names of writes in progress. A kill can leave one behind; nothing reads it."""


@contextmanager
def atomic(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a temporary path at which to write a file or a directory, then renames it to `path`.

    Args:
        replace: Whether to replace a file at `path`. A link there is itself replaced, and its
            target is unchanged. If false, `path` must be vacant both on entry and on exit.
    """
    if not replace:
        require_vacant(path)
    # The user may name an empty output directory by a link to it.
    path = path.resolve() if path.is_dir() and not replace else path.parent.resolve() / path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL.replace("*", f"{path.name}.{secrets.token_hex(4)}"))
    try:
        yield partial
        for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if replace:
            partial.replace(path)
        else:
            _rename_exclusively(partial, path)
    except OSError as error:
        if error.filename and partial.name not in str(error.filename):
            raise  # it is about another file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent or an empty directory. A dangling link is neither."""
    return not any(path.iterdir()) if path.is_dir() else not path.exists(follow_symlinks=False)


def require_vacant(path: Path) -> None:
    """Raises `InputError` unless `atomic` can create a new output at `path`."""
    if not is_vacant(path):
        raise InputError(f"{path} already exists. Choose another name, or remove it first.")
    # An empty directory is removed to make way for the output.
    if path.is_dir() and (path.samefile(os.curdir) or path.resolve().is_mount()):
        raise InputError(
            f"The output path {path} is the working directory or a mount point, which cannot be "
            f"replaced. Name a new path inside it, such as {path / 'output'}."
        )


def _rename_exclusively(source: Path, destination: Path) -> None:
    """Each step fails if `destination` has contents, so no check can become stale."""
    try:
        if source.is_dir():
            with suppress(FileNotFoundError):
                destination.rmdir()  # Windows cannot rename onto an empty directory
            source.rename(destination)
            return
        # O_EXCL reserves the name on every file system, including those without hard links.
        destination.touch(exist_ok=False)
    except OSError:
        require_vacant(destination)
        raise
    try:
        source.replace(destination)
    except OSError:
        destination.unlink()
        raise
