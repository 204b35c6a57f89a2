"""How an observation's parts lie side by side in one array."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.images import is_image, same_image

Key = str | int
"""A dict's key, or a position in a tuple."""

MAX_CATEGORIES = 65_536


@dataclass(frozen=True)
class Part:
    """One array of an observation. A discrete part is stored as its number, not as a one-hot."""

    path: tuple[Key, ...]  # empty when the part is the whole observation
    shape: tuple[int, ...]
    count: int = 0  # how many values a discrete part takes, and otherwise 0
    start: int = 0
    image: bool = False

    @classmethod
    def of_array(cls, path: tuple[Key, ...], shape: tuple[int, ...], dtype: Any) -> Self:
        return cls(path, shape, image=is_image(cls(path, shape).name, shape, dtype))

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        kind = f"{'uint8 image' if self.image else 'shape'} {self.shape}"
        if self.count:
            kind = f"discrete, {self.start} to {self.start + self.count - 1}"
        return f"{self.name} ({kind})" if self.path else kind


@dataclass(frozen=True)
class Layout:
    """A plain array keeps its shape. The parts of a dict or a tuple are flattened and joined.

    An observation is float32, or float64 where its source has that precision. With images it is
    bytes: those of its float32 numbers first, and each image after them.
    """

    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        if (count := sum(part.count for part in self.parts)) > MAX_CATEGORIES:
            raise InputError(
                f"The discrete observations take {count:,} values, over the limit of "
                f"{MAX_CATEGORIES:,}. Give them as quantities, in a Box."
            )

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> Self:
        return cls((Part((), shape),))

    @classmethod
    def of_space(cls, space: Space[Any]) -> Self:
        return cls(tuple(_parts_of(space)))

    @classmethod
    def from_json(cls, stored: Sequence[Mapping[str, Any]]) -> Self:
        parts = (Part(**part) for part in stored)
        return cls(tuple(replace(p, path=tuple(p.path), shape=tuple(p.shape)) for p in parts))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(part) for part in self.parts]

    def __str__(self) -> str:
        return ", ".join(map(str, self.parts))

    @property
    def nested(self) -> bool:
        return any(part.path for part in self.parts)

    @property
    def named(self) -> bool:
        return any(not str(key).isdecimal() for part in self.parts for key in part.path)

    @cached_property
    def images(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.image)

    @cached_property
    def numbers(self) -> Layout:
        """Of all but the images. It may have no parts."""
        return Layout(tuple(part for part in self.parts if not part.image))

    @property
    def number_bytes(self) -> int:
        return 4 * sum(part.size for part in self.numbers.parts)

    @property
    def dtype(self) -> type[np.generic]:
        return np.uint8 if self.images else np.float32

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one stored observation."""
        if self.parts and not self.nested:
            return self.parts[0].shape
        if self.images:
            return (self.number_bytes + sum(part.size for part in self.images),)
        return (sum(part.size for part in self.parts),)

    @cached_property
    def slices(self) -> list[slice]:
        """Where each part lies in a flattened observation that has no images."""
        ends = accumulate(part.size for part in self.parts)
        return [slice(end - part.size, end) for end, part in zip(ends, self.parts, strict=True)]

    def join(self, arrays: Sequence[Array]) -> Array:
        """Stored observations, from an array for each part with a row for each step."""
        rows = [array.reshape(len(array), -1) for array in arrays]
        if not self.images:
            return np.concatenate(rows, 1, dtype=np.result_type(np.float32, *rows))
        pairs = list(zip(self.parts, rows, strict=True))
        numbers = [np.array(each, np.float32, order="C") for part, each in pairs if not part.image]
        images = [each for part, each in pairs if part.image]
        return np.concatenate([*(each.view(np.uint8) for each in numbers), *images], 1)

    def split(self, observations: Array) -> list[Array]:
        """An array for each part, from stored observations."""
        flat, numbers = observations.reshape(len(observations), -1), self.numbers_of(observations)
        values = {part: flat[:, where] for part, where in self._image_slices.items()}
        for part, where in zip(self.numbers.parts, self.numbers.slices, strict=True):
            values[part] = numbers[:, where]
        return [values[part].reshape(-1, *part.shape) for part in self.parts]

    def numbers_of(self, observations: Array) -> Array:
        """(rows, numbers) all that stored observations hold besides images."""
        if not self.numbers.parts:
            return np.empty((len(observations), 0), np.float32)
        flat = observations.reshape(len(observations), math.prod(self.shape))
        return flat[:, : self.number_bytes].view(np.float32) if self.images else flat

    def flatten(self, observation: Any) -> Array:
        """One observation as it is stored. An array that is already flat passes too."""
        try:
            if self.nested and isinstance(observation, Mapping | tuple):
                return self.join([_find(observation, part)[None] for part in self.parts])[0]
            if self.images and not self.nested:
                return _find(observation, self.parts[0]).reshape(self.shape)
            flat = _as_bytes(observation) if self.images else _as_floats(observation)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"The observation should be {self}, but {cause}.") from None
        if flat.shape == self.shape:
            return flat
        if not _same_shape((flat := np.atleast_1d(flat)).shape, self.shape):
            raise InputError(f"The observation has shape {flat.shape}, but should be {self}.")
        return flat.reshape(self.shape)

    def columns_in(self, other: Layout) -> Array | None:
        """For each of our numbers, its place among the other layout's. None if they do not fit.

        Named parts pair by name. Otherwise order decides, which says nothing about a dict's parts.
        """
        size = math.prod(self.shape)
        if size != math.prod(other.shape):
            return None
        places = np.arange(size)
        if self.images or other.images:
            return self._bytes_in(other)
        if self.named and other.named:
            ours, theirs = self._by_name(), other._by_name()
            if ours.keys() != theirs.keys():
                return None
            for name, (shape, where) in ours.items():
                if not _same_shape(shape, theirs[name][0]):
                    return None
                places[where] = theirs[name][1]
            return places
        if other.named and len(other.parts) > 1:
            return None
        # Single numbers with names are the labelled columns of one vector.
        if self.named and 1 < len(self.parts) < size:
            return None
        return places if _same_shape(self.shape, other.shape) else None

    def strays(self, observations: Array) -> Iterator[tuple[Part, int, Array]]:
        """Each discrete part, its place among the numbers, and the rows with a value it lacks."""
        for part, where in zip(self.numbers.parts, self.numbers.slices, strict=True):
            if part.count:
                values = self.numbers_of(observations)[:, where.start] - part.start
                yield part, where.start, (values < 0) | (values >= part.count) | (values % 1 != 0)

    @property
    def _image_slices(self) -> dict[Part, slice]:
        starts = accumulate((part.size for part in self.images), initial=self.number_bytes)
        return {
            p: slice(start, start + p.size) for p, start in zip(self.images, starts, strict=False)
        }

    def _bytes_in(self, other: Layout) -> Array | None:
        order = self.numbers.columns_in(other.numbers)
        unsure = other.named and len(other.parts) > 1 and not self.named
        if order is None or unsure or len(self.images) != len(other.images):
            return None
        places = [(4 * order[:, None] + np.arange(4)).ravel()]
        by_name = {part.name.casefold(): part for part in other.images}
        for ours, in_place in zip(self.images, other.images, strict=True):
            theirs = by_name.get(ours.name.casefold()) if self.named and other.named else in_place
            if theirs is None or not same_image(ours.shape, theirs.shape):
                return None
            places.append(np.r_[other._image_slices[theirs]])
        return np.concatenate(places)

    def _by_name(self) -> dict[str, tuple[tuple[int, ...], list[int]]]:
        """The shape and the places under each name. A tuple's members count as one vector."""
        named: dict[str, tuple[tuple[int, ...], list[int]]] = {}
        for part, where in zip(self.parts, self.slices, strict=True):
            name = re.sub(r"(/\d+)+$", "", part.name.casefold())
            places = [*named.get(name, ((), []))[1], *range(where.start, where.stop)]
            named[name] = part.shape if len(places) == part.size else (len(places),), places
        return named


def leaves(nest: Any, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Any]]:
    """What nested dicts and tuples hold, by path. Dicts are sorted, so their order never counts."""
    if isinstance(nest, Mapping):
        for key in sorted(nest, key=_key_order):
            yield from leaves(nest[key], (*path, key))
    elif isinstance(nest, tuple | spaces.Tuple):
        for position, value in enumerate(nest):
            yield from leaves(value, (*path, position))
    else:
        yield path, nest


def _key_order(key: Key) -> tuple[int, str]:
    """Keys that are numbers come first, in numeric order."""
    return len(str(key)) if str(key).isdecimal() else sys.maxsize, str(key)


def _parts_of(whole: Space[Any]) -> Iterator[Part]:
    for where, space in leaves(whole):
        if isinstance(space, spaces.Discrete):
            yield Part(where, (1,), int(space.n), int(space.start))
        elif isinstance(space, spaces.MultiDiscrete):
            for place in np.ndindex(space.shape):
                yield Part((*where, *place), (1,), int(space.nvec[place]), int(space.start[place]))
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            binary = isinstance(space, spaces.MultiBinary)
            shape = space.shape or (1,)
            yield Part(where, shape) if binary else Part.of_array(where, shape, space.dtype)
        else:
            raise InputError(
                f"Observations must be Box or Discrete spaces, or dicts or tuples of them, not "
                f"{space}. Wrap the environment so that it gives numbers."
            )


def _find(observation: Any, part: Part) -> Array:
    for key in part.path:
        if isinstance(observation, Mapping) and key not in observation:
            # A log's header need not have the environment's letter case.
            folded = {str(name).casefold(): name for name in observation}
            key = folded.get(str(key).casefold(), key)
        observation = observation[key]
    values = _as_bytes(observation) if part.image else np.atleast_1d(_as_floats(observation))
    if not (same_image if part.image else _same_shape)(values.shape, part.shape):
        raise ValueError(f"{f'its {part.name}' if part.path else 'it'} has shape {values.shape}")
    return values.ravel()


def _as_floats(values: Any) -> Array:
    """Returns a copy in float64, or in float32 if the dtype of `values` is no wider."""
    is_narrow = isinstance(values, np.ndarray) and np.can_cast(values.dtype, np.float32)
    return np.array(values, np.float32 if is_narrow else np.float64)


def _as_bytes(image: Any) -> Array:
    """A copy. Casting would turn a frame of numbers from 0 to 1 black."""
    if (array := np.array(image)).dtype != np.uint8:
        raise TypeError(f"its type is {array.dtype}")
    return array


def _same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Tables store arrays flat, so a vector stands for any shape of its size."""
    flat = min(len(first), len(second)) == 1
    return first == second or (flat and math.prod(first) == math.prod(second))
