"""Derives rewards from a cost or a return-to-go column."""

import numpy as np

from loopdt.data.readers.segmentation.table import StepTable
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array


def compute_rewards(
    table: StepTable, values: Array, offsets: Array
) -> tuple[Array, tuple[str, ...]]:
    """The reward of each step, from the column's `values` at those steps, and any note."""
    source, name = table.assignment.reward_source, table.format_columns(Role.REWARD)
    if source is Role.REWARD:
        return values, ()
    values = values.astype(np.float64)
    if source is Role.COST:
        return 0.0 - values, (f"{len(values):,} rewards are the negated cost {name}",)
    following = np.roll(values, -1)
    following[offsets[1:] - 1] = 0
    # A value that is not finite is reported at its own row, and not at the one before.
    rewards = values - np.where(np.isfinite(following), following, 0)
    note = f"{len(values):,} rewards are the differences of {name}, an undiscounted return-to-go"
    return rewards, (note,)
