"""Removes the rows of zeros that a preallocated array was never filled with."""

from dataclasses import replace

import numpy as np

from loopdt.data.readers.segmentation.table import StepTable
from loopdt.data.readers.vocabulary import Role

_MIN_DISCRETE_PADDING_ROWS = 11
_SAMPLE_ROWS = 1000


def drop_padding(table: StepTable) -> StepTable:
    """Padding extends to the end of an array, or to a discontinuity. `table` is in file order."""
    if table.source.buffer is not None:
        return table
    row_count, arrays = len(table), table.source.arrays
    observations = arrays[Role.OBSERVATION].reshape(row_count, -1)
    is_zero = observations[:, 0] == 0
    # Smallest first, so that few large rows are copied.
    for role in sorted(arrays.keys() - {Role.ROW_INDEX}, key=lambda role: arrays[role].size):
        array = table.columns.get(role, arrays[role])
        is_zero[is_zero] = ~array[is_zero].reshape(-1, array[0].size).any(1)
    if not is_zero.any():
        return table

    is_group_end = np.zeros(row_count, bool)
    is_group_end[-1 if table.groups is None else table.groups[1:] - 1] = True
    run_starts = np.flatnonzero(is_zero & (~np.roll(is_zero, 1) | np.roll(is_group_end, 1)))
    run_ends = np.flatnonzero(is_zero & (~np.roll(is_zero, -1) | is_group_end))
    run_lengths = run_ends - run_starts + 1
    is_padding = is_group_end[run_ends]
    if observations.shape[1] == 1 or not (observations[:_SAMPLE_ROWS] % 1).any():
        # A discrete step can be all zeros, so only a long unfinished tail is padding.
        is_padding &= run_lengths >= _MIN_DISCRETE_PADDING_ROWS
        is_padding &= table.groups is None and table.end_flags.any()
    elif table.has_next_observations:
        is_padding |= observations[(run_ends + 1) % row_count].any(1)
    is_kept = np.ones(row_count, bool)
    is_kept[is_zero] = ~is_padding.repeat(run_lengths)
    if is_kept.all() or not is_kept.any():
        return table
    if table.groups is not None:
        table = replace(table, groups=np.unique(np.append(0, is_kept.cumsum()[is_group_end])))
    note = f"{row_count - is_kept.sum():,} unfilled rows of zeros are dropped"
    return table.take_rows(np.flatnonzero(is_kept)).add_note(note)
