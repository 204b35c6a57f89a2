"""Finds where episodes end in a sorted table, and whether each terminated or was truncated."""

import re

import numpy as np

from loopdt.data.episodes import offsets_of
from loopdt.data.readers.segmentation.continuity import find_outlier_mismatches
from loopdt.data.readers.segmentation.dynamics import DynamicsModel
from loopdt.data.readers.segmentation.sorting import SortedTable
from loopdt.data.readers.segmentation.table import Segments, StepTable, subsample
from loopdt.data.readers.vocabulary import END_FLAGS, Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_END_FLAG_NAME = re.compile(
    r"trunc|time.?out|time.?limit|terminat|terminal(?!.?ob)|done|reset|^(end|last|term)$",
    re.IGNORECASE,
)
# Beside flags that mark timeouts too, more unflagged discontinuities than this are not restarts.
_MAX_RESTART_RATE, _MAX_RESTART_COUNT = 0.1, 3
_MIN_REPEATED_FLAGS = 3
_SAMPLE_ROWS = 256


def find_segments(
    state: SortedTable, discontinuities: Array | None, step_limit: int | None
) -> tuple[StepTable, Segments]:
    """Also returns the table, with a note on each kind of boundary."""
    table, ends, role = _find_stated_ends(state, discontinuities)
    is_stated = role is not None or table.groups is not None
    if is_stated:
        table, ends = _apply_inner_flags(table, ends, role, discontinuities)
    else:
        table, ends = _apply_end_flags(table, ends, discontinuities)
    if discontinuities is not None:
        # An id, a counter or a group states that rows belong together. An unset flag does not.
        is_grouped = state.boundary_role is not None or table.groups is not None
        table, ends = _apply_discontinuities(table, ends, discontinuities, is_grouped)
    elif table.has_next_observations:
        table = table.add_note(
            f"{table.format_columns(Role.NEXT_OBSERVATION)} does not match the following rows, so "
            "it ends no episodes"
        )
    timeouts_marked = (
        is_stated
        or Role.TRUNCATED in table.columns
        or discontinuities is not None
        or bool(table.missing_actions.any())
    )
    if not timeouts_marked:
        _check_end_flags_found(table, step_limit)
    offsets = offsets_of(ends)
    streams = _get_stream_codes(table, offsets[:-1])
    terminated, truncated = _classify_endings(table, offsets, streams, state.boundary_role)
    predecessors = _find_predecessors(table, offsets, streams)
    return table, Segments(offsets, terminated, truncated, predecessors, timeouts_marked)


def _find_stated_ends(
    state: SortedTable, discontinuities: Array | None
) -> tuple[StepTable, Array, Role | None]:
    """The ends that need no end flag, and the column, if any, that states all of them."""
    table, role, ends = state.table, state.boundary_role, np.roll(state.starts, -1)
    if state.id_reuse_rows is not None:
        reused = _find_reused_ids(table, state.id_reuse_rows, discontinuities)
        ends[reused] = True
        if len(reused):
            table = table.add_note(f"{len(reused):,} episodes reuse an earlier episode's id")
    if role is None and table.groups is None:
        if Role.START in table.columns:
            role, ends = Role.START, ends | np.roll(table.columns[Role.START], -1)
        elif {Role.DONE, Role.TERMINATED} <= table.columns.keys():
            # One flag states that an episode ends, and the other states how.
            role, ends = (
                Role.DONE,
                ends | table.columns[Role.DONE] | table.get_flags(Role.TRUNCATED),
            )
    if role not in (None, Role.STEP):
        table = table.add_note(f"{table.format_columns(role)} delimits {ends.sum():,} episodes")
    return table, ends, role


def _find_reused_ids(table: StepTable, rows: Array, discontinuities: Array | None) -> Array:
    is_end = (table.end_flags | table.missing_actions)[rows]
    if discontinuities is not None:
        return rows[is_end | discontinuities[rows]]
    if not is_end.all():
        row = int(rows[is_end.argmin()])
        raise InputError(
            f"The {table.format_columns(Role.EPISODE)} of {table.format_row(row)} comes back at "
            f"{table.format_row(row + 1)}, for the same episode or for a new one. Log each row's "
            "step, or give each episode its own id."
        )
    return rows


def _find_inner_flags(table: StepTable, ends: Array, trailing: Array) -> Array:
    """Flagged rows that are followed, before the next end, by a row that is not `trailing`."""
    rows = np.flatnonzero(table.end_flags & ~ends)
    if not len(rows):
        return rows
    step_rows, last_rows = np.append(np.flatnonzero(~trailing), len(table)), np.flatnonzero(ends)
    next_step_rows = step_rows[np.searchsorted(step_rows, rows, side="right")]
    return rows[next_step_rows <= last_rows[np.searchsorted(last_rows, rows)]]


def _apply_inner_flags(
    table: StepTable, ends: Array, role: Role | None, discontinuities: Array | None
) -> tuple[StepTable, Array]:
    """Resolves end flags inside the episodes that `role`, or else the file's groups, delimit."""
    # A flag may repeat until the end, or precede a row with the final observation.
    rows = _find_inner_flags(table, ends, table.missing_actions | table.end_flags)
    if not len(rows):
        return table, ends
    if discontinuities is not None:
        end_rows = rows[discontinuities[rows]]
    elif table.source.finals is not None:
        end_rows = rows[:0]  # one final observation, so one episode
    elif role is None:
        end_rows = rows[~_find_goal_flags(table, ends, None)[rows]]
    else:
        flag_role = table.find_end_flag_role(int(rows[0]))
        raise InputError(
            f"At {table.format_row(int(rows[0]))}, {table.format_columns(flag_role)} ends an "
            f"episode that {table.format_columns(role)} continues. Leave one out, with --column "
            f"{flag_role}= or --column {role}=."
        )
    if len(end_rows):
        table = table.add_note(f"{len(end_rows):,} more episodes end at a flag")
    if ignored_count := len(rows) - len(end_rows):
        table = table.add_note(f"{ignored_count:,} flags end no episode, since no reset follows")
    return table, _set_rows(ends, end_rows)


def _apply_end_flags(
    table: StepTable, ends: Array, discontinuities: Array | None
) -> tuple[StepTable, Array]:
    """Ends episodes at flags and at rows that hold only an observation."""
    flags, rewards = table.end_flags, table.columns[Role.REWARD]
    if table.missing_actions.any():
        has_no_reward = table.missing_rewards | ((rewards == 0) & np.roll(flags, 1))
        is_bare = table.missing_actions & has_no_reward
        bare_ends = np.roll(is_bare, -1) if is_bare[0] else is_bare
        if flags.any():
            bare_ends = bare_ends & (flags | np.roll(flags, 1))
        elif bare_ends.any():
            note = f"rows with only an observation delimit {bare_ends.sum():,} episodes"
            table = table.add_note(note)
        ends = ends | bare_ends
    rows = _find_inner_flags(table, ends, table.missing_actions)
    is_goal = _find_goal_flags(table, ends, discontinuities)[rows]
    ends = _set_rows(ends, rows[~is_goal])
    if names := [table.format_columns(role) for role in END_FLAGS if role in table.columns]:
        count = (ends & (flags | (table.missing_actions & np.roll(flags, 1)))).sum()
        table = table.add_note(f"{count:,} episodes end at {' or '.join(names)}")
    if is_goal.any():
        role = table.find_end_flag_role(int(rows[is_goal][0]))
        table = table.add_note(
            f"{is_goal.sum():,} repeated flags end no episode, since no reset follows (--column "
            f"{role}={table.get_column_name(role)} ends one at each)"
        )
    return table, ends


def _find_goal_flags(table: StepTable, ends: Array, discontinuities: Array | None) -> Array:
    """(rows,) flags that stay set while the agent is at a goal, as in D4RL's AntMaze."""
    timeouts, none = table.get_flags(Role.TRUNCATED), np.zeros(len(table), bool)
    flags = table.end_flags & ~timeouts & ~ends
    is_repeated = flags & np.roll(table.end_flags, -1)
    repeated_rows, run_ends = np.flatnonzero(is_repeated), np.flatnonzero(flags & ~is_repeated)
    if (
        len(repeated_rows) < max(_MIN_REPEATED_FLAGS, len(run_ends))
        or table.is_user_specified(Role.TERMINATED, Role.DONE, Role.NOT_DONE)
        or (discontinuities is not None and discontinuities[repeated_rows].mean() > 0.5)
    ):
        return none
    # AntMaze's flag is a copy of its reward, and does not restart the timeout clock.
    intervals = np.diff(np.flatnonzero(timeouts))
    is_periodic = len(intervals) > 0 and (intervals == intervals[0]).all()
    rewards = table.columns[Role.REWARD]
    copies_reward = np.array_equal((rewards == rewards.max()) & ~timeouts & ~ends, flags)
    if is_periodic and copies_reward:
        return flags

    model = DynamicsModel.fit(table, np.flatnonzero(~(table.end_flags | ends)))
    if model is None or not model.is_predictive:
        return none

    def is_reset_after(rows: Array) -> bool:
        rows = subsample(rows[rows < len(table) - 1], _SAMPLE_ROWS)
        scores = model.compute_scores(rows, rows + 1)
        return len(rows) > 0 and bool(np.median(scores) > 2 * model.typical_score)

    if is_reset_after(repeated_rows):
        return none
    if is_reset_after(run_ends):
        return is_repeated
    return flags if is_reset_after(np.flatnonzero(timeouts | ends)) else none


def _apply_discontinuities(
    table: StepTable, ends: Array, discontinuities: Array, is_grouped: bool
) -> tuple[StepTable, Array]:
    is_bare = table.missing_actions | np.roll(table.missing_actions, -1)
    rows = np.flatnonzero(discontinuities & ~ends & ~is_bare)
    is_outlier = find_outlier_mismatches(table, rows)
    # If most episodes would begin with such a value, it is the initial observation.
    if 0 < (count := is_outlier.sum()) <= ends.sum() + (~is_outlier).sum():
        table = table.add_note(f"{count:,} outlier observations end no episode")
        rows = rows[~is_outlier]
    if not len(rows):
        return table, ends
    name = table.format_columns(Role.NEXT_OBSERVATION)
    location = f"{name} differs from the following observation"
    first = table.format_row(int(rows[0]))
    if is_grouped:
        note = f"{location} at {len(rows):,} rows inside episodes, first at {first}; none is split"
        return table.add_note(note), ends
    roles = [r for r in (Role.DONE, Role.TRUNCATED, Role.START) if table.get_flags(r).any()]
    if roles and len(rows) > max(_MAX_RESTART_COUNT, _MAX_RESTART_RATE * len(table)):
        raise InputError(
            f"The flags delimit {ends.sum():,} episodes, but {location} at {len(rows):,} more "
            f"rows, first at {first}. Pass --column next_observation= to follow the flags, or "
            f"{' '.join(f'--column {role}=' for role in roles)} to end episodes at those rows."
        )
    note = f"{len(rows):,} episodes end with no flag where {location}, first at {first}"
    return table.add_note(note), _set_rows(ends, rows)


def _set_rows(mask: Array, rows: Array) -> Array:
    result = mask.copy()
    result[rows] = True
    return result


def _check_end_flags_found(table: StepTable, step_limit: int | None) -> None:
    if not table.is_user_specified(*END_FLAGS):
        # Ignoring a flag with another name would join episodes and inflate their returns.
        for name in filter(_END_FLAG_NAME.search, table.assignment.ignored):
            raise InputError(
                f"Its {name!r} may end episodes. Say so with --column truncated=NAME or --column "
                "terminated=NAME, or say that it does not with --column truncated=."
            )
    if table.columns.keys().isdisjoint(END_FLAGS) and step_limit is None:
        raise InputError(
            "Nothing in it divides the episodes. Name an id with --column episode=NAME or a flag "
            "with --column done=NAME, or give their length with --step-limit."
        )


def _get_stream_codes(table: StepTable, rows: Array) -> Array:
    if Role.STREAM not in table.columns:
        return np.zeros(len(rows), np.int64)
    return np.unique(table.columns[Role.STREAM][rows], axis=0, return_inverse=True)[1].ravel()


def _get_log_positions(table: StepTable, rows: Array) -> Array:
    """Increases with the time at which one environment logged each row."""
    # Only ids can sort a stream's episodes out of their logged order.
    return table.get_file_rows(rows) if Role.EPISODE in table.columns else rows


def _find_predecessors(table: StepTable, offsets: Array, streams: Array) -> Array:
    starts, ends = (_get_log_positions(table, rows) for rows in (offsets[:-1], offsets[1:] - 1))
    order = np.lexsort((starts, streams))
    predecessors = np.full(len(order), -1)
    if Role.STREAM in table.columns:
        predecessors[order[1:]] = np.where(np.diff(streams[order]) == 0, order[:-1], -1)
        return predecessors
    # Ids may show concurrent episodes. Environments restart in the order in which they finished.
    end_order = ends.argsort()
    finished_counts = np.searchsorted(ends[end_order], starts[order])
    env_count = (np.arange(len(order)) + 1 - finished_counts).max()
    predecessors[order[env_count:]] = end_order[: len(order) - env_count]
    return predecessors


def _classify_endings(
    table: StepTable, offsets: Array, streams: Array, boundary_role: Role | None
) -> tuple[Array, Array]:
    """Which episodes terminated, and which were truncated. The others are unfinished."""
    last_rows, lengths = offsets[1:] - 1, np.diff(offsets)
    last_step_rows = last_rows - (table.missing_actions[last_rows] & (lengths > 1))
    flags = {
        role: table.get_flags(role)[last_rows] | table.get_flags(role)[last_step_rows]
        for role in END_FLAGS
    }
    done, truncated = flags[Role.DONE] | flags[Role.NOT_DONE], flags[Role.TRUNCATED]
    terminated = flags[Role.TERMINATED] if Role.TERMINATED in table.columns else done & ~truncated
    is_flagged = terminated | truncated | done
    if Role.TRUNCATED in table.columns and is_flagged.any():
        return terminated, is_flagged & ~terminated

    # Without a timeout flag, an episode is unfinished only if its stream stops during it.
    latest_starts = np.zeros(streams.max() + 1, np.int64)
    np.maximum.at(latest_starts, streams, _get_log_positions(table, offsets[:-1]))
    is_latest = _get_log_positions(table, last_rows) >= latest_starts[streams]
    unfinished = ~is_flagged & is_latest & (table.groups is None)
    other_lengths = lengths[~unfinished]
    if is_flagged.any():
        unfinished &= lengths != lengths[~unfinished & ~is_flagged].max(initial=0)
    elif len(other_lengths):
        unfinished &= (other_lengths == other_lengths[0]).all() & (lengths < other_lengths[0])
    elif boundary_role:
        unfinished[:] = False
    return terminated, ~terminated & ~unfinished
