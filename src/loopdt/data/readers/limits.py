"""Limits on what a file may ask of the machine. `docs/logs.md` states them."""

import math
from functools import cached_property

from loopdt.specs.errors import InputError
from loopdt.specs.images import SMALLEST_SIDE
from loopdt.specs.memory import get_memory_limit

MAX_COLUMNS = 100_000
MAX_DEPTH = 32
MAX_LINE = 256 * 2**20
MAX_PACKED_CELL = 512 * 2**20
MAX_TITLE_LINES = 100
MAX_EXPANSION = 500
FREE_EXPANSION = 64 * 2**20  # bytes that any file may unpack to, whatever the ratio

_NEGLIGIBLE_BYTES = 2**20


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"It has over {MAX_COLUMNS:,} columns or keys, which is the limit.")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"It nests over {MAX_DEPTH} levels deep, which is the limit.")


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(MAX_EXPANSION * packed, FREE_EXPANSION):
        raise InputError(
            f"It unpacks to over {MAX_EXPANSION} times its size, which is the limit. If you trust "
            "it, unpack it first."
        )


def estimate_array_bytes(shape: tuple[int, ...], item_bytes: int) -> int:
    """Returns an array's size once loaded. Only frames stay narrower than float32."""
    row_size = max(math.prod(shape[1:]), 1)
    is_frames = item_bytes == 1 and row_size >= SMALLEST_SIDE**2
    return math.prod(shape[:1]) * row_size * (item_bytes if is_frames else max(item_bytes, 4))


class Budget:
    """Counts the bytes of a file's arrays, before they are allocated wherever the format allows.

    Args:
        packed_size: The size of the input, if the bytes are also subject to `check_expansion`.
    """

    def __init__(self, packed_size: int | None = None) -> None:
        self.spent, self._packed_size = 0, packed_size

    @cached_property
    def limit(self) -> int:
        return get_memory_limit() // 2  # casting and reordering need as much again

    def spend(self, size: int) -> None:
        self.spent += size
        if self._packed_size is not None:
            check_expansion(self.spent, self._packed_size)
        # A log can hold a pickle in every cell, and looking up the limit for each would be slow.
        if self.spent > _NEGLIGIBLE_BYTES and self.spent > self.limit:
            raise InputError(
                f"Its arrays need at least {self.spent / 1e9:,.1f} GB, and the limit is "
                f"{self.limit / 1e9:,.1f} GB: half of this machine's memory, or of its cgroup "
                "limit. Use fewer episodes or columns."
            )
