"""The action spaces that loopdt supports, and their stored form."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

type ActionSpace = Box | Discrete[Any] | MultiDiscrete[Any]

MAX_DISCRETE_ACTIONS = 65_536


def supported_action_space(space: Space[Any]) -> ActionSpace:
    """`space` in the types that loopdt stores, so that equal spaces compare equal."""
    if isinstance(space, MultiBinary):
        space = MultiDiscrete(np.full(space.shape, 2))
    if isinstance(space, Discrete):
        return discrete_space(np.array(space.start), np.array(space.n))
    if isinstance(space, MultiDiscrete):
        return discrete_space(space.start, space.nvec)
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return make_float32_box(space.low, space.high)
    raise InputError(
        f"Actions must come from a Discrete, a MultiDiscrete or a floating-point Box, not {space}."
    )


def make_float32_box(low: Array, high: Array) -> Box:
    """Returns a float32 `Box` with bounds rounded inward, so that its actions obey the originals.

    float32(0.1) is above the float64 bound 0.1.
    """
    with np.errstate(over="ignore"):  # float64's largest value is a way to write "unbounded"
        nearest_low, nearest_high = low.astype(np.float32), high.astype(np.float32)
    raised = (nearest_low < low) & np.isfinite(nearest_low)
    inner_low = np.where(raised, np.nextafter(nearest_low, nearest_high), nearest_low)
    lowered = (nearest_high > high) & np.isfinite(nearest_high)
    return Box(inner_low, np.where(lowered, np.nextafter(nearest_high, inner_low), nearest_high))


def exceeds_bounds(actions: Array, space: ActionSpace) -> Array:
    """Returns where `actions` are outside the bounds of `space` by more than float32 rounding."""
    low, high = (bound.astype(np.float64) for bound in bounds_of(space))
    tolerance = np.finfo(np.float32).eps
    return (actions < low - tolerance * abs(low)) | (actions > high + tolerance * abs(high))


def discrete_space(starts: Array, counts: Array) -> ActionSpace:
    """Discrete for one choice, given as scalars, and MultiDiscrete for an array of choices."""
    if (total := counts.sum(dtype=np.float64)) > MAX_DISCRETE_ACTIONS:
        raise InputError(
            f"{total:,.0f} discrete actions are over the limit of {MAX_DISCRETE_ACTIONS:,}. "
            "If they are quantities, read them as continuous."
        )
    if counts.ndim:
        return MultiDiscrete(counts.astype(np.int64), start=starts.astype(np.int64))
    return Discrete(int(counts), start=int(starts))


def bounds_of(space: ActionSpace) -> tuple[Array, Array]:
    """The lowest and the highest action, each in the space's shape."""
    if isinstance(space, Box):
        return space.low, space.high
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.array(space.start), np.array(space.start + counts - 1)


def choice_counts(space: ActionSpace) -> list[int]:
    """How many options each discrete choice has. Empty for continuous actions."""
    low, high = bounds_of(space)
    return [] if isinstance(space, Box) else np.ravel(high - low + 1).tolist()


def space_to_json(space: ActionSpace) -> dict[str, Any]:
    low, high = bounds_of(space)
    if not isinstance(space, Box):
        return {"kind": "discrete", "count": (high - low + 1).tolist(), "start": low.tolist()}
    # JSON has no infinity, so an open bound is null.
    lowest, highest = (np.ma.masked_invalid(bound).tolist() for bound in (low, high))
    return {"kind": "continuous", "low": lowest, "high": highest}


def space_from_json(stored: dict[str, Any]) -> ActionSpace:
    if stored["kind"] == "discrete":
        return discrete_space(np.array(stored["start"]), np.array(stored["count"]))
    low, high = (np.array(stored[bound], np.float32) for bound in ("low", "high"))
    return Box(np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high))


def unordered_names(names: tuple[str, ...]) -> InputError:
    """Alphabetical order would be a guess at which number an environment gives each name."""
    return InputError(
        f"The log names its actions, and does not say which number each has. List them in the "
        f"environment's order when you train: --action-names {' '.join(names[:12])}."
    )


def describe_actions(space: ActionSpace) -> str:
    if isinstance(space, Discrete):
        return "discrete, {} to {}".format(*bounds_of(space))
    low, high = (
        f"{bound.flat[0]:.4g}"
        if (bound == bound.flat[0]).all()
        else np.array2string(bound.ravel().round(4), max_line_width=10_000, threshold=12)
        for bound in bounds_of(space)
    )
    kind = "continuous" if isinstance(space, Box) else "multi-discrete"
    return f"{kind}, shape {space.shape}, from {low} to {high}"
