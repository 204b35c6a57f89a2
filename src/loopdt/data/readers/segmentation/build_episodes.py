"""Runs the segmentation stages, and builds validated episodes with a report of every decision."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space

from loopdt.data.completeness import EndFlags
from loopdt.data.episodes import Episodes
from loopdt.data.readers.options import ActionKind, ReadOptions
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.segmentation.actions import resolve_actions
from loopdt.data.readers.segmentation.boundaries import find_segments
from loopdt.data.readers.segmentation.continuity import find_discontinuities
from loopdt.data.readers.segmentation.flags import (
    check_flags_follow_steps,
    check_flags_precede_resets,
    parse_flags,
)
from loopdt.data.readers.segmentation.interleaving import check_not_interleaved
from loopdt.data.readers.segmentation.leakage import check_next_observation_leakage
from loopdt.data.readers.segmentation.padding import drop_padding
from loopdt.data.readers.segmentation.resets import ResetOffset, locate_resets
from loopdt.data.readers.segmentation.rewards import compute_rewards
from loopdt.data.readers.segmentation.row_filters import (
    RowFilter,
    clear_placeholder_actions,
    find_row_filter,
)
from loopdt.data.readers.segmentation.sorting import (
    apply_buffer_order,
    assign_streams,
    find_partial_starts,
    sort_rows,
)
from loopdt.data.readers.segmentation.table import Segments, StepTable
from loopdt.data.readers.segmentation.timeouts import check_timeouts_marked
from loopdt.data.readers.vocabulary import END_FLAGS, REQUIRED, Role
from loopdt.data.reading import Reading
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError


def build_episodes(
    rows: Rows, file_format: str, action_space: Space[Any] | ActionKind | None, options: ReadOptions
) -> Episodes:
    table, segments, row_filter = _segment_rows(rows, options)
    offsets = segments.offsets - np.append(0, row_filter.has_extra_row.cumsum())
    has_steps = np.diff(offsets) > 0
    if not has_steps.any():
        raise InputError(f"It has no steps: {table.format_columns(Role.ACTION)} is empty.")
    offsets = np.append(0, offsets[1:][has_steps])
    step_rows = {role: row_filter.select_rows(role, segments) for role in REQUIRED}

    def format_step(role: Role, step: int, index: int = 0) -> str:
        return table.format_cell(role, int(np.arange(len(table))[step_rows[role]][step]), index)

    actions = resolve_actions(
        table,
        table.columns[Role.ACTION][step_rows[Role.ACTION]],
        action_space,
        bool(options.action_names),
        lambda step: format_step(Role.ACTION, step),
    )
    reward_values = table.columns[Role.REWARD][step_rows[Role.REWARD]]
    rewards, reward_notes = compute_rewards(table, reward_values, offsets)
    partial_starts = find_partial_starts(table, segments)[has_steps]
    episodes = Episodes.checked(
        table.get_observations(step_rows[Role.OBSERVATION]),
        actions.values,
        rewards,
        actions.space,
        lambda name, step, index: format_step(Role(name.removesuffix("s")), step, index),
        offsets=offsets,
        terminated=segments.terminated[has_steps],
        truncated=segments.truncated[has_steps],
        layout=rows.layout,
        action_names=actions.names,
        timeouts_marked=segments.timeouts_marked,
        end_flags=_classify_end_flags(table.assignment.parts.keys() & set(END_FLAGS)),
        partial_starts=partial_starts,
        final_observations=_get_final_observations(table, segments, row_filter, has_steps),
    )
    if actions.is_one_hot:
        episodes = replace(episodes, action_space_inferred=True)

    notes = [*table.notes, *row_filter.notes, *actions.notes, *reward_notes]
    if empty_count := (~has_steps).sum():
        notes.append(f"{empty_count:,} episodes with no steps are dropped")
    if partial_count := partial_starts.sum():
        notes.append(f"{partial_count:,} episodes are not logged from their first step")
    if options.step_limit is not None:
        episodes = episodes.cut(options.step_limit)
        cut_count = len(episodes) - has_steps.sum()
        notes.append(f"the step limit of {options.step_limit:,} adds {cut_count:,} boundaries")
    assignment = table.assignment
    columns = {
        str(assignment.reward_source if role is Role.REWARD else role): assignment.columns(role)
        for role in assignment.parts
    }
    reading = Reading(file_format, columns, assignment.ignored, notes)
    return replace(episodes, reading=reading)


def _classify_end_flags(roles: set[Role]) -> EndFlags:
    if Role.TRUNCATED in roles or {Role.TERMINATED} < roles:
        return "separate"
    return "combined" if roles else "none"


def _segment_rows(rows: Rows, options: ReadOptions) -> tuple[StepTable, Segments, RowFilter]:
    table = parse_flags(apply_buffer_order(StepTable.from_rows(rows)))
    if options.extra_rows != "none":
        table = clear_placeholder_actions(drop_padding(table))
    state = sort_rows(assign_streams(table, options.num_envs))

    discontinuities = find_discontinuities(state)
    if discontinuities is None and options.num_envs is None:
        check_not_interleaved(state)
    check_flags_follow_steps(state, discontinuities)
    table, segments = find_segments(state, discontinuities, options.step_limit)

    reset_offset = locate_resets(table, segments)
    if state.boundary_role is None and Role.START not in table.columns:
        check_flags_precede_resets(table, reset_offset)
        has_length = table.groups is not None or options.step_limit is not None
        # Next observations that never break hold the reset observation, and so show no timeout.
        shows_resets = discontinuities is not None and bool(discontinuities.any())
        if not (has_length or table.missing_actions.any() or reset_offset is ResetOffset.EARLY):
            check_timeouts_marked(table, segments, shows_resets, options.env_step_limit)
    check_next_observation_leakage(table, segments)
    row_filter = find_row_filter(table, segments, options.extra_rows, reset_offset, discontinuities)
    return table, segments, row_filter


def _get_final_observations(
    table: StepTable, segments: Segments, row_filter: RowFilter, has_steps: Array
) -> Array | None:
    """In the file's precision. None unless every episode has a valid one."""
    source, last_rows = table.source, segments.last_rows[has_steps]
    if row_filter.has_extra_row.any() and not row_filter.omits_first_observation:
        if not row_filter.has_extra_row.all():
            return None
        finals = table.get_observations(last_rows)
    elif table.has_next_observations:
        finals = table.get_observations(last_rows, Role.NEXT_OBSERVATION)
    elif (
        source.finals is not None
        and source.groups is not None
        and table.file_rows is None
        and np.array_equal(source.groups, segments.offsets)
    ):
        finals = source.finals[has_steps]
    else:
        return None
    # Many logs leave the next observation empty, or black, at an episode's end.
    if source.layout.images and not finals.reshape(len(finals), -1).any(1).all():
        return None
    is_finite = abs(source.layout.numbers_of(finals)) <= np.finfo(np.float32).max
    return finals if is_finite.all() else None
