"""Compares each row's next observation with the following row's observation."""

import numpy as np

from loopdt.data.outliers import Range, find_observation_range
from loopdt.data.readers.segmentation.sorting import SortedTable
from loopdt.data.readers.segmentation.table import StepTable, subsample
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_CHUNK_VALUES = 2**20
_SAMPLE_ROWS = 1000

# Tolerances, in standard deviations of a feature.
_EXACT_TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = 0.1
_MAX_ROUNDING_ERROR = 0.02
# The tolerance is at least this multiple of the median rounding error.
_ROUNDING_MARGIN = 10
_SENTINEL_WIDTHS = 10  # a sentinel's distance from the sampled range
_MAX_VALUE = float(np.finfo(np.float32).max)


def find_discontinuities(state: SortedTable) -> Array | None:
    """(rows,) true where the following row does not continue this one.

    Returns None if there is no next observation, or if it rarely matches the following row.
    """
    table = state.table
    if not table.has_next_observations:
        return None
    stated_ends = np.roll(state.starts, -1) | table.end_flags | table.missing_actions
    inner_rows = np.flatnonzero(~stated_ends)
    mismatches = _compare_rows(table, _estimate_tolerance(table, inner_rows))
    unexpected_rows = inner_rows[mismatches[inner_rows]]
    if 2 * len(unexpected_rows) <= len(inner_rows):
        return mismatches

    # With nothing else to end them, episodes may be very short.
    rows = np.arange(min(len(table), _SAMPLE_ROWS))
    next_observations = _get_flat_rows(table, rows, Role.NEXT_OBSERVATION)
    chance_rate = (next_observations == _get_flat_rows(table, len(table) - 1 - rows)).all(1).mean()
    match_rate = 1 - len(unexpected_rows) / len(inner_rows)
    if stated_ends.sum() == 1 and match_rate > max(3 * chance_rate, 0.1):
        return mismatches
    if Role.STEP not in table.columns and _occur_elsewhere(table, unexpected_rows[:_SAMPLE_ROWS]):
        raise InputError(
            f"The next observation at {table.format_row(int(unexpected_rows[0]))} is not the "
            "following row's observation, as in most rows: they are shuffled, or several "
            "environments are interleaved. Pass --column stream=NAME or --num-envs N, or log each "
            "row's episode and step. If the order is right, pass --column next_observation=."
        )
    return None


def find_outlier_mismatches(table: StepTable, rows: Array) -> Array:
    """(len(rows),) true where a sentinel such as -9999, and not a reset, causes the mismatch."""
    features = np.arange(table.feature_count)
    if not len(rows) or not len(features):
        return np.zeros(len(rows), bool)
    sample = table.get_features(subsample(np.arange(len(table)), _SAMPLE_ROWS), features)
    low, high = find_observation_range(np.nan_to_num(sample).clip(-_MAX_VALUE, _MAX_VALUE))
    margin = np.where(high > low, _SENTINEL_WIDTHS * (high - low), np.inf)
    bounds = Range(low - margin, high + margin)
    stated = table.get_features(rows, features, Role.NEXT_OBSERVATION)
    following = table.get_features(rows + 1, features)
    return (bounds.excludes(stated) | bounds.excludes(following)).any(1)


def _get_flat_rows(table: StepTable, rows: Array | slice, role: Role = Role.OBSERVATION) -> Array:
    observations = table.get_observations(rows, role)
    return observations.reshape(len(observations), -1)


def _estimate_tolerance(table: StepTable, inner_rows: Array) -> Array:
    """(features,) the largest mismatch that rounding or noise in one of the columns explains."""
    features = np.arange(table.feature_count)
    if not len(inner_rows) or not len(features):
        return np.zeros(len(features))
    rows = subsample(inner_rows, int(np.clip(_CHUNK_VALUES // len(features), 16, _SAMPLE_ROWS)))
    current, stated, following = (
        np.nan_to_num(table.get_features(each, features, role), posinf=0, neginf=0)
        for each, role in (
            (rows, Role.OBSERVATION),
            (rows, Role.NEXT_OBSERVATION),
            (rows + 1, Role.OBSERVATION),
        )
    )
    with np.errstate(over="ignore", invalid="ignore"):
        pooled = np.concatenate([current, stated])
        deviation = pooled.clip(*np.quantile(pooled, [0.01, 0.99], axis=0)).std(0)
        mismatches = np.sort(abs(stated - following), axis=0)
        step_size = np.median(abs(stated - current), axis=0)
    mismatch_count = np.count_nonzero(mismatches, axis=0)
    # The median of the nonzero mismatches, which the sort puts last.
    error = mismatches[len(rows) - 1 - mismatch_count // 2, features]
    is_rounded = (mismatch_count >= 3) & (error < _MAX_ROUNDING_ERROR * deviation)
    # Coarse rounding is large against the deviation, but still smaller than one step.
    usually_differs = mismatch_count > max(len(rows) / 2, 2)
    if (usually_differs & (4 * error < step_size)).any():
        is_rounded |= usually_differs
    rounded_tolerance = np.maximum(_ROUNDED_TOLERANCE * deviation, _ROUNDING_MARGIN * error)
    return np.where(is_rounded, rounded_tolerance, _EXACT_TOLERANCE * deviation)


def _compare_rows(table: StepTable, tolerance: Array) -> Array:
    layout, last_row = table.source.layout, len(table) - 1
    mismatches = np.zeros(len(table), bool)
    chunk_rows = max(_CHUNK_VALUES // int(np.prod(layout.shape)), 1)
    for start in range(0, last_row, chunk_rows):
        stop = min(start + chunk_rows, last_row)
        stated = _get_flat_rows(table, slice(start, stop), Role.NEXT_OBSERVATION)
        following = _get_flat_rows(table, slice(start + 1, stop + 1))
        is_unequal = np.zeros(stop - start, bool)
        is_unequal[np.flatnonzero(stated != following) // stated.shape[1]] = True
        stated, following = stated[is_unequal], following[is_unequal]
        with np.errstate(over="ignore", invalid="ignore"):
            difference = layout.numbers_of(stated).astype(np.float64) - layout.numbers_of(following)
        is_close = (abs(difference) <= tolerance).all(1)
        if layout.images:
            is_close &= (stated == following)[:, layout.number_bytes :].all(1)
        mismatches[start:stop][is_unequal] = ~is_close
    return mismatches


def _occur_elsewhere(table: StepTable, rows: Array) -> bool:
    """Whether some of these rows' next observations are the observations of other rows."""
    stated = _get_flat_rows(table, rows, Role.NEXT_OBSERVATION)
    observations = table.source.arrays[Role.OBSERVATION].reshape(-1, stated.shape[1])
    # A random projection hashes the rows.
    weights = np.random.default_rng(0).random(stated.shape[1])
    queries, keys = (np.einsum("ij,j->i", each, weights) for each in (stated, observations))
    return bool(np.isin(queries, keys).mean() > 0.02)
