"""Tells a padding mask from a mask that is `1 - done`. Libraries call both `masks`."""

from collections.abc import Mapping

import numpy as np

from loopdt.data.readers.vocabulary import END_FLAGS, Role
from loopdt.specs.arrays import Array


def is_not_done_mask(arrays: Mapping[Role, Array]) -> bool:
    """Whether the zeros of the `lengths` column are on real steps, which then end episodes."""
    mask, rewards = arrays[Role.LENGTHS], arrays[Role.REWARD]
    if mask.size != rewards.size or not mask.ndim or not np.isin(mask, (0, 1)).all():
        return False
    is_flat = rewards.size == len(rewards)
    shape = (1, len(rewards)) if is_flat else rewards.shape[:2]
    if mask.size != np.prod(shape) or any(
        (arrays[role].shape[:1] != shape[1:]) if is_flat else (arrays[role].shape[:2] != shape)
        for role in (Role.OBSERVATION, Role.ACTION)
    ):
        return False
    is_masked = mask.reshape(shape) == 0
    flags = [arrays[r] for r in END_FLAGS if r in arrays and arrays[r].size == mask.size]
    if not is_masked.any() or (is_flat and flags) or Role.NOT_DONE in arrays:
        return False
    is_first = is_masked & ~np.pad(is_masked, ((0, 0), (1, 0)))[:, :-1]
    if flags:
        # A padding mask ends after the flagged step, and this one on it.
        is_flagged = np.any([each.reshape(shape) != 0 for each in flags], 0)
        precedes_mask = np.roll(is_first, -1, axis=1) & ~is_masked
        return bool(is_flagged[is_first].all() and not is_flagged[precedes_mask].any())

    observations, actions = (
        arrays[role].reshape(mask.size, -1) for role in (Role.OBSERVATION, Role.ACTION)
    )

    def is_filler(selection: Array) -> bool:
        rows = np.flatnonzero(selection)
        current = np.nan_to_num(observations[rows])
        masked_actions = np.nan_to_num(actions[rows])
        is_constant = current.shape[1] > 1 and (current == current.flat[0]).all()
        is_repeated = (current == observations[rows - 1]).all()
        has_no_reward = not np.nan_to_num(rewards.ravel()[rows]).any()
        has_no_action = (masked_actions == masked_actions.flat[0]).all()
        return bool(is_constant or is_repeated or (has_no_reward and has_no_action))

    is_later = is_masked & ~is_first
    is_resumed = bool((is_masked[:, :-1] & ~is_masked[:, 1:]).any())
    return not is_filler(is_first) and (is_resumed or not is_later.any() or is_filler(is_later))
