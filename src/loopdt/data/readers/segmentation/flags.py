"""Parses flag columns, and checks that end flags are on the rows that end episodes."""

import numpy as np

from loopdt.data import columns
from loopdt.data.readers.segmentation.resets import ResetOffset
from loopdt.data.readers.segmentation.sorting import SortedTable
from loopdt.data.readers.segmentation.table import StepTable
from loopdt.data.readers.vocabulary import END_FLAGS, Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError


def parse_flags(table: StepTable) -> StepTable:
    """Makes each flag column true where its event happens. An empty cell is no event."""
    for role in (*END_FLAGS, Role.START):
        if role in table.columns:
            table = table.set_column(role, _parse_flag_column(table, role))
    return table


def check_flags_follow_steps(state: SortedTable, discontinuities: Array | None) -> None:
    """Raises if ids, a counter or the next observations put the end flags on first rows."""
    table = state.table
    is_start = state.starts | table.get_flags(Role.START)
    if discontinuities is not None:
        is_start = is_start | np.roll(discontinuities, 1)
    is_end = np.roll(is_start, -1)
    # The flag of a one-step episode is on its first row too, and so is that of a repeated flag.
    is_misplaced = table.end_flags & is_start & ~is_end
    is_misplaced[0] = False
    if int(is_misplaced.sum()) > max(int((table.end_flags & ~is_start).sum()), 1):
        _raise_start_flag_error(table, int(is_misplaced.argmax()))


def check_flags_precede_resets(table: StepTable, reset_offset: ResetOffset | None) -> None:
    """Raises if the observations reset on the flagged rows, and not after them."""
    if reset_offset is ResetOffset.EARLY and table.end_flags[1:].any():
        _raise_start_flag_error(table, int(table.end_flags[1:].argmax()) + 1)


def _parse_flag_column(table: StepTable, role: Role) -> Array:
    values = table.columns[role]
    is_one, is_zero = values == 1, values == 0
    if not (is_one | is_zero).all():
        columns.refuse(
            f"{role} flags",
            values,
            ~(is_one | is_zero | np.isnan(values)),
            f"Flags are 0 or 1. If this is no flag, leave it out with --column {role}=.",
            lambda _, row, index: table.format_cell(role, row, index),
        )
    return is_zero if role is Role.NOT_DONE else is_one


def _raise_start_flag_error(table: StepTable, row: int) -> None:
    """Does nothing if the user assigned the flag's column."""
    role = table.find_end_flag_role(row)
    if table.is_user_specified(role):
        return
    name = table.get_column_name(role)
    as_start = f"--column start={name}"
    if role is Role.NOT_DONE:
        as_start = "its complement as --column start=NAME"
    for other in END_FLAGS:
        if other is not role and table.get_flags(other).any():
            as_start += f" --column {other}="
    raise InputError(
        f"The environment resets just before each row that {name!r} flags, as at "
        f"{table.format_row(row)}, so it marks first rows, as CleanRL's does. Pass {as_start} to "
        f"read it so, or --column {role}={name} if it marks last rows."
    )
