"""Arrays of (episodes, steps), or of (steps, environments) from a vector environment."""

from typing import Any

import numpy as np

from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

Column = tuple[Role, str]


def split_rectangles(arrays: dict[Column, Array]) -> tuple[dict[Column, Any], bool]:
    """Each column with an entry per episode or environment, and whether it is the latter."""
    first = {role: array for (role, _), array in reversed(arrays.items())}
    shape = first[Role.REWARD].shape[:2]
    if first[Role.ACTION].shape[:2] != shape:
        raise InputError(
            f"The reward must be one number per step, but it has shape {shape[1:]}. Sum it, or "
            "name another column with --column reward=NAME."
        )
    flagged = np.zeros(shape, bool)
    for role in (Role.TERMINATED, Role.TRUNCATED, Role.DONE):
        if role in first and first[role].ndim > 1:
            flagged |= first[role].reshape(shape) != 0
    if Role.NOT_DONE in first and first[Role.NOT_DONE].ndim > 1:
        # Padding after the last step is 0 too.
        is_zero = first[Role.NOT_DONE].reshape(shape) == 0
        flagged |= np.diff(is_zero, prepend=False) & is_zero
    lengths = _lengths(first.get(Role.LENGTHS), flagged)
    if lengths is None and not _episodes_come_first(first, flagged):
        swapped = {key: a.swapaxes(0, 1) if a.ndim > 1 else a for key, a in arrays.items()}
        return swapped, True
    if lengths is None:
        padded = flagged.any(1) & ~flagged[:, -1]
        # Rows that go on earning after a flag hold further episodes.
        padded &= ~_earns_after_a_flag(first[Role.REWARD], flagged)
        lengths = np.where(padded, flagged.argmax(1) + 1, shape[1])
    trimmed = {
        key: [row[: end + len(row) - shape[1]] for row, end in zip(array, lengths, strict=True)]
        for key, array in arrays.items()
        if array.ndim > 1
    }
    return arrays | trimmed, False


def _lengths(given: Array | None, flagged: Array) -> Array | None:
    """From a list of lengths, or from a mask of the real steps."""
    if given is None or not given.ndim:
        return None
    lengths = given.reshape(len(given), -1).sum(1).astype(int)
    real = np.arange(flagged.shape[1]) < lengths[:, None]
    sound = len(lengths) == len(flagged) and 0 <= lengths.min() <= lengths.max() <= real.shape[1]
    if sound and given.size == flagged.size:
        # A mask that is 0 on an episode's last step means "not done".
        sound = (real == given.reshape(real.shape)).all()
        sound = sound and (flagged & real).any() == flagged.any()
    if not sound:
        raise InputError(
            "Its lengths or mask do not mark the first steps of each episode. Correct them, or "
            "leave them out with --column lengths=."
        )
    return lengths


def _episodes_come_first(first: dict[Role, Array], flagged: Array) -> bool:
    observations = first[Role.OBSERVATION]
    if observations.shape[1] > flagged.shape[1]:
        return True
    if Role.NEXT_OBSERVATION in first:
        following = first[Role.NEXT_OBSERVATION]
        along = (following[:, :-1] == observations[:, 1:]).sum() / flagged[:, 1:].size
        return bool(along >= (following[:-1] == observations[1:]).sum() / max(flagged[1:].size, 1))
    # Either test can only cast doubt: padding earns nothing, and steps resemble their neighbours.
    sample = np.nan_to_num(observations[:100, :100].astype(np.float64))
    across, along = (abs(np.diff(sample, axis=axis)).sum() for axis in (0, 1))
    repeats = (flagged.sum(1) > 1).any() and not flagged[:, -1].any()
    unlike = len(sample) > 1 and 2 * across < along
    if repeats or unlike or _earns_after_a_flag(first[Role.REWARD], flagged).any():
        raise InputError(
            f"Its arrays of shape {flagged.shape} may be (episodes, steps) or (steps, "
            "environments). Save them with one row per step, and a column of episode ids."
        )
    return True


def _earns_after_a_flag(rewards: Array, flagged: Array) -> Array:
    after = np.logical_or.accumulate(flagged, 1)[:, :-1]
    return (after & (np.nan_to_num(rewards.reshape(flagged.shape)[:, 1:]) != 0)).any(1)
