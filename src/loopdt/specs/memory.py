"""The memory that this process may use, and the check that precedes a large allocation."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from loopdt.specs.errors import InputError

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """Returns the smaller of physical memory and this process's cgroup limits, in bytes."""
    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def check_memory(required_bytes: float, description: str, hint: str) -> None:
    """Raises `InputError` if `required_bytes` exceeds `get_memory_limit()`.

    Args:
        description: What would be allocated, with the parameters and values that set its size.
        hint: A sentence that names the parameters to reduce.
    """
    if required_bytes > (limit := get_memory_limit()):
        raise InputError(
            f"{description} needs about {required_bytes / 1e9:,.1f} GB of memory, and the limit "
            f"is {limit / 1e9:,.1f} GB. {hint}"
        )


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the limit of each cgroup (v1 or v2) that contains this process, ancestors included."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            # A container mounts only its own subtree, and an unlimited cgroup holds "max".
            with suppress(OSError, ValueError):
                yield int((mount / directory / file_name).read_text())
