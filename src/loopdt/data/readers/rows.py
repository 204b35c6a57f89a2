"""A file's steps as arrays, before they are ordered and divided into episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from loopdt.data import columns
from loopdt.data.readers.roles import Assignment, listed
from loopdt.data.readers.vocabulary import VECTORS, Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.images import is_image
from loopdt.specs.observations import Layout

Widths = list[tuple[str, int]]
"""The columns behind an array, and how many of each row's numbers they gave."""


@dataclass(frozen=True, eq=False)
class BufferLayout:
    """Which rows of a preallocated replay buffer are filled, and in what order."""

    rows: Array
    """Oldest first within each environment."""
    streams: Array
    """The environment of each of `rows`."""
    oldest_rows: Array
    """The first row of each ring buffer that has wrapped, and so overwritten earlier steps."""


@dataclass
class Rows:
    """A parser's result, which segmentation only reads. An empty cell is NaN."""

    arrays: dict[Role, Array]
    layout: Layout
    widths: dict[Role, Widths]
    assignment: Assignment
    place: Callable[[int], str]
    """Says in words where a row is in the file."""
    groups: Array | None = None
    """Row offsets, where the file itself keeps episodes apart."""
    finals: Array | None = None
    """The observation after each group's last step, where every group has one."""
    action_names: tuple[str, ...] = ()
    whole_actions_are_discrete: bool = False
    """Text does not tell 1 from 1.0."""
    notes: list[str] = field(default_factory=list)
    has_environment_groups: bool = False
    """`groups` delimits environments, each of which may hold many episodes."""
    buffer: BufferLayout | None = None
    has_late_rewards: bool = False
    """The producer logs each reward in the row after its action."""

    def __len__(self) -> int:
        return len(self.arrays[Role.REWARD])


def combine(
    assignment: Assignment, values: Mapping[tuple[Role, str], Array]
) -> tuple[dict[Role, Array], Layout, dict[Role, Widths]]:
    """Join each role's columns into one array. Also gives the observation's layout."""
    arrays, widths = {}, {}
    layouts: dict[Role, Layout] = {}
    for role in dict.fromkeys(role for role, _ in values):
        named = assignment.parts[role]
        if role in (Role.OBSERVATION, Role.NEXT_OBSERVATION):
            named = _apart_from_images(assignment, role, values)
        if role is Role.NEXT_OBSERVATION:
            named = _in_order_of(layouts[Role.OBSERVATION], named)
        parts = {path: _side_by_side([values[role, n] for n in named[path]]) for path in named}
        if role is Role.OBSERVATION and any(part.ndim > 1 for part in parts.values()):
            parts = dict(sorted(parts.items()))  # single numbers keep the file's order
        names = [name for path in parts for name in named[path]]
        widths[role] = [(name, values[role, name][:1].size) for name in names]
        if role is Role.ACTION or role not in VECTORS:
            arrays[role] = _side_by_side(list(parts.values()))
        else:
            arrays[role], layouts[role] = columns.join_parts(dict(parts.items()))
            # Only numbers can be at fault, and their places do not count images.
            images = {
                name for part in layouts[role].images for name in named[tuple(map(str, part.path))]
            }
            widths[role] = [each for each in widths[role] if each[0] not in images]
        if role not in (*VECTORS, Role.STREAM) and arrays[role].ndim > 1:
            raise InputError(
                f"The {role} must be one number per step, but {listed(names)} has shape "
                f"{arrays[role].shape[1:]}. Name another column with --column {role}=NAME."
            )
    following = arrays.get(Role.NEXT_OBSERVATION)
    if following is not None and following.shape != arrays[Role.OBSERVATION].shape:
        raise InputError(
            f"The observation is {layouts[Role.OBSERVATION]}, but the next one is "
            f"{layouts[Role.NEXT_OBSERVATION]}. Name the right columns with --column, or leave "
            "the next one out with --column next_observation=."
        )
    return arrays, layouts[Role.OBSERVATION], widths


def _apart_from_images(
    assignment: Assignment, role: Role, values: Mapping[tuple[Role, str], Array]
) -> dict[tuple[str, ...], list[str]]:
    """Columns that would form one vector become parts of their own, if one is an image."""
    named: dict[tuple[str, ...], list[str]] = {}
    for path, names in assignment.parts[role].items():
        arrays = {name: values[role, name] for name in names}
        if len(names) > 1 and any(is_image(n, a.shape[1:], a.dtype) for n, a in arrays.items()):
            keys = assignment.parts[Role.OBSERVATION].get(path, names)
            named |= {(*path, key): [name] for key, name in zip(keys, names, strict=False)}
        else:
            named[path] = names
    return named


def _in_order_of(
    layout: Layout, named: dict[tuple[str, ...], list[str]]
) -> dict[tuple[str, ...], list[str]]:
    order = {part.path: position for position, part in enumerate(layout.parts)}
    return dict(sorted(named.items(), key=lambda item: order.get(item[0], 0)))


def _side_by_side(arrays: list[Array]) -> Array:
    """Drops the axis of length 1 that a batch of one environment leaves on each row."""
    if len(arrays) > 1:
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)
    array = arrays[0]
    if array.ndim == 3 and array.shape[1] == 1:
        array = array[:, 0]
    return array[:, 0] if array.shape[1:] == (1,) else array
