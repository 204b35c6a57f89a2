"""Reads a table with one row per step, a block at a time, so that its text is never held whole."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl

from loopdt.data.readers.cell_error import CellError
from loopdt.data.readers.cells import Cells
from loopdt.data.readers.limits import Budget
from loopdt.data.readers.roles import Assignment
from loopdt.data.readers.rows import Rows, combine
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

Block = tuple[pl.DataFrame, Array]
"""The assigned columns of some rows, and each row's number in the file."""


class _Growing:
    """An array that is appended to. A bytearray grows in place, where joining blocks would copy."""

    def __init__(self, first: Array) -> None:
        self.data, self.dtype, self.shape = bytearray(), first.dtype, first.shape[1:]

    def append(self, block: Array) -> None:
        # Integers until a cell was empty, or float32 until a value needed float64.
        if block.dtype.kind == "f" and (self.dtype.kind != "f" or block.dtype > self.dtype):
            dtype = np.result_type(self.dtype, block.dtype)
            self.data, self.dtype = bytearray(self.array().astype(dtype).data), dtype
        self.data += np.ascontiguousarray(block, self.dtype).data

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(-1, *self.shape)


def read_table(blocks: Iterable[Block], assignment: Assignment, cells: Cells, unit: str) -> Rows:
    """`unit` is what the file's rows are called in messages."""
    grown: dict[Role, _Growing] = {}
    # Rows are numbered in runs, so only the start of each run is kept.
    runs: dict[str, list[Array]] = defaultdict(list)
    budget, count = Budget(), 0
    with closing(_one_ahead(blocks)) as ahead:
        for frame, numbers in ahead:
            if frame.is_empty():
                continue
            values = _read_block(frame, assignment, cells, partial(_name_row, unit, numbers))
            arrays, layout, widths = combine(assignment, values)
            for role, array in arrays.items():
                if array.shape[1:] != grown.setdefault(role, _Growing(array)).shape:
                    raise InputError(f"The {role} changes its size after {unit} {numbers[0]:,}.")
                budget.spend(array.nbytes)
                grown[role].append(array)
            heads = np.flatnonzero(np.diff(numbers, prepend=-1) != 1)
            runs["rows"].append(count + heads)
            runs["numbers"].append(numbers[heads])
            count += len(frame)
            floating = all(map(_is_floating, frame.select(assignment.columns(Role.ACTION))))
    if not count:
        raise InputError("It has a header but no rows.")

    firsts, first_numbers = np.concatenate(runs["rows"]), np.concatenate(runs["numbers"])

    def place(row: int) -> str:
        run = np.searchsorted(firsts, row, side="right") - 1
        return f"{unit} {first_numbers[run] + row - firsts[run]:,}"

    arrays = {role: each.array() for role, each in grown.items()}
    for name in assignment.columns(Role.EPISODE):
        if (blank := np.isin(arrays[Role.EPISODE], cells.missing_ids(name))).any():
            fault = CellError(int(blank.argmax()), "", "but each row needs its episode.")
            raise fault.at(place, Role.EPISODE, name)
    return Rows(
        arrays,
        layout,
        widths,
        assignment,
        place,
        action_names=tuple(cells.actions.spellings),
        whole_actions_are_discrete=not floating,
    )


def _read_block(
    frame: pl.DataFrame, assignment: Assignment, cells: Cells, place: Callable[[int], str]
) -> dict[tuple[Role, str], Array]:
    wanted = [(role, name) for role in assignment.parts for name in assignment.columns(role)]
    lone = {role: len(assignment.columns(role)) == 1 for role in assignment.parts}
    columns = {column.name: column for column in frame}
    texts = [key for key in wanted if columns[key[1]].dtype == pl.String]
    casts = (cells.quick(name, role).alias(f"{role} {name}") for role, name in texts)
    quick = dict(zip(texts, frame.select(casts), strict=True))
    values = {}
    for role, name in wanted:
        try:
            values[role, name] = cells.read(
                columns[name], role, lone[role], quick.get((role, name))
            )
        except CellError as error:
            raise error.at(place, role, name) from None
    return values


def _one_ahead(blocks: Iterable[Block]) -> Generator[Block]:
    """Parses the next block while this one is copied out, which alone would use one core."""
    remaining = iter(blocks)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, remaining, None)
        while block := coming.result():
            coming = pool.submit(next, remaining, None)
            yield block


def _name_row(unit: str, numbers: Array, row: int) -> str:
    return f"{unit} {numbers[row]:,}"


def _is_floating(column: pl.Series) -> bool:
    kind = column.dtype
    while isinstance(kind, pl.List | pl.Array):
        kind = kind.inner  # type: ignore[assignment]
    return kind.is_float()
