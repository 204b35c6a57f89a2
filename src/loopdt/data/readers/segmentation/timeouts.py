"""Detects resets at a fixed episode length that no flag marks."""

from dataclasses import dataclass

import numpy as np

from loopdt.data.readers.segmentation.dynamics import DynamicsModel
from loopdt.data.readers.segmentation.resets import hash_states
from loopdt.data.readers.segmentation.table import Segments, StepTable, subsample
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array, runs_of_rows
from loopdt.specs.errors import InputError

_MAX_ROWS = 2**14
_MAX_INITIAL_ROWS = 256
_MIN_STEP_LIMIT = 4
_MAX_CANDIDATES = 64
# A jump has this multiple of the upper quartile of the residuals in most features.
_JUMP_RATIO = 4
_MIN_RESIDUAL = 0.005  # standard deviations
_MIN_JUMP_RATE = 0.6
_MAX_JUMP_CHANCE, _MAX_REVISIT_CHANCE = 0.02, 1e-6


@dataclass(frozen=True, eq=False)
class _Sample:
    """Contiguous rows from the start of the longest segments, without each first row."""

    rows: Array
    positions: Array
    """Each row's index within its segment."""
    is_opening: Array
    """True in a stream's first segment, which may start mid-episode."""


def check_timeouts_marked(
    table: StepTable, segments: Segments, shows_resets: bool, env_step_limit: int | None
) -> None:
    """Raises if the observations reset at a fixed length, unless that is `env_step_limit`.

    `shows_resets`: next observations show each reset, except from an initial state to itself.
    """
    if table.get_flags(Role.TRUNCATED).any() or table.is_user_specified(Role.TRUNCATED):
        return
    if segments.lengths.max() <= _MIN_STEP_LIMIT:
        return
    sample = _sample_longest_segments(segments)
    if shows_resets:
        found = _find_hidden_timeouts(table, segments, sample)
    elif (model := DynamicsModel.fit(table, sample.rows - 1)) is None:
        return
    elif model.features.is_continuous.any():
        found = _find_periodic_jumps(model, segments, sample)
    else:
        found = _find_periodic_initial_states(table, segments, sample)
    if found is None:
        return
    step_limit, first_row, is_aligned = found
    # Flags at multiples of the length mark the timeouts, so the jumps are phases of the task.
    flagged_lengths = segments.lengths[table.end_flags[segments.last_rows]]
    if len(flagged_lengths) > 1 and not (flagged_lengths[1:] % step_limit).any():
        return
    if is_aligned and step_limit == env_step_limit and not segments.timeouts_marked:
        return
    precondition = "" if is_aligned else "remove the partial first episode and "
    raise InputError(
        f"The observation resets after every {step_limit:,} steps with no end flag, as at "
        f"{table.format_row(first_row)}. If those are timeouts, {precondition}pass --step-limit "
        f"{step_limit} to end episodes there. If the episodes continue, pass --column truncated=."
    )


def _sample_longest_segments(segments: Segments) -> _Sample:
    order = np.argsort(-segments.lengths, kind="stable")
    counts = np.minimum(segments.lengths[order] - 1, _MAX_ROWS // 2)
    is_kept = counts.cumsum() <= _MAX_ROWS
    order, counts = order[is_kept], counts[is_kept]
    first_rows = segments.first_rows[order]
    rows = runs_of_rows(first_rows + 1, counts)
    is_opening = (segments.predecessors[order] < 0).repeat(counts)
    return _Sample(rows, rows - first_rows.repeat(counts), is_opening)


def _find_periodic_jumps(
    model: DynamicsModel, segments: Segments, sample: _Sample
) -> tuple[int, int, bool] | None:
    """The period, a row where a jump lands, and whether the period divides every position."""
    if not model.is_predictive:
        return None
    # A feature that is held between updates jumps at each update.
    changes = model.compute_changes(sample.rows - 1, sample.rows)
    is_dynamic = model.features.is_continuous & ((changes != 0).mean(0) > 0.5)
    if not is_dynamic.any():
        return None
    scale = np.maximum(np.quantile(model.residuals, 0.75, axis=0), _MIN_RESIDUAL)
    ratios = (model.compute_residuals(sample.rows - 1, sample.rows) / scale)[:, is_dynamic]
    # A clock that wraps, or a collision, moves only some of the features.
    is_jump = (ratios > _JUMP_RATIO).mean(1) > 0.5
    jumps = np.flatnonzero(is_jump)
    if len(jumps) < 2:
        return None
    # Steps since the previous jump, or since the start of the segment.
    intervals = np.minimum(sample.positions[jumps], np.diff(jumps, prepend=-len(is_jump)))
    values, counts = np.unique(intervals, return_counts=True)
    candidates = values[np.argsort(-counts, kind="stable")[:_MAX_CANDIDATES]]
    opening_jumps = sample.positions[is_jump & sample.is_opening]
    for period in np.sort(candidates[candidates >= _MIN_STEP_LIMIT]).tolist():
        phases = np.bincount(opening_jumps % period, minlength=1)
        for phase in dict.fromkeys([0, int(phases.argmax())]):
            is_expected = (sample.positions - phase * sample.is_opening) % period == 0
            is_hit = is_jump & is_expected
            hit_count, expected_count = int(is_hit.sum()), int(is_expected.sum())
            # Most jumps must be explained, or the observation jumps for other reasons too.
            if hit_count < max(2, _MIN_JUMP_RATE * expected_count, len(jumps) / 4):
                continue
            jump_rate = (len(jumps) - hit_count + 1) / len(is_jump)
            # The period and the phase were each fitted to one jump.
            chance = (jump_rate * expected_count / hit_count) ** (hit_count - 1 - bool(phase))
            rows = sample.rows[is_hit]
            if chance < _MAX_JUMP_CHANCE and _resemble_initial_rows(model, segments, rows):
                return period, int(rows.min()), phase == 0
    return None


def _resemble_initial_rows(model: DynamicsModel, segments: Segments, rows: Array) -> bool:
    """Whether the observations are in the initial range, as those of a later phase are not."""
    if len(segments) < 2:
        return True
    initial = model.features.get_observations(subsample(segments.first_rows, _MAX_INITIAL_ROWS))
    low, high = initial.min(0), initial.max(0)
    margin = (high - low) * 64 / len(initial) ** 2 + _MIN_RESIDUAL
    center = np.median(model.features.get_observations(rows), axis=0)
    return bool(((low - margin <= center) & (center <= high + margin)).all())


def _find_hidden_timeouts(
    table: StepTable, segments: Segments, sample: _Sample
) -> tuple[int, int, bool] | None:
    """Discontinuities give the step limit, and longer episodes are in an initial state there."""
    is_unflagged = segments.truncated | segments.unfinished
    lengths = segments.lengths[
        is_unflagged & np.isin(np.arange(len(segments)), segments.predecessors)
    ]
    if (
        len(lengths) < 2
        or not table.feature_count
        or (period := int(lengths.min())) < _MIN_STEP_LIMIT
    ):
        return None
    rows = sample.rows[sample.positions % period == 0]
    if not len(rows) or (lengths % period).any():
        return None
    initial_states = hash_states(table, subsample(segments.first_rows, _MAX_ROWS))
    is_initial = np.isin(hash_states(table, rows), initial_states)
    return (period, int(rows.min()), True) if is_initial.all() else None


def _find_periodic_initial_states(
    table: StepTable, segments: Segments, sample: _Sample
) -> tuple[int, int, bool] | None:
    """For tabular tasks with one initial state, which a timeout returns to from any state."""
    initial_states = hash_states(table, subsample(segments.first_rows, _MAX_INITIAL_ROWS))
    if (initial_states != initial_states[0]).any():
        return None
    is_initial = hash_states(table, sample.rows) == initial_states[0]
    totals = np.bincount(sample.positions)
    hits = np.bincount(sample.positions, is_initial)
    for period in np.flatnonzero(hits == totals).tolist():
        if period < _MIN_STEP_LIMIT or (hits[::period] < totals[::period]).any():
            continue
        rows = sample.rows[sample.positions % period == 0]
        # A policy that walks in a cycle returns from the same few states.
        previous_states = hash_states(table, rows - 1)
        frequency = max(is_initial.mean(), (previous_states == initial_states[0]).mean())
        if frequency ** len(rows) < _MAX_REVISIT_CHANCE and len(np.unique(previous_states)) > 4:
            return period, int(rows.min()), True
    return None
