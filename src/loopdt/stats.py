"""95% confidence intervals."""

import numpy as np

from loopdt.specs.arrays import Array

Interval = tuple[float, float]

_TAIL = 0.025


def mean_interval(values: Array) -> Interval | None:
    """Student's t interval for the mean, or None for a single value."""
    if len(values) < 2:
        return None
    from scipy import special  # slow to import

    error = values.std(ddof=1) / np.sqrt(len(values))
    margin = special.stdtrit(len(values) - 1, 1 - _TAIL) * error
    return float(values.mean() - margin), float(values.mean() + margin)


def rate_interval(successes: int, trials: int) -> Interval:
    """The Clopper-Pearson interval, which keeps its coverage at rates of 0 and 1."""
    from scipy import special

    failures = trials - successes
    low = special.betaincinv(successes, failures + 1, _TAIL) if successes else 0
    high = special.betaincinv(successes + 1, failures, 1 - _TAIL) if failures else 1
    return float(low), float(high)
