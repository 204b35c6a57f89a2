"""Finds outliers: values that a wide gap separates from all the others.

A gap is measured against the width of the range on its inner side. The test is therefore invariant
to an affine change of units, and it accepts a heavy tail, whose values have neighbors. Data with no
outlier keeps its exact minimum and maximum.
"""

import math
from typing import NamedTuple

import numpy as np

from loopdt.specs.arrays import Array

MIN_SAMPLE_SIZE = 10
"""With fewer rows or episodes than this, none is treated as exceptional."""

_MAX_OUTLIER_FRACTION = 0.05  # on each side
_COLUMNS_PER_CHUNK = 16


class Range(NamedTuple):
    """Inclusive bounds, each with one entry per column."""

    low: Array
    high: Array

    def excludes(self, values: Array) -> Array:
        return (values < self.low) | (values > self.high)


class _GapRule(NamedTuple):
    """The m most extreme values are outliers if their gap is over `factor * m**exponent` widths.

    A value that recurs is more likely to be real, so a larger group needs a wider gap. With an
    infinite exponent, only a single value can be an outlier.

    A flag or a contact force is mostly 0, and its few other values give no scale to compare with.
    For each outlier, `min_support` values must therefore differ from the median.
    """

    factor: float
    exponent: float = math.inf
    min_support: int = 0


# Clamping an observation loses little, so a sentinel such as -9999 is found even in many rows.
_OBSERVATION_RULE = _GapRule(3, exponent=0.5, min_support=8)
# One action sets the scale, and a recurring large one, such as a restocking order, must be kept.
_ACTION_RULE = _GapRule(1, exponent=1, min_support=8)
# Two large rewards or returns may be goals or demonstrations, which are the data's main signal.
_REWARD_RULE, _HIGH_RETURN_RULE = _GapRule(3), _GapRule(2)
_LOW_RETURN_RULE = _GapRule(2, exponent=1)


def find_observation_range(observations: Array, offsets: Array | None = None) -> Range:
    """Returns the inlier range of (rows, features) observations.

    Args:
        offsets: Episode offsets. With them, one episode that drifts far away is also excluded.
    """
    return _find_step_range(observations, offsets, _OBSERVATION_RULE)


def find_action_range(actions: Array, offsets: Array | None = None) -> Range:
    """Returns the inlier range of (rows, action_size) continuous actions."""
    return _find_step_range(actions, offsets, _ACTION_RULE)


def find_reward_range(rewards: Array) -> Range:
    """Returns the inlier range of (rows,) rewards. It includes 0, which gives constants a width."""
    zeros = np.zeros(2, rewards.dtype)  # two, so that 0 itself is never an outlier
    column = np.concatenate([rewards, zeros])[:, None]
    return _find_range(column, column, _REWARD_RULE, _REWARD_RULE)


def find_return_range(returns: Array) -> Range:
    """Returns the inlier range of (episodes,) returns."""
    column = returns[:, None]
    return _find_range(column, column, _LOW_RETURN_RULE, _HIGH_RETURN_RULE)


def _find_step_range(values: Array, offsets: Array | None, rule: _GapRule) -> Range:
    by_row = _find_range(values, values, rule, rule)
    if offsets is None or len(offsets) <= MIN_SAMPLE_SIZE:
        return by_row
    # A diverging episode leaves no gap between rows, but it leaves one between episodes.
    minima = np.minimum.reduceat(values, offsets[:-1]).clip(*by_row)
    maxima = np.maximum.reduceat(values, offsets[:-1]).clip(*by_row)
    episode_rule = rule._replace(exponent=math.inf)
    return _find_range(minima, maxima, episode_rule, episode_rule)


def _find_range(minima: Array, maxima: Array, low_rule: _GapRule, high_rule: _GapRule) -> Range:
    """Each sample spans from its row of `minima` to its row of `maxima`, both (n, columns)."""
    if len(minima) < MIN_SAMPLE_SIZE:
        return Range(minima.min(0), maxima.max(0))
    tail_size = math.ceil(_MAX_OUTLIER_FRACTION * len(minima)) + 1
    result = Range(*np.empty((2, minima.shape[1]), minima.dtype))
    for start in range(0, minima.shape[1], _COLUMNS_PER_CHUNK):
        columns = slice(start, start + _COLUMNS_PER_CHUNK)
        sorted_minima = _sort_columns(minima[:, columns])
        sorted_maxima = sorted_minima if maxima is minima else _sort_columns(maxima[:, columns])
        median = sorted_minima[:, [len(minima) // 2]]
        support = (sorted_maxima > median).sum(1) + (sorted_minima < median).sum(1)
        highs = sorted_maxima[:, ::-1][:, :tail_size].astype(np.float64)
        negated_lows = -sorted_minima[:, :tail_size].astype(np.float64)
        # Each bound needs the other for its width. The first estimate uses the trimmed minimum.
        high = _find_upper_bound(highs, -negated_lows[:, -1], support, high_rule)
        low = -_find_upper_bound(negated_lows, -high, support, low_rule)
        result.low[columns] = low
        result.high[columns] = _find_upper_bound(highs, low, support, high_rule)
    return result


def _sort_columns(values: Array) -> Array:
    """Returns a (columns, n) copy of (n, columns) `values`, with each row in ascending order."""
    transposed = np.array(values.T, order="C")
    transposed.sort()
    return transposed


def _find_upper_bound(tails: Array, lower_bound: Array, support: Array, rule: _GapRule) -> Array:
    """Returns the value below the innermost outlying gap in each tail, or else its maximum.

    Args:
        tails: (columns, k) the largest values of each column, in descending order.
        support: (columns,) the number of samples that differ from the median.
    """
    gaps = tails[:, :-1] - tails[:, 1:]
    widths = tails[:, 1:] - lower_bound[:, None]
    counts = np.arange(1, tails.shape[1])
    has_scale = (widths > 0) & (support[:, None] >= rule.min_support * counts)
    is_outlying = has_scale & (gaps / counts**rule.exponent > rule.factor * widths)
    return tails[np.arange(len(tails)), (is_outlying * counts).max(1)]
