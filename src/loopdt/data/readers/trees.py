"""Reads nested dicts, lists and arrays: flat steps, or one entry per episode or per step."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from loopdt.data.readers import grouping, producers
from loopdt.data.readers.cell_error import CellError
from loopdt.data.readers.cells import Cells
from loopdt.data.readers.limits import check_columns, check_depth
from loopdt.data.readers.options import ReadOptions
from loopdt.data.readers.packed_cells import PACKED
from loopdt.data.readers.roles import assign_roles
from loopdt.data.readers.rows import Rows, combine
from loopdt.data.readers.vocabulary import REQUIRED, Role, natural_order, role_of
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.images import is_image

_NUMBERED = re.compile(r"(.*?)_(\d+)(?:_(\d+))?")


@dataclass(frozen=True)
class Stored:
    """An array that is still in its file."""

    load: Callable[[], Any]


def read_tree(
    tree: Any,
    options: ReadOptions,
    *,
    text: bool = False,
    attributes: Mapping[str, Any] | None = None,
) -> Rows:
    """`text`: the tree came from JSON. `attributes`: those of an HDF5 file's root."""
    episodes = _numbered_episodes(tree)
    tree = episodes or tree
    paths = find_paths([tree])
    if not paths or "" in paths:
        raise InputError(
            "Its values have no names. Save a dict of arrays, or a list with a dict per episode."
        )

    def load_column(name: str) -> Any:
        return load(fetch(tree, paths[name]))

    assignment = assign_roles(list(paths), options.columns, table=False)
    is_buffer = producers.is_tianshou_buffer(paths)
    if is_buffer:
        # Its `_offset` and `_lengths` delimit ring buffers, not episodes.
        assignment = assignment.without(Role.SPLITS, Role.LENGTHS)
    cells = Cells(options.action_names)
    values = {
        (role, name): load_column(name)
        for role in assignment.parts
        for name in assignment.columns(role)
    }

    def to_array(role: Role, name: str, value: Any, place: Callable[[int], str]) -> Array:
        try:
            return _to_array(value, role, name, cells, len(assignment.columns(role)) == 1)
        except CellError as error:
            raise error.at(place, role, name) from None

    steps = grouping.flatten(values, assignment, to_array, grouped=bool(episodes))
    arrays, layout, widths = combine(steps.assignment, steps.values)
    finals = combine(assignment, steps.finals)[0][Role.OBSERVATION] if steps.finals else None
    # d3rlpy stores discrete actions as floats, beside a flag.
    flagged = "discrete_action" in paths and np.all(load_column("discrete_action"))
    buffer = None
    if is_buffer and steps.offsets is None:
        row_count = len(arrays[Role.REWARD])
        buffer = producers.read_tianshou_layout(paths, load_column, attributes or {}, row_count)
    return Rows(
        arrays,
        layout,
        widths,
        steps.assignment,
        partial(grouping.name_row, steps.offsets),
        groups=steps.offsets,
        has_environment_groups=steps.has_environment_groups,
        finals=finals,
        action_names=tuple(cells.actions.spellings),
        whole_actions_are_discrete=bool(text or flagged),
        notes=steps.notes,
        buffer=buffer,
        has_late_rewards=producers.has_late_rewards(paths),
    )


def find_paths(nodes: list[Any], path: tuple[Any, ...] = (), depth: int = 0) -> dict[str, Any]:
    """The keys that lead to each column, by its name. A list of dicts is a dict of columns."""
    check_depth(depth)
    first = next((node for node in nodes if node is not None), None)
    inner, levels = first, 0
    while isinstance(inner, list) and inner:
        inner, levels = inner[0], levels + 1
        check_depth(depth + levels)
    if not isinstance(inner, Mapping):
        # Minari calls the members of a tuple _index_0, _index_1 and so on.
        return {"/".join(str(key).removeprefix("_index_") for key in path): path}
    if levels:
        items = [item for node in nodes if isinstance(node, list) for item in node]
        return find_paths(items, path, depth + 1)
    children = defaultdict(list)
    for node in nodes:
        for key, child in node.items() if isinstance(node, Mapping) else ():
            children[key].append(child)
    paths: dict[str, Any] = {}
    for key, found in children.items():
        paths |= find_paths(found, (*path, key), depth + 1)
        check_columns(len(paths))
    return paths


def fetch(node: Any, path: tuple[Any, ...]) -> Any:
    if not path:
        return node
    if isinstance(node, list):
        return [fetch(item, path) for item in node]
    return fetch(node.get(path[0]), path[1:]) if isinstance(node, Mapping) else None


def _numbered_episodes(tree: Any, depth: int = 0) -> list[Any] | None:
    """The episodes of a dict that numbers them, as `demo_3/rewards` or as `rewards_3`."""
    if not isinstance(tree, Mapping) or depth > 2:
        return None
    tree = {str(key): value for key, value in tree.items()}
    if Role.REWARD in map(role_of, tree):
        return None
    holding = [key for key, value in tree.items() if holds_steps(value)]
    stems = {re.sub(r"\d+", "#", key) for key in holding}
    if len(stems) == 1 and "#" in min(stems):
        keys = [key for key in tree if re.sub(r"\d+", "#", key) in stems]
        return [tree[key] for key in sorted(keys, key=natural_order)]
    if len(holding) == len(tree) > 3:  # named, and too many to be train, validation and test
        return list(tree.values())

    numbered: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in tree.items():
        if match := _NUMBERED.fullmatch(key):
            numbered[int(match[2])][match[1] + (f"/{match[3]}" if match[3] else "")] = value
    if numbered and all(holds_steps(each) for each in numbered.values()):
        return [numbered[number] for number in sorted(numbered)]
    found = [each for child in tree.values() if (each := _numbered_episodes(child, depth + 1))]
    return found[0] if len(found) == 1 else None


def holds_steps(node: Any) -> bool:
    """Whether a dict, or the first of a list, has usual names for most of what a step needs."""
    first = node[0] if isinstance(node, list) and node else node
    if not isinstance(first, Mapping):
        return False
    roles = {role_of(str(key)) for key in first}
    return len(roles.intersection(REQUIRED)) > 1


def load(value: Any) -> Any:
    if isinstance(value, Stored):
        return value.load()
    if isinstance(value, list) and value and isinstance(value[0], Stored):
        return list(map(load, value))
    return value


def _to_array(value: Any, role: Role, name: str, cells: Cells, lone: bool) -> Array:
    if isinstance(value, str) and value.startswith(PACKED):
        return cells.unpack_batch(value)
    if role is Role.NEXT_OBSERVATION and isinstance(value, list):
        value = _with_black_frames(name, value)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    except ValueError:
        pass  # the rows differ in size, and reading them as cells names the first that does
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items = value if isinstance(value, list) else [value]
    array = cells.read(pl.Series(name, map(_as_text, items), pl.String), role, lone)
    return array if isinstance(value, list) else array.reshape(array.shape[1:])


def _with_black_frames(name: str, items: list[Any]) -> list[Any]:
    """Bytes have no NaN to stand for a missing image."""
    first = np.asarray(next((each for each in items if isinstance(each, np.ndarray)), 0))
    if not is_image(name, first.shape, first.dtype):
        return items
    black = np.zeros_like(first)
    return [black if each is None else each for each in items]


def _as_text(item: Any) -> str | None:
    if isinstance(item, np.ndarray | np.generic):
        item = item.item() if item.size == 1 else item.tolist()
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    return None if item is None else str(item)
