"""Measures where the observations show a reset, relative to the episode boundaries."""

from enum import IntEnum

import numpy as np

from loopdt.data.readers.segmentation.dynamics import DynamicsModel
from loopdt.data.readers.segmentation.table import Segments, StepTable, subsample
from loopdt.specs.arrays import Array

_MAX_BOUNDARIES = 256
_MAX_STATE_ROWS, _MAX_STATE_FEATURES = 4096, 256
_MIN_EPISODE_ROWS = 3
# A reset's prediction error exceeds an ordinary step's by this factor, or by the larger one if
# there are too few boundaries to average over.
_SCORE_RATIO, _FEW_BOUNDARIES_SCORE_RATIO = 2, 4
_FEW_BOUNDARIES = 8
_CHANGE_RATIO = 1.25
_MAX_INITIAL_STATE_RATE = 0.75
_MAX_CHANCE = 0.02


class ResetOffset(IntEnum):
    """The row that holds the initial observation, relative to an episode's first row."""

    EARLY = -1
    ALIGNED = 0
    LATE = 1


def locate_resets(table: StepTable, segments: Segments) -> ResetOffset | None:
    """None if the observations are inconclusive."""
    is_long = segments.lengths >= _MIN_EPISODE_ROWS
    has_predecessor = segments.predecessors >= 0
    episodes = np.flatnonzero(has_predecessor & is_long & is_long[segments.predecessors])
    if not len(episodes) or not table.feature_count:
        return None
    episodes = subsample(episodes, _MAX_BOUNDARIES)
    first_rows = segments.first_rows[episodes]
    last_rows = segments.last_rows[segments.predecessors[episodes]]
    transitions = {
        ResetOffset.EARLY: (last_rows - 1, last_rows),
        ResetOffset.ALIGNED: (last_rows, first_rows),
        ResetOffset.LATE: (first_rows, first_rows + 1),
    }
    is_inner = np.ones(len(table), bool)
    for rows in (segments.first_rows, segments.last_rows - 1, segments.last_rows):
        is_inner[rows] = False
    inner_rows = np.flatnonzero(is_inner)
    if not len(inner_rows):
        return None
    offset = _locate_by_prediction_error(table, transitions, inner_rows)
    if offset is None:
        opening_rows = subsample(segments.first_rows[~has_predecessor], _MAX_BOUNDARIES)
        return _locate_by_initial_state(table, transitions, inner_rows, opening_rows)
    return offset


def hash_states(table: StepTable, rows: Array) -> Array:
    """(rows,) a random projection, which is equal for equal observations."""
    features = subsample(np.arange(table.feature_count), _MAX_STATE_FEATURES)
    weights = np.random.default_rng(0).random(len(features))
    with np.errstate(over="ignore", invalid="ignore"):
        return (table.get_features(rows, features) * weights).sum(1)


def _locate_by_prediction_error(
    table: StepTable, transitions: dict[ResetOffset, tuple[Array, Array]], inner_rows: Array
) -> ResetOffset | None:
    model = DynamicsModel.fit(table, inner_rows)
    has_few = len(transitions[ResetOffset.ALIGNED][0]) < _FEW_BOUNDARIES
    if model is None or (has_few and not model.is_predictive):
        return None
    scores = {key: np.median(model.compute_scores(*pair)) for key, pair in transitions.items()}
    changes = {key: abs(model.compute_changes(*pair)).mean() for key, pair in transitions.items()}
    ratio = _FEW_BOUNDARIES_SCORE_RATIO if has_few else _SCORE_RATIO
    offset = max(scores, key=lambda key: scores[key])
    others = [key for key in ResetOffset if key != offset]
    has_error = scores[offset] > ratio * max(model.typical_score, *(scores[key] for key in others))
    # Among unpredictable observations, one outlier has an error only on the way in, like a reset.
    # It differs in that the change on the way out is as large.
    has_jump = changes[offset] > _CHANGE_RATIO * max(changes[key] for key in others)
    return offset if has_error and (model.is_predictive or has_jump) else None


def _locate_by_initial_state(
    table: StepTable,
    transitions: dict[ResetOffset, tuple[Array, Array]],
    inner_rows: Array,
    opening_rows: Array,
) -> ResetOffset | None:
    """For tasks with one initial state: the offset at which all episodes share a state."""
    inner_rows = subsample(inner_rows, _MAX_STATE_ROWS)
    inner_states, opening_states = hash_states(table, inner_rows), hash_states(table, opening_rows)
    first_states = hash_states(table, transitions[ResetOffset.ALIGNED][1])
    first_state_count = len(np.unique(first_states))
    for offset in (ResetOffset.ALIGNED, ResetOffset.LATE, ResetOffset.EARLY):
        states = hash_states(table, transitions[offset][1])
        state = states[0]
        # An environment's first row is in the initial state, unless the log starts mid-episode.
        is_mid_episode = np.isin(opening_states, inner_states) & (first_state_count > 2)
        if offset is ResetOffset.LATE:
            is_mid_episode &= ~np.isin(opening_states, first_states)
        if (states != state).any() or not ((opening_states == state) | is_mid_episode).all():
            continue
        frequency = ((inner_states == state).sum() + 1) / (len(inner_states) + 2)
        is_significant = frequency ** len(states) <= _MAX_CHANCE
        if offset is ResetOffset.LATE:
            # No step starts from a terminal state.
            is_significant |= not np.isin(first_states, [*inner_states, state]).any()
            is_significant &= frequency < _MAX_INITIAL_STATE_RATE
        elif offset is ResetOffset.EARLY:
            # Episodes may also end in one state. The rows after it are then not its successors.
            successors = hash_states(table, inner_rows[inner_states == state] + 1)
            is_significant &= np.isin(first_states, successors).all()
        return offset if is_significant else None
    return None
