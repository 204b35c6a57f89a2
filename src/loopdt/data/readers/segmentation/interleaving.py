"""Detects rows from several environments that no column tells apart.

A periodic signal also resembles a later row more than the following one, so that alone is not
enough. The flags must agree: a reset interrupts every row of a sequential log, but only one
environment's rows in an interleaved one.
"""

import numpy as np

from loopdt.data.readers.roles import listed
from loopdt.data.readers.segmentation.dynamics import FeatureSampler, solve_least_squares
from loopdt.data.readers.segmentation.resets import hash_states
from loopdt.data.readers.segmentation.sorting import SortedTable
from loopdt.data.readers.segmentation.table import subsample
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_LAGS = np.array([*range(1, 65), 96, 100, 128, 200, 256, 512, 1000, 1024, 2048, 4096])
_SAMPLE_ROWS, _MIN_ROWS = 384, 30
_MIN_STEPS_PER_ENV = 8
# In standard deviations. Below this error, the following row is well predicted.
_MIN_LAG_ONE_ERROR = 0.1
# A later row continues a row if it lowers the error by this ratio in this share of the features.
_MAX_ERROR_RATIO, _MIN_FEATURE_SHARE = 0.6, 0.25
_MIN_RESET_ERROR_RATIO, _MIN_CONCLUSIVE_FLAGS = 2, 16
_MAX_STATES, _MIN_ROWS_PER_STATE, _STATE_SAMPLE_ROWS = 64, 8, 2048
_MAX_TRANSITION_RATIO, _MIN_TABULAR_FLAGS = 0.7, 8
_NEIGHBOR_COUNT, _MATCHING_ITERATIONS = 12, 6
_MAX_MATCHED_ERROR_RATIO = 0.45
_MIN_DEFERRED_RATE, _MIN_DEFERRED_COUNT = 0.15, 3


def check_not_interleaved(state: SortedTable) -> None:
    """Raises if a later row, and not the following one, continues each row."""
    table = state.table
    if Role.STREAM in table.columns or table.is_user_specified(Role.STREAM):
        return
    # Ids and groups state that rows are one episode, unless flags inside them disagree.
    is_grouped = state.boundary_role is not None or table.groups is not None
    if is_grouped and not (table.end_flags & ~np.roll(state.starts, -1)).any():
        return
    if not table.end_flags.any() and Role.START in table.columns:
        table = table.set_column(Role.DONE, table.columns[Role.START])
    offsets = np.append(np.flatnonzero(state.starts), len(table))
    lags = _LAGS[np.median(np.diff(offsets)) / _MIN_STEPS_PER_ENV >= _LAGS]
    if len(lags) < 2 or (features := FeatureSampler.fit(table)) is None:
        return
    rows = subsample(np.flatnonzero(~table.end_flags), _STATE_SAMPLE_ROWS)
    rows = rows[rows + lags[-1] < offsets[np.searchsorted(offsets, rows, side="right")]]
    if len(rows) < max(_MIN_ROWS, 3 * len(features.is_continuous)):
        return

    candidates = f" (one of {listed(names)})" if (names := table.assignment.ignored) else ""
    by_column = f"--column stream=NAME{candidates}"
    regression_rows = subsample(rows, _SAMPLE_ROWS)
    lag_one_errors = _compute_lag_errors(features, regression_rows, lags[:1])[0]
    is_discontinuous = (lag_one_errors > _MIN_LAG_ONE_ERROR).mean() >= _MIN_FEATURE_SHARE
    if not is_discontinuous:
        return
    lag = _find_tabular_lag(features, rows, lags) or _find_lag(features, regression_rows, lags)
    if lag is not None:
        raise InputError(
            f"Its observations continue {lag} rows later and not in the following row, so {lag} "
            f"environments are interleaved. Pass --num-envs {lag} or {by_column} to separate them, "
            "or --num-envs 1 if the rows are consecutive steps."
        )
    if lags[-1] >= _NEIGHBOR_COUNT and _has_irregular_successors(
        features, regression_rows, float(lag_one_errors.mean())
    ):
        raise InputError(
            "Its observations continue in later rows and not in the following one, so several "
            f"environments are interleaved. Name the environment's id with {by_column}, or pass "
            "--num-envs 1 if the rows are consecutive steps."
        )


def _compute_lag_errors(features: FeatureSampler, rows: Array, lags: Array) -> Array:
    """(lags, features) the error of a regression from each row to the one that many rows later."""
    inputs = features.get_inputs(rows)
    targets = features.get_observations((rows[:, None] + lags).ravel()).reshape(len(rows), -1)
    errors = abs(targets - inputs @ solve_least_squares(inputs, targets))
    return _trim_mean(errors).reshape(len(lags), -1)


def _trim_mean(errors: Array) -> Array:
    """Each column's mean without its upper tail, which holds the resets."""
    return np.sort(errors, axis=0)[: len(errors) * 9 // 10].mean(0)


def _find_lag(features: FeatureSampler, rows: Array, lags: Array) -> int | None:
    errors = _compute_lag_errors(features, rows, lags)
    is_improved = (errors[0] > _MIN_LAG_ONE_ERROR) & (errors < _MAX_ERROR_RATIO * errors[0])
    # A feature that is almost always at one value has a low error at any lag.
    observations = features.get_observations(rows)
    spread = _trim_mean(abs(observations - np.median(observations, axis=0)))
    is_improved &= errors < _MAX_ERROR_RATIO * spread
    is_candidate = (is_improved.mean(1) >= _MIN_FEATURE_SHARE) & (errors.sum(1) < errors[0].sum())
    if not is_candidate.any():
        return None
    lag, is_improved = int(lags[is_candidate.argmax()]), is_improved[is_candidate.argmax()]
    flagged_rows = np.flatnonzero(features.table.end_flags[:-1])
    # If the lag is the episode length, one environment would have only one-step episodes.
    if 2 * np.bincount(flagged_rows % lag).max(initial=0) > len(features.table) / lag:
        return None
    if len(flagged_rows):
        if _has_synchronous_flags(features, lag):
            return lag
        if not _resets_one_env(features, rows, lag, is_improved):
            return None
    if len(flagged_rows) >= _MIN_CONCLUSIVE_FLAGS:
        return lag
    # With few flags or none, the later row must also be nearer, and in several features.
    distances = [abs(features.get_observations(rows + n) - observations).mean(0) for n in (1, lag)]
    is_nearer = distances[1] < distances[0]
    has_several_features = (is_improved & is_nearer).sum() > 1
    return lag if has_several_features and not _is_nonlinearly_predictable(features, rows) else None


def _sample_flagged_rows(features: FeatureSampler, before: int, after: int) -> Array:
    """Flagged rows that follow an unflagged one, with this many rows before and after them."""
    flags = features.table.end_flags
    rows = np.flatnonzero(flags[1:] & ~flags[:-1]) + 1
    return subsample(rows[(rows >= before) & (rows + after < len(flags))], _SAMPLE_ROWS)


def _has_synchronous_flags(features: FeatureSampler, lag: int) -> bool:
    """Whether most flags are in runs of `lag`, as when all environments time out together."""
    rows = _sample_flagged_rows(features, 0, lag - 1)
    is_run = features.table.end_flags[rows[:, None] + np.arange(lag)].all(1)
    return bool(lag * is_run.sum() > (~is_run).sum())


def _resets_one_env(features: FeatureSampler, rows: Array, lag: int, is_improved: Array) -> bool:
    """Whether a flag interrupts its own environment's rows, and not those of its neighbors."""
    flagged_rows = _sample_flagged_rows(features, lag + 1, 2 * lag + 1)
    if not len(flagged_rows):
        return False
    weights = solve_least_squares(features.get_inputs(rows), features.get_observations(rows + lag))

    def compute_error(rows: Array) -> float:
        errors = features.get_observations(rows + lag) - features.get_inputs(rows) @ weights
        return float(np.median(abs(errors[:, is_improved]).mean(1)))

    # The reset is one step early with flags on first rows, and one late with autoreset rows.
    for shift in (-lag, 0, lag):
        before, own, after = (compute_error(flagged_rows + shift + n) for n in (-1, 0, 1))
        if own > _MIN_RESET_ERROR_RATIO * max(before, after, compute_error(rows)):
            return True
    return False


def _is_nonlinearly_predictable(features: FeatureSampler, rows: Array) -> bool:
    """Whether the most similar row from another part of the log has a similar following row."""
    current, following = features.get_observations(rows), features.get_observations(rows + 1)
    distances = abs(current[:, None] - current).sum(2)
    distances[abs(rows[:, None] - rows) < np.ptp(rows) / 8] = np.inf
    neighbor_error = abs(following - following[distances.argmin(1)]).mean()
    inputs = features.get_inputs(rows)
    linear_error = abs(following - inputs @ solve_least_squares(inputs, following)).mean()
    return bool(neighbor_error < 0.75 * linear_error)


def _find_tabular_lag(features: FeatureSampler, rows: Array, lags: Array) -> int | None:
    """A state has few successors, but any state of another environment can follow it."""
    table = features.table
    states, codes = np.unique(hash_states(table, rows), return_inverse=True)
    if features.is_continuous.any() or len(states) > min(
        _MAX_STATES, len(rows) / _MIN_ROWS_PER_STATE
    ):
        return None

    def count_transitions(lag: int) -> int:
        next_codes = np.unique(hash_states(table, rows + lag), return_inverse=True)[1]
        return len(np.unique(next_codes * len(states) + codes))

    max_count = _MAX_TRANSITION_RATIO * count_transitions(1)
    lag = next((int(lag) for lag in lags[1:] if count_transitions(lag) < max_count), None)
    if lag is None or _has_synchronous_flags(features, lag):
        return lag
    # Initial states are few. They follow the flags at the lag of one step.
    flagged_rows = _sample_flagged_rows(features, 0, 2 * lag)
    counts = [len(np.unique(hash_states(table, flagged_rows + n))) for n in (1, 0, lag, 2 * lag)]
    return (
        lag
        if len(flagged_rows) >= _MIN_TABULAR_FLAGS and 3 * min(counts[1:]) <= counts[0]
        else None
    )


def _has_irregular_successors(features: FeatureSampler, rows: Array, lag_one_error: float) -> bool:
    """For asynchronous environments, whose rows alternate with no fixed period.

    Alternates between matching each row to the later row that the model predicts best, and
    refitting the model to those pairs.
    """
    unflagged_rows = _sample_flagged_rows(features, 0, _NEIGHBOR_COUNT) - 1
    if features.is_continuous.sum() < 2 or len(unflagged_rows) < _MIN_DEFERRED_COUNT:
        return False
    # The last rows of the sample precede flags. A sequential log never continues them later.
    all_rows = np.concatenate([rows, unflagged_rows])
    inputs, predictions = features.get_inputs(all_rows), features.get_observations(all_rows)
    later = np.stack([features.get_observations(all_rows + 1 + n) for n in range(_NEIGHBOR_COUNT)])
    for _ in range(_MATCHING_ITERATIONS):
        errors = abs(later - predictions).mean(2)
        targets = later[errors.argmin(0), np.arange(len(all_rows))]
        inliers = errors.min(0) <= np.quantile(errors.min(0), 0.8)
        predictions = inputs @ solve_least_squares(inputs[inliers], targets[inliers])
    errors = abs(later - predictions).mean(2)
    best_errors = errors.min(0)
    # The best of several candidates is close by chance, so unrelated rows set the baseline.
    unrelated = later[:, np.random.default_rng(0).permutation(len(all_rows))]
    baseline = np.median(abs(unrelated - predictions).mean(2).min(0))
    is_deferred = (2 * best_errors < baseline) & (errors[0] > np.maximum(3 * best_errors, baseline))
    crosses_flag = is_deferred[len(rows) :]
    return bool(
        np.median(best_errors) < _MAX_MATCHED_ERROR_RATIO * min(baseline, lag_one_error)
        and min(is_deferred.mean(), crosses_flag.mean()) > _MIN_DEFERRED_RATE
        and crosses_flag.sum() >= _MIN_DEFERRED_COUNT
        and not _is_nonlinearly_predictable(features, rows)
    )
