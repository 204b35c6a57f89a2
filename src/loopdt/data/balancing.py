"""Sampling weights that favor episodes with high returns."""

import numpy as np

from loopdt.data.config import DataConfig
from loopdt.data.episodes import Episodes
from loopdt.data.outliers import MIN_SAMPLE_SIZE
from loopdt.specs.arrays import Array

# One episode in this many is trimmed from each end of the return range. A smaller dataset needs its
# few best episodes to set the range.
_EPISODES_PER_TRIM = 200
_MAX_SLOPE = 1e4  # enough for the highest `balance_level`, even with one good step in a billion
# Weighting gives one episode at most this probability, or this multiple of its share of the steps.
_MAX_EPISODE_PROBABILITY, _MAX_EPISODE_OVERSAMPLING = 0.03, 2


def has_repeated_success(episodes: Episodes) -> bool:
    """Returns whether some episodes fail and at least two succeed. One success may be an error."""
    return bool(1 < episodes.successes.sum() < episodes.is_representative.sum())


def find_high_return_episodes(episodes: Episodes) -> Array:
    """Returns a mask of the successes, or else of the episodes in the upper half of the returns.

    The range of returns is trimmed by 0.5% at each end, so no single episode moves its midpoint.
    """
    if has_repeated_success(episodes):
        return episodes.successes
    returns = episodes.returns[episodes.is_representative]
    worst, best = _get_trimmed_range(returns)
    return episodes.is_representative & (episodes.returns > (worst + best) / 2)


def compute_episode_weights(episodes: Episodes, indices: Array, config: DataConfig) -> Array:
    """Returns the unnormalized probability of drawing a window from each of these episodes."""
    lengths = episodes.lengths[indices].astype(np.float64)
    if not config.balance_returns:
        return lengths
    weights = lengths.copy()
    if config.balance_level:
        weights *= _compute_exponential_weights(episodes, indices, config.balance_level)
    elif (is_high := find_high_return_episodes(episodes)[indices]).any():
        weights[is_high] *= max(1, weights[~is_high].sum() / weights[is_high].sum())
    if has_repeated_success(episodes) or len(indices) < MIN_SAMPLE_SIZE:
        return weights  # rare successes are the only signal, however few they are
    return _limit_episode_weights(weights, lengths)


def _get_trimmed_range(returns: Array, max_trim_count: int | None = None) -> tuple[float, float]:
    count = min(len(returns) // _EPISODES_PER_TRIM, max_trim_count or len(returns))
    ordered = np.sort(returns)
    return float(ordered[count]), float(ordered[-1 - count])


def _limit_episode_weights(weights: Array, lengths: Array) -> Array:
    """Caps each episode's weight, and spreads the excess evenly over all steps."""
    step_shares = lengths / lengths.sum()
    limits = np.maximum(_MAX_EPISODE_PROBABILITY, _MAX_EPISODE_OVERSAMPLING * step_shares)
    excess = np.maximum(weights - limits * weights.sum(), 0)
    return weights - excess + excess.sum() * step_shares


def _compute_exponential_weights(episodes: Episodes, indices: Array, level: float) -> Array:
    """Returns per-episode factors that raise the mean sampled return to `level`, if it is lower.

    `level` runs from the worst return at 0 to the best at 1, after trimming at most one of each.
    Of all such factors, those exponential in the return stay closest to the data. With returns of 0
    and 1 and a level of 0.5, the successes get half of the draws.
    """
    from scipy.optimize import brentq  # slow to import

    returns, is_representative = episodes.returns[indices], episodes.is_representative[indices]
    if not is_representative.any():
        return np.ones(len(indices))
    worst, best = _get_trimmed_range(returns[is_representative], max_trim_count=1)
    if best <= worst:
        return np.ones(len(indices))
    # A partial episode may have any return, so it is weighted as the worst.
    scores = np.where(is_representative, (returns - worst) / (best - worst), 0).clip(0, 1)
    lengths = episodes.lengths[indices]

    def compute_excess(slope: float) -> float:
        return np.average(scores, weights=lengths * np.exp(slope * (scores - 1))) - level

    slope = 0 if compute_excess(0) >= 0 else brentq(compute_excess, 0, _MAX_SLOPE)
    return np.exp(slope * (scores - 1))
