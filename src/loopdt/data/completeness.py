"""Tells complete episodes from partial ones, whose returns do not describe the task."""

from typing import Literal

import numpy as np

from loopdt.specs.arrays import Array

EndFlags = Literal["separate", "combined", "none"]
"""What a log states about its episodes' ends.

"separate": terminations and truncations apart. "combined": one flag, such as `done`, for both.
"none": only the boundaries, so every episode counts as truncated whatever ended it.
"""

_FRAGMENT_FRACTION = 0.02


def find_fragments(lengths: Array, terminated: Array) -> Array:
    """Returns a mask of the episodes cut off after at most 2% of the longest one's steps."""
    return ~terminated & (lengths <= _FRAGMENT_FRACTION * lengths.max())


def find_short_episodes(
    lengths: Array,
    terminated: Array,
    truncated: Array,
    end_flags: EndFlags,
    step_limit: int | None,
) -> Array:
    """Returns a mask of the finished episodes that the horizon shows to be partial.

    Args:
        lengths, terminated, truncated: One entry per episode.
        step_limit: The environment's, if it is known.
    """
    is_short = _find_fixed_length_exceptions(lengths, terminated, terminated | truncated)
    if end_flags != "none" and truncated.any():
        # The log would have marked a termination, so a truncation before the horizon is a cut.
        is_short |= truncated & (lengths < _infer_horizon(lengths[truncated], step_limit))
    return is_short


def _infer_horizon(truncated_lengths: Array, step_limit: int | None) -> int:
    """Returns the length at which the task truncates episodes, or 0 if the data shows none.

    A log may have used a lower limit than the environment's, so its own usual length comes first.
    """
    values, counts = np.unique(truncated_lengths, return_counts=True)
    index = (values * counts).argmax()
    if counts[index] > 1 and 2 * values[index] * counts[index] > truncated_lengths.sum():
        return int(values[index])
    return step_limit if step_limit is not None and step_limit in values else 0


def _find_fixed_length_exceptions(lengths: Array, terminated: Array, finished: Array) -> Array:
    """Returns a mask of the short episodes in a log whose others all have the same length.

    Logging can start or stop during an episode, so the first and the last may be short, and so may
    one more. Further short episodes, or one that ends differently, are outcomes of the task.
    """
    is_full = lengths == lengths.max()
    is_short = finished & ~is_full
    if is_full.sum() <= is_short.sum() or is_short[1:-1].sum() > 1:
        return np.zeros_like(is_short)
    return is_short & np.isin(terminated, terminated[is_full])
