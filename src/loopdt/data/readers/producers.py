"""What the metadata of a known library's files states about their rows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from loopdt.data.readers.rows import BufferLayout
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_TIANSHOU_KEYS = frozenset(["_meta/act", "_meta/rew", "last_index"])
_D3RLPY_KEYS = frozenset(["observations", "actions", "rewards", "terminals", "discrete_action"])


def is_tianshou_buffer(keys: Collection[str]) -> bool:
    return _TIANSHOU_KEYS.issubset(keys)


def has_late_rewards(keys: Collection[str]) -> bool:
    """d3rlpy before 1.0 pairs action t with reward t + 1. Later releases store a `version`."""
    return _D3RLPY_KEYS.issubset(keys) and "version" not in keys


def read_tianshou_layout(
    keys: Collection[str],
    load_array: Callable[[str], Any],
    attributes: Mapping[str, Any],
    row_count: int,
) -> BufferLayout | None:
    """A `ReplayBuffer` is one ring buffer. A `VectorReplayBuffer` has one for each environment."""
    newest_rows = np.ravel(load_array("last_index"))
    if "_offset" in keys and "_lengths" in keys:
        starts, sizes = np.ravel(load_array("_offset")), np.ravel(load_array("_lengths"))
    elif "_size" in attributes:
        starts, sizes = np.zeros(1, np.int64), np.ravel(attributes["_size"])
    else:
        return None
    is_valid = (
        all(each.dtype.kind in "iu" for each in (starts, sizes, newest_rows))
        and len(starts) == len(sizes) == len(newest_rows)
        and sizes.any()
        and ((starts >= 0) & (sizes >= 0) & (sizes <= np.diff(starts, append=row_count))).all()
    )
    if not is_valid:
        raise InputError(
            f"Its Tianshou buffer is empty, or has offsets or sizes outside its {row_count:,} rows."
        )
    buffers: list[Array] = [
        np.roll(np.arange(start, start + size), start - newest_row - 1)
        for start, size, newest_row in zip(starts, sizes, newest_rows, strict=True)
    ]
    oldest_rows = [rows[0] for rows in buffers if len(rows) and rows[0] > rows[-1]]
    streams = np.arange(len(sizes)).repeat(sizes)
    return BufferLayout(np.concatenate(buffers), streams, np.array(oldest_rows, np.int64))
