"""Detects a shifted log: one whose rows hold the observation after the action.

A transition is two consecutive rows of an episode, (observation, action) and (next_observation,
next_action). In an aligned log `action` causes the change of observation, and in a shifted log
`next_action` does. A log is refused only if two models agree:

- Forward dynamics. Given `observation`, `next_action` predicts `next_observation` far better than
  `action` does, even together with the earlier actions that a delayed actuator responds to.
- Inverse dynamics. Both observations predict `next_action` better than `next_observation` alone
  does. This excludes a Markov policy, whose action reveals the observation in its own row.

The models are fitted by linear regression, and for discrete actions also as lookup tables.
"""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from loopdt.data.episodes import Episodes
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

TIMING_HINT = (
    "If the rows were logged as in `obs, reward, ... = env.step(action); log(obs, action, "
    "reward)`, pass `--observation-timing after-action`, which pairs each action with the previous "
    "row's observation and drops each episode's first step. If each row does hold the observation "
    "that its action was chosen from, pass `--observation-timing before-action`. In Python, pass "
    "`observation_timing=` to `load_episodes` or `from_arrays`."
)

_MAX_TRANSITIONS = 2048
_MAX_SAMPLED_VALUES = 2**19
_MIN_TRANSITIONS = 40

# An error ratio is the error of the worse model over that of the better one.
_MIN_TABULAR_FORWARD_RATIO = 3.0
_MIN_TABULAR_INVERSE_RATIO = 1.5
_MIN_LINEAR_FORWARD_RATIO = 5.0
_MIN_LINEAR_INVERSE_RATIO = 2.0
_MAX_PAST_ACTION_RATIO = 2.0

_MIN_Z_SCORE = 5.0
_MIN_ERROR_RATE_DIFFERENCE = 0.15
_MIN_TABLE_CONFLICTS = 16
_RANK_TOLERANCE = 0.7  # for the singular values of unit-norm columns

_MAX_ACTION_DELAY = 3
_MAX_FEATURES = 32
_MAX_ONE_HOT_SIZE = 32
_MIN_ROWS_PER_COEFFICIENT = 3
_MAX_INTEGRATOR_DECAY = 0.02
# For columns scaled to a range of about 1. Smaller errors are rounding errors.
_RIDGE = 1e-9
_ERROR_FLOOR = 1e-7


def check_action_alignment(episodes: Episodes) -> None:
    """Raise `InputError` if each action explains the change into its row, not the one out of it.

    Deterministic, and invariant to each feature's offset and scale. Images are ignored, and so are
    episodes whose timing is known.
    """
    features = episodes.layout.numbers_of(episodes.observations)
    actions = episodes.actions.reshape(episodes.steps, -1)
    if episodes.logged_timing is not None or not features.size:
        return
    rows, timesteps = _sample_rows(episodes.offsets, features.shape[1] + actions.shape[1])
    observation_pairs = features[np.add.outer((0, 1), rows)]
    observation_hashes = _hash_rows(observation_pairs)
    action_hashes = _hash_rows(actions[np.add.outer((0, 1), rows)])
    is_discrete = not isinstance(episodes.action_space, Box)
    is_categorical = all(part.count for part in episodes.layout.numbers.parts)
    # A table cannot distinguish a walk along a line from a reaction to a quantized sensor.
    has_tabular_shift = (
        is_discrete
        and _detect_tabular_shift(observation_hashes, action_hashes)
        and (is_categorical or _count_change_directions(observation_pairs) > actions.shape[1])
    )

    # A duplicate of a training row would make an overfitted regression look accurate.
    indices = np.unique(_combine_hashes(*observation_hashes, *action_hashes), return_index=True)[1]
    indices = np.sort(indices[timesteps[indices] >= _MAX_ACTION_DELAY])
    action_windows = actions[np.add.outer(range(-_MAX_ACTION_DELAY, 2), rows[indices])]
    if has_tabular_shift or _detect_linear_shift(
        observation_pairs[:, indices], action_windows, is_discrete
    ):
        raise InputError(
            "The observations appear to be logged after the action: action t explains the change "
            f"from observation t-1 to t, and not the change from t to t+1. {TIMING_HINT}"
        )


def _sample_rows(offsets: Array, row_size: int) -> tuple[Array, Array]:
    """A sorted, seeded sample of rows that have a next row, and their timesteps."""
    sample_size = min(offsets[-1], _MAX_TRANSITIONS, _MAX_SAMPLED_VALUES // row_size)
    rows = np.sort(np.random.default_rng(0).choice(offsets[-1], sample_size, replace=False))
    episode_indices = offsets.searchsorted(rows, "right") - 1
    has_next_row = rows + 1 < offsets[episode_indices + 1]
    return rows[has_next_row], (rows - offsets[episode_indices])[has_next_row]


def _hash_rows(array: Array) -> Array:
    floats = array.astype(np.result_type(np.float32, array), order="C")
    bits = (floats + 0).view(np.uint32)  # adding 0 turns -0.0 into 0.0
    return bits @ np.random.default_rng(0).integers(2**64, size=bits.shape[-1], dtype=np.uint64)


def _combine_hashes(*hashes: Array) -> Array:
    combined = np.zeros_like(hashes[0])
    for column in hashes:
        combined = (combined ^ (combined >> 29) ^ column) * np.uint64(0x9E3779B97F4A7C15)
    return combined


def _count_distinct(*hashes: Array) -> int:
    keys = np.sort(_combine_hashes(*hashes))
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def _detect_tabular_shift(observation_hashes: Array, action_hashes: Array) -> bool:
    (observation, next_observation), (action, next_action) = observation_hashes, action_hashes
    # Repeating one trajectory adds no evidence, so distinct outcomes are counted as well.
    outcome_count = _count_distinct(observation, action, next_observation)
    return (
        outcome_count - _count_distinct(observation, action) >= _MIN_TABLE_CONFLICTS
        and _has_higher_error_rate(
            _find_lookup_errors(next_observation, observation, action),
            _find_lookup_errors(next_observation, observation, next_action),
            _MIN_TABULAR_FORWARD_RATIO,
        )
        and _has_higher_error_rate(
            _find_lookup_errors(next_action, next_observation),
            _find_lookup_errors(next_action, next_observation, observation),
            _MIN_TABULAR_INVERSE_RATIO,
        )
    )


def _find_lookup_errors(target: Array, *inputs: Array) -> Array:
    """For each row whose inputs occurred before, whether `target` differs from that occurrence."""
    keys = _combine_hashes(*inputs)
    order = keys.argsort(kind="stable")
    keys, target = keys[order], target[order]
    return (target[1:] != target[:-1])[keys[1:] == keys[:-1]]


def _has_higher_error_rate(errors: Array, other_errors: Array, min_ratio: float) -> bool:
    """Whether the rates differ by `min_ratio`, and significantly in a two-proportion z-test."""
    if not (errors.size and other_errors.size):
        return False
    rate, other_rate = errors.mean(), other_errors.mean()
    pooled_rate = np.append(errors, other_errors).mean()
    variance = pooled_rate * (1 - pooled_rate) * (1 / errors.size + 1 / other_errors.size)
    min_difference = max(_MIN_ERROR_RATE_DIFFERENCE, _MIN_Z_SCORE * variance**0.5)
    return bool(rate > min_ratio * other_rate and rate - other_rate > min_difference)


def _count_change_directions(observation_pairs: Array) -> int:
    """The numerical rank of the signs of the changes, in which redundant sensors count once."""
    signs = _normalize_columns(np.sign(observation_pairs[1] - observation_pairs[0], dtype=float))
    return int(np.linalg.matrix_rank(signs, tol=_RANK_TOLERANCE))


class _Fit(NamedTuple):
    """The first axis of each array is the half of the rows. Errors are mean squared errors."""

    weights: Array  # (2, inputs, targets), without the intercept
    training_errors: Array  # (2, targets), of the weights fitted on this half
    validation_errors: Array  # (2, targets), of the weights fitted on the other half


def _compute_error_ratios(baseline: _Fit, candidate: _Fit) -> Array:
    """A conservative ratio for each target, which overfitting of either model only lowers."""
    return (baseline.training_errors / candidate.validation_errors).min(0)


class _CrossValidatedRegression:
    """Ridge regressions between blocks of columns, fitted on each half of the rows in turn."""

    def __init__(self, blocks: list[Array]) -> None:
        matrix = np.concatenate([*blocks, np.ones((len(blocks[0]), 1))], 1)
        self._grams = np.stack([half.T @ half / len(half) for half in np.array_split(matrix, 2)])
        block_ends = np.cumsum([block.shape[1] for block in blocks])
        *self.block_indices, self._intercept = np.split(np.arange(matrix.shape[1]), block_ends)

    def fit(self, targets: Array, *input_blocks: Array) -> _Fit:
        inputs = np.concatenate([*input_blocks, self._intercept])
        input_grams = self._grams[:, inputs[:, None], inputs]
        cross_grams = self._grams[:, inputs[:, None], targets]
        weights = np.linalg.solve(input_grams + _RIDGE * np.eye(len(inputs)), cross_grams)

        def compute_errors(weights: Array) -> Array:
            explained = (weights * (2 * cross_grams - input_grams @ weights)).sum(1)
            return self._grams[:, targets, targets] - explained + _ERROR_FLOOR

        return _Fit(weights[:, :-1], compute_errors(weights), compute_errors(weights[::-1]))


def _detect_linear_shift(observations: Array, actions: Array, is_discrete: bool) -> bool:
    """Both arrays are (timesteps, transitions, columns), and end at each transition's next row."""
    if observations.shape[1] < _MIN_TRANSITIONS:
        return False
    one_hot = _encode_one_hot(actions) if is_discrete else None
    observations, actions = _prepare_columns(observations, actions if one_hot is None else one_hot)
    (_, row_count, feature_count), action_size = observations.shape, actions.shape[2]
    input_count = feature_count + len(actions) * action_size
    min_rows = max(_MIN_TRANSITIONS, 2 * _MIN_ROWS_PER_COEFFICIENT * input_count)
    if row_count < min_rows or not (feature_count and action_size):
        return False

    regression = _CrossValidatedRegression([*observations, *actions])
    observation, next_observation, *past_actions, next_action = regression.block_indices
    aligned = regression.fit(next_observation, observation, *past_actions)
    shifted = regression.fit(next_observation, observation, next_action)
    ratios = _compute_error_ratios(aligned, shifted)
    # A controller that reacts to a feature's change also predicts it, within these limits.
    if one_hot is None:
        # The proportional term of a PID controller appears as a decay of the feature, whereas a
        # feature that integrates the action has a weight of 1 on its previous value.
        decay = abs(1 - shifted.weights.diagonal(axis1=1, axis2=2)).max(0)
        is_explained = (ratios > _MIN_LINEAR_FORWARD_RATIO) & (decay < _MAX_INTEGRATOR_DECAY)
    else:
        # Quantizing unimodal noise to n levels divides its variance by about n**2 at most.
        is_explained = ratios > 2 * _count_distinct(_hash_rows(actions[-1])) ** 2
    if not is_explained.any():
        return False
    # If past actions add to `next_action` in predicting any feature, the evidence is conflicting.
    combined = regression.fit(next_observation, observation, next_action, *past_actions)
    if (shifted.training_errors / combined.training_errors).min(0).max() > _MAX_PAST_ACTION_RATIO:
        return False
    policy = regression.fit(next_action, next_observation, *past_actions)
    inverse = regression.fit(next_action, next_observation, observation, *past_actions)
    return bool(_compute_error_ratios(policy, inverse).max() > _MIN_LINEAR_INVERSE_RATIO)


def _encode_one_hot(actions: Array) -> Array | None:
    """None if there are too many choices, which are then treated as continuous values."""
    columns = np.unstack(actions, axis=2)
    choices = [np.unique(column[-1]) for column in columns]
    if sum(map(len, choices)) > _MAX_ONE_HOT_SIZE:
        return None
    encoded = [column[..., None] == values for column, values in zip(columns, choices, strict=True)]
    return np.concatenate(encoded, 2)


def _prepare_columns(observations: Array, actions: Array) -> tuple[Array, Array]:
    """Scale the columns, limit the features, and drop outlier rows."""
    observations, actions = _scale_robustly(observations), _scale_robustly(actions)
    if observations.shape[2] > _MAX_FEATURES and actions.size:
        indices = _select_features(observations.clip(-1, 1), actions.clip(-1, 1))
        observations = observations[..., indices]
    is_outlier = abs(np.concatenate([*observations, *actions], 1)) > 2
    keep_mask = ~is_outlier.any(1)
    return observations[:, keep_mask], actions[:, keep_mask]


def _scale_robustly(windows: Array) -> Array:
    """Map each column's 1st and 99th percentiles to -0.5 and 0.5. Drop it if they are equal."""
    values = np.sort(windows[-1], axis=0)
    trim_count = 2 + len(values) // 100
    low, high = values[[trim_count, -1 - trim_count]].astype(np.float64)
    varies = high > low
    return (windows[..., varies] - low[varies]) / (high - low)[varies] - 0.5


def _select_features(observations: Array, actions: Array) -> Array:
    """Indices of the features whose value or change correlates most with any action."""
    all_actions = _normalize_columns(np.concatenate(actions, 1))
    value_scores, change_scores = (
        abs(all_actions.T @ _normalize_columns(features)).max(0)
        for features in (observations[1], observations[1] - observations[0])
    )
    return np.argsort(-np.maximum(value_scores, change_scores), kind="stable")[:_MAX_FEATURES]


def _normalize_columns(matrix: Array) -> Array:
    """Center each column and scale it to unit norm, so that dot products are correlations."""
    centered = matrix - matrix.mean(0)
    return centered / (np.linalg.norm(centered, axis=0) + _ERROR_FLOOR)
