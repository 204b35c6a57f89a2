"""Keeps writes in a run or study directory from reaching outside it through a link.

Such a directory may come from someone else. A file that `atomic` replaces is always safe, because
a rename does not follow a link. The checks here cover subdirectories and files written in place.
"""

import shutil
from pathlib import Path

from loopdt.files.atomic_write import atomic
from loopdt.specs.errors import InputError

# W&B links each run to a log in its own cache. Nothing writes through that link.
_WANDB_LOG_LINK = "wandb/*/logs/debug-core.log"


def check_contained(directory: Path, path: Path) -> None:
    """Raises `InputError` if `path` is named inside `directory`, but a link leads it outside.

    `directory` itself may be reached through links, since the user named it.
    """
    root, absolute, target = directory.resolve(), path.absolute(), path.resolve()
    is_named_inside = any(
        parent.resolve() == root and ".." not in absolute.relative_to(parent).parts
        for parent in absolute.parents
    )
    if is_named_inside and not target.is_relative_to(root):
        raise InputError(
            f"{path} leads through a symbolic link to {target}, which is outside {directory}. "
            "Remove the link, or replace it with a copy of its target."
        )


def check_all_contained(directory: Path) -> None:
    """Applies `check_contained` to every link under `directory`."""
    for path in directory.rglob("*"):
        if (path.is_symlink() or path.is_junction()) and not path.match(_WANDB_LOG_LINK):
            check_contained(directory, path)


def is_hard_linked(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1


def break_hard_link(path: Path) -> None:
    """Replaces `path` with a copy, so that a write in place does not change its other names."""
    with atomic(path, replace=True) as partial:
        shutil.copyfile(path, partial)
