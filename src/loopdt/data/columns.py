"""Checks and casts for the per-step arrays that users bring."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from numpy.typing import ArrayLike

from loopdt.data.outliers import find_action_range
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError, unknown
from loopdt.specs.observations import Key, Layout, Part
from loopdt.specs.spaces import (
    ActionSpace,
    bounds_of,
    describe_actions,
    discrete_space,
    make_float32_box,
    supported_action_space,
)

Kind = Literal["discrete", "continuous"]
Locate = Callable[[str, int, int], str]
"""Says in words where a value is, given its array's name, its row and its place in that row."""

# Past this, float32 cannot tell neighbouring whole numbers apart.
_LARGEST_LABEL = 2**24
_PRECISION_SAMPLE_SIZE, _TRIM_DIVISOR = 1000, 20
_MAX_ROUNDING_ERROR = 1e-4  # of the range of a feature's central 90%
_FLOAT64_NOISE = 1e-14  # a relative spread under this is rounding error in a constant


def column(name: str, values: ArrayLike, rows: int | None = None) -> Array:
    """`values` as an array of numbers with one row per step."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give one row per step.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"The {name} must be an array of numbers, not of {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"The data is empty: {name} has shape {array.shape}.")
    if rows is not None and len(array) != rows:
        raise InputError(
            f"Mismatched lengths: {name} has {len(array):,} rows and observations has {rows:,}. "
            "Give one row per step, without each episode's final observation."
        )
    return array


def scalars(name: str, array: Array) -> Array:
    """One number per step, from shape (steps,) or (steps, 1)."""
    if array.size != len(array):
        raise InputError(f"The {name} must hold one number per step, not shape {array.shape}.")
    return array.reshape(-1)


def flags(name: str, values: ArrayLike | None, rows: int) -> Array:
    if values is None:
        return np.zeros(rows, bool)
    array = scalars(name, column(name, values, rows))
    bad = (array != 0) & (array != 1)
    refuse(name, array, bad, "Flags must be 0 or 1.", lambda name, row, place: f"row {row}")
    return array.astype(bool)


def single(array: Array) -> Array:
    """`array` in float32, where a value that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def finite(name: str, array: Array, locate: Locate) -> Array:
    """`array` in float32, which must hold every value."""
    cast = single(array)
    if not np.isfinite([cast.min(), cast.max()]).all():
        fix = "Replace each empty, NaN, infinite or overflowing value, or drop its episode."
        refuse(name, array, ~np.isfinite(cast), fix, locate)
    return cast


def observations(name: str, array: Array, layout: Layout, locate: Locate) -> Array:
    """`array` in its stored type. Images are left as they are, and so may stay on disk."""
    if not layout.images:
        cast = finite(name, array, locate)
        return np.ascontiguousarray(array, np.float64) if needs_float64(array) else cast
    if layout.numbers.parts:
        finite(name, layout.numbers_of(array), locate)
    return array


def needs_float64(array: Array) -> bool:
    """Returns whether a cast to float32 would erase the variation of a feature of observations.

    That is a feature whose offset is far larger than its spread, such as a Unix time.
    """
    if np.can_cast(array.dtype, np.float32) or not array.size:
        return False
    stride = math.ceil(len(array) / _PRECISION_SAMPLE_SIZE)
    sample = array[::stride].reshape(-1, array[0].size).astype(np.float64)
    # Sorting puts NaN last, and trimming the ends leaves out a few sentinels.
    ordered, trim_count = np.sort(sample, axis=0), len(sample) // _TRIM_DIVISOR
    last_indices = np.count_nonzero(~np.isnan(ordered), axis=0) - 1
    low = ordered[trim_count]
    high = ordered[np.maximum(last_indices - trim_count, 0), np.arange(len(low))]
    with np.errstate(invalid="ignore"):  # a value that overflows float32 is refused later
        inliers = np.fmin(np.fmax(sample, low), high)
        error, spread = abs(inliers - single(inliers)).max(0), high - low
    varies = spread > _FLOAT64_NOISE * abs(high)
    return bool((varies & np.isfinite(error) & (error > _MAX_ROUNDING_ERROR * spread)).any())


def vectors(array: Array) -> Array:
    """Gives a column of single numbers the shape (steps, 1)."""
    return array[:, None] if array.ndim == 1 else array


def join_parts(parts: Mapping[tuple[Key, ...], Array]) -> tuple[Array, Layout]:
    """The parts of each step's observation as one array, and its layout."""
    arrays = [vectors(array) for array in parts.values()]
    pairs = zip(parts, arrays, strict=True)
    layout = Layout(tuple(Part.of_array(path, each.shape[1:], each.dtype) for path, each in pairs))
    if not layout.nested:
        return arrays[0], layout
    if len(lengths := {len(array) for array in arrays}) > 1:
        raise InputError(
            f"The parts of the observations have from {min(lengths):,} to {max(lengths):,} rows. "
            "Give each one row per step."
        )
    with np.errstate(over="ignore"):  # what is too large becomes infinite, and is refused later
        return layout.join(arrays), layout


def checked_kind(what: str, kind: str) -> str:
    if kind not in ("discrete", "continuous"):
        raise unknown(f"kind of {what}", kind, ("discrete", "continuous"))
    return kind


def discrete_layout(observations: Array, layout: Layout) -> Layout:
    """`layout` with every number a category, over the range that the data shows."""
    if layout.images:
        raise InputError("Observations with images cannot be read as discrete.")
    flat = observations.reshape(len(observations), -1)
    paths = [
        (*part.path, place) if part.size > 1 else part.path
        for part in layout.parts
        for place in range(part.size)
    ]
    ranges = zip(paths, np.minimum(flat.min(0), 0), flat.max(0), strict=True)
    return Layout(tuple(Part(p, (1,), int(high - low) + 1, int(low)) for p, low, high in ranges))


def check_categories(observations: Array, layout: Layout, locate: Locate) -> None:
    for part, place, stray in layout.strays(observations):
        if stray.any():
            row = int(stray.argmax())
            raise InputError(
                f"The observations hold {layout.numbers_of(observations)[row, place]:g} at "
                f"{locate('observations', row, place)}, where they should be {part}."
            )


def read_actions(
    actions: Array, declared: Space[Any] | Kind | None, locate: Locate, offsets: Array
) -> tuple[Array, ActionSpace]:
    """The actions in their stored type, and their space: as declared, or else inferred.

    An inferred `Box` is the inlier range of the actions. `offsets` divide them into episodes.
    """
    if declared is None:
        declared = "continuous" if actions.dtype.kind == "f" else "discrete"
    space = supported_action_space(declared) if isinstance(declared, Space) else None
    values = finite("actions", vectors(actions), locate)
    if isinstance(declared, str) and checked_kind("action", declared) == "continuous":
        exact = actions if actions.dtype == np.float64 else values
        inlier_range = find_action_range(exact.reshape(len(values), -1), offsets)
        return values, make_float32_box(
            *(bound.reshape(values.shape[1:]) for bound in inlier_range)
        )

    if isinstance(space, Discrete) and values.shape[1] == space.n and is_one_hot(values):
        values = values.argmax(1) + space.start
    shape = space.shape if space is not None else () if values[0].size == 1 else values.shape[1:]
    assert shape is not None
    if values[0].size != np.prod(shape):
        assert space is not None
        raise InputError(
            f"The data's actions have shape {values.shape[1:]}, but the action space is "
            f"{describe_actions(space)}."
        )
    values = values.reshape(-1, *shape)
    if isinstance(space, Box):
        return values, space

    labels = values.clip(-_LARGEST_LABEL, _LARGEST_LABEL).astype(np.int64)
    fix = "Discrete actions are small whole numbers. Read quantities as continuous."
    refuse("actions", values, labels != values, fix, locate)
    if space is None:
        starts = np.minimum(labels.min(0), 0)
        return labels, discrete_space(starts, labels.max(0) - starts + 1)
    low, high = bounds_of(space)
    fix = f"The action space is {describe_actions(space)}."
    refuse("actions", values, (labels < low) | (labels > high), fix, locate)
    return labels, space


def is_one_hot(values: Array) -> bool:
    """Returns whether `values` is (rows, 2 or more) with a single 1 in each row, and else 0."""
    if values.ndim != 2 or values.shape[1] < 2:
        return False
    return bool((values.max(1) == 1).all() and (np.count_nonzero(values, axis=1) == 1).all())


def refuse(name: str, array: Array, bad: Array, fix: str, locate: Locate) -> None:
    if bad.any():
        row, place = divmod(int(bad.argmax()), bad[0].size)
        value = array[row].ravel()[place]
        shown = "NaN" if np.isnan(value) else f"{value:g}"
        raise InputError(f"The {name} hold {shown} at {locate(name, row, place)}. {fix}")
