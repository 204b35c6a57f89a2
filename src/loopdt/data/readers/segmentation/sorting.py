"""Makes each episode's rows contiguous and chronological, from ids and step counters."""

from dataclasses import dataclass, replace

import numpy as np

from loopdt.data.readers.segmentation.dynamics import compute_prediction_error
from loopdt.data.readers.segmentation.table import Segments, StepTable
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

# One row order outranks another if its one-step prediction error is this many times lower.
_ORDER_ERROR_RATIO = 2


@dataclass(frozen=True, eq=False)
class SortedTable:
    table: StepTable
    starts: Array
    """(rows,) true where an id, a group or the step counter states that an episode starts."""
    boundary_role: Role | None = None
    """The column that states every start, if there is one."""
    id_reuse_rows: Array | None = None
    """Rows after which their id reappears later in the file, for the same episode or a new one."""


def apply_buffer_order(table: StepTable) -> StepTable:
    """Selects the filled rows of a replay buffer, oldest first, as its metadata states."""
    if (buffer := table.source.buffer) is None:
        return table
    if unfilled_count := len(table) - len(buffer.rows):
        table = table.add_note(f"{unfilled_count:,} unfilled rows of the replay buffer are dropped")
    if wrapped_count := len(buffer.oldest_rows):
        table = table.add_note(f"{wrapped_count:,} ring buffers are read from their oldest row")
    return table.take_rows(buffer.rows).set_column(Role.STREAM, buffer.streams)


def assign_streams(table: StepTable, num_envs: int | None) -> StepTable:
    """Gives each row its environment: its group's, or else its index modulo `num_envs`."""
    if table.source.has_environment_groups and table.groups is not None:
        streams = np.arange(len(table.groups) - 1).repeat(np.diff(table.groups))
        table = replace(table, groups=None).set_column(Role.STREAM, streams)
    if num_envs is None or num_envs == 1:
        return table
    if Role.STREAM in table.columns or table.groups is not None:
        raise InputError(
            f"--num-envs {num_envs} applies to interleaved rows, but this file already separates "
            "its environments or episodes. Remove the option."
        )
    return table.set_column(Role.STREAM, table.get_file_rows(np.arange(len(table))) % num_envs)


def sort_rows(table: StepTable) -> SortedTable:
    table = _fill_missing_steps(table)
    has_ids = Role.EPISODE in table.columns
    if has_ids:
        table = replace(table, groups=None)
    starts = np.zeros(len(table), bool)
    starts[0 if table.groups is None else table.groups[:-1]] = True
    result = _group_by_ids(SortedTable(table, starts, Role.EPISODE if has_ids else None))
    result = _resolve_row_index(result)
    return _sort_by_step(result) if Role.STEP in result.table.columns else result


def find_partial_starts(table: StepTable, segments: Segments) -> Array:
    """(episodes,) true where the file states that the first logged row is not the first step."""
    first_rows = segments.first_rows
    is_partial = np.zeros(len(segments), bool)
    if (buffer := table.source.buffer) is not None:
        is_partial |= np.isin(table.get_file_rows(first_rows), buffer.oldest_rows)
    # A `done` column that the user assigns to `start` is not set on an environment's first row.
    if table.get_flags(Role.START).any() and not table.is_user_specified(Role.START):
        is_partial |= ~table.columns[Role.START][first_rows]
    if Role.STEP in table.columns:
        steps = table.columns[Role.STEP].astype(np.float64, copy=False)
        first_steps, last_steps = steps[first_rows], steps[segments.last_rows]
        has_predecessor = segments.predecessors >= 0
        origin = first_steps[np.isfinite(first_steps)].min(initial=np.inf)
        # A running counter continues from the previous episode, where this one restarts.
        restarts = has_predecessor & (first_steps == origin)
        is_running = has_predecessor & (first_steps == last_steps[segments.predecessors] + 1)
        if restarts.sum() > is_running.sum() or (first_steps == origin).mean() > 0.5:
            is_partial |= (first_steps > origin) & ~is_running
    return is_partial


def _fill_missing_steps(table: StepTable) -> StepTable:
    """A row with only an observation may have no step. It sorts first or last in its episode."""
    steps = table.columns.get(Role.STEP)
    if steps is None or not (is_missing := np.isnan(steps)).any():
        return table
    if (is_invalid := is_missing & ~table.missing_actions).any():
        raise _make_step_error(table, int(is_invalid.argmax()), "has no step")
    fill_value = -np.inf if table.missing_actions[0] else np.inf
    return table.set_column(Role.STEP, np.where(is_missing, fill_value, steps))


def _group_by_ids(state: SortedTable) -> SortedTable:
    table, row_count = state.table, len(state.table)
    keys = [
        key
        for role in (Role.EPISODE, Role.STREAM)
        if role in table.columns
        for key in table.columns[role].reshape(row_count, -1).T
    ]
    if not keys:
        return state
    changes = np.ones(row_count, bool)
    changes[1:] = np.any([key[1:] != key[:-1] for key in keys], 0)
    run_starts = np.flatnonzero(changes)
    # Only the first row of each run is ranked, which is little work for a sorted log.
    codes = np.zeros(len(run_starts), np.int64)
    for key in keys:
        ranks = np.unique(key[run_starts], return_inverse=True)[1]
        codes = np.unique(codes * (ranks.max() + 1) + ranks, return_inverse=True)[1]
    group_count = codes.max() + 1
    follows_groups = table.groups is not None and state.starts[run_starts].all()
    if group_count == len(run_starts) or follows_groups:
        return replace(state, starts=state.starts | changes)

    run_lengths = np.diff(run_starts, append=row_count)
    codes = codes.repeat(run_lengths)
    order = codes.argsort(kind="stable")
    starts = state.starts[order] | (np.diff(codes[order], prepend=-1) != 0)
    # Alternating rows are concurrent episodes. Long runs may be concatenated logs.
    id_reuse_rows = None
    if state.boundary_role and np.median(run_lengths) > 1:
        id_reuse_rows = np.flatnonzero((np.diff(order) != 1) & ~starts[1:])
    note = f"{row_count:,} interleaved rows are regrouped under their {group_count:,} ids"
    return SortedTable(
        table.take_rows(order).add_note(note), starts, state.boundary_role, id_reuse_rows
    )


def _resolve_row_index(state: SortedTable) -> SortedTable:
    """A data frame's index becomes the step counter if the rows were shuffled after it was set."""
    table, starts = state.table, state.starts
    if (index := table.columns.get(Role.ROW_INDEX)) is None:
        return state
    is_inner = ~(starts | table.get_flags(Role.START))[1:] & ~table.end_flags[:-1]
    descents = np.flatnonzero(is_inner & (index[1:] < index[:-1]))
    if not len(descents) or len(np.unique(index)) < len(index):
        return state
    name = table.get_column_name(Role.ROW_INDEX)
    if not table.is_user_specified(Role.ROW_INDEX):
        file_error = compute_prediction_error(table)
        index_error = compute_prediction_error(
            table.take_rows(np.lexsort((index, starts.cumsum())))
        )
        if _ORDER_ERROR_RATIO * file_error < index_error:
            note = f"{name!r} decreases {len(descents):,} times, but the rows are in order"
            return replace(state, table=table.add_note(note))
        if not _ORDER_ERROR_RATIO * index_error < file_error:
            raise InputError(
                f"The index {name!r} decreases after {table.format_row(int(descents[0]))}, so the "
                f"rows may be shuffled. Pass --column 'step={name}' to sort them by it, or "
                "--column row_index= to keep the file's order."
            )
    table = replace(table, assignment=table.assignment.reassign(Role.ROW_INDEX, Role.STEP))
    return replace(state, table=table.set_column(Role.STEP, index))


def _sort_by_step(state: SortedTable) -> SortedTable:
    table, starts = state.table, state.starts
    steps, name = table.columns[Role.STEP], table.format_columns(Role.STEP)
    descents = np.flatnonzero(~starts[1:] & (steps[1:] <= steps[:-1])) + 1
    if not len(descents):
        if (rows := state.id_reuse_rows) is not None:
            state = replace(state, id_reuse_rows=rows[steps[rows + 1] > steps[rows] + 1])
    elif state.boundary_role and _is_not_a_counter(steps, starts, descents):
        table = table.drop_column(Role.STEP).add_note(f"{name} does not count steps and is unused")
        return replace(state, table=table)
    else:
        order = np.lexsort((steps, starts.cumsum()))
        has_duplicates = (~starts[1:] & (steps[order][1:] == steps[order][:-1])).any()
        # A log that starts mid-episode can restart its counter without repeating a value.
        restarts_at_flags = (table.end_flags[descents - 1] & (steps[descents] <= 1)).all()
        if has_duplicates or (restarts_at_flags and not state.boundary_role):
            state = _split_at_restarts(state, descents)
        elif _has_fractions(steps) and not table.is_user_specified(Role.STEP):
            problem = "goes back, and its steps are not whole numbers"
            raise _make_step_error(table, int(descents[0]), problem)
        else:
            moved_count = np.count_nonzero(order != np.arange(len(order)))
            table = table.take_rows(order).add_note(f"{moved_count:,} rows are sorted by {name}")
            state = SortedTable(table, starts, state.boundary_role)
    _check_step_gaps(state)
    return state


def _has_fractions(steps: Array) -> bool:
    return bool((steps[np.isfinite(steps)] % 1).any())


def _is_not_a_counter(steps: Array, starts: Array, descents: Array) -> bool:
    """Whether the column is a coarse clock, or is constant within each episode."""
    if (steps[descents] < steps[descents - 1]).any():
        return False
    return _has_fractions(steps) or len(descents) == len(steps) - starts.sum()


def _split_at_restarts(state: SortedTable, descents: Array) -> SortedTable:
    table, steps = state.table, state.table.columns[Role.STEP]
    is_named_t = table.get_column_name(Role.STEP) in ("t", "T")
    if steps.max() == 1 and is_named_t and not table.is_user_specified(Role.STEP):
        raise InputError(
            "Its 't' may count steps or mark terminations. Choose with --column step=t or "
            "--column terminated=t."
        )
    is_invalid = (steps[descents] > steps[descents].min()) | (steps[descents] > steps.min() + 1)
    if state.boundary_role:
        # One id covers two episodes only if a flag or other rows separate them.
        is_adjacent = table.get_file_rows(descents) == table.get_file_rows(descents - 1) + 1
        is_invalid |= is_adjacent & ~table.end_flags[descents - 1]
    if is_invalid.any():
        row = descents[is_invalid][0]
        problem = (
            f"goes from step {steps[row - 1]:.15g} to {steps[row]:.15g}, so a row is repeated or "
            "several episodes are mixed"
        )
        raise _make_step_error(table, row, problem)
    starts = state.starts.copy()
    starts[descents] = True
    note = f"{len(descents):,} episodes start where {table.format_columns(Role.STEP)} restarts"
    return SortedTable(table.add_note(note), starts, state.boundary_role or Role.STEP)


def _check_step_gaps(state: SortedTable) -> None:
    """A missing row lowers every earlier return-to-go. Only a per-episode counter shows one."""
    steps, starts = state.table.columns[Role.STEP], state.starts
    if (steps[starts] == steps[starts].min()).mean() <= 0.5:
        return
    with np.errstate(invalid="ignore"):
        gaps = ~starts[1:] & (np.diff(steps) != 1)
    if gaps.any():
        gaps &= np.isfinite(steps[1:]) & np.isfinite(steps[:-1])
        if 0 < 2 * gaps.sum() <= len(steps) - starts.sum():
            row = int(gaps.argmax()) + 1
            problem = (
                f"jumps from step {steps[row - 1]:.15g} to {steps[row]:.15g}, so rows are missing"
            )
            raise _make_step_error(state.table, row, problem)


def _make_step_error(table: StepTable, row: int, problem: str) -> InputError:
    return InputError(
        f"At {table.format_row(row)}, {table.format_columns(Role.STEP)} {problem}. Correct the "
        "rows, name an id with --column episode=NAME or --column stream=NAME, or keep the file's "
        "order with --column step=."
    )
