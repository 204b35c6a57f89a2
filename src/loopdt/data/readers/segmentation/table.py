"""The immutable values that the segmentation stages pass to one another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from loopdt.data.readers.roles import Assignment, listed
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.vocabulary import END_FLAGS, OBSERVATIONS, Role
from loopdt.specs.arrays import Array


@dataclass(frozen=True, eq=False)
class StepTable:
    """A selection of a file's rows, in some order.

    Observations stay in `source` and are read through `file_rows`, so that filtering and sorting
    never copy or cast them.
    """

    source: Rows
    assignment: Assignment
    columns: Mapping[Role, Array]
    """Every role but the observations, with one entry per row of this table."""
    groups: Array | None
    """Row offsets of the episodes that the file stores separately."""
    has_untyped_actions: bool
    """Whether integer actions may be stored as floats."""
    notes: tuple[str, ...]
    file_rows: Array | None = None
    """Each row's index in `source`. None while the table is the whole file in its own order."""

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        columns = {role: array for role, array in rows.arrays.items() if role not in OBSERVATIONS}
        is_untyped = rows.whole_actions_are_discrete
        return cls(rows, rows.assignment, columns, rows.groups, is_untyped, tuple(rows.notes))

    def __len__(self) -> int:
        return len(self.columns[Role.REWARD])

    def add_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def set_column(self, role: Role, values: Array) -> Self:
        return replace(self, columns={**self.columns, role: values})

    def drop_column(self, role: Role) -> Self:
        return replace(self, columns={key: a for key, a in self.columns.items() if key != role})

    def take_rows(self, rows: Array) -> Self:
        columns = {role: array.take(rows, axis=0) for role, array in self.columns.items()}
        return replace(self, columns=columns, file_rows=self.get_file_rows(rows))

    def get_file_rows(self, rows: Array) -> Array:
        return rows if self.file_rows is None else self.file_rows[rows]

    def get_observations(self, rows: Array | slice, role: Role = Role.OBSERVATION) -> Array:
        return self.source.arrays[role][rows if self.file_rows is None else self.file_rows[rows]]

    def get_features(self, rows: Array, features: Array, role: Role = Role.OBSERVATION) -> Array:
        """(rows, features) in float64. `features` indexes an observation's non-image values."""
        values = self.source.layout.numbers_of(self.source.arrays[role])
        return values[self.get_file_rows(rows)[:, None], features].astype(np.float64)

    def get_flags(self, role: Role) -> Array:
        """A parsed flag column, or all false if the file has none."""
        return self.columns[role] if role in self.columns else np.zeros(len(self), bool)

    @property
    def feature_count(self) -> int:
        return sum(part.size for part in self.source.layout.numbers.parts)

    @property
    def has_next_observations(self) -> bool:
        return Role.NEXT_OBSERVATION in self.source.arrays

    @cached_property
    def end_flags(self) -> Array:
        """(rows,) true where any end flag is set."""
        return np.any([self.get_flags(role) for role in END_FLAGS], 0)

    @cached_property
    def missing_actions(self) -> Array:
        return _find_empty_rows(self.columns[Role.ACTION])

    @cached_property
    def missing_rewards(self) -> Array:
        return _find_empty_rows(self.columns[Role.REWARD])

    def is_user_specified(self, *roles: Role) -> bool:
        return not self.assignment.by_hand.isdisjoint(roles)

    def find_end_flag_role(self, row: int) -> Role:
        return next(role for role in END_FLAGS if self.get_flags(role)[row])

    def get_column_name(self, role: Role) -> str:
        return self.assignment.columns(role)[0]

    def format_columns(self, role: Role) -> str:
        return listed(self.assignment.columns(role))

    def format_row(self, row: int) -> str:
        return self.source.place(int(self.get_file_rows(np.array(row))))

    def format_cell(self, role: Role, row: int, index: int = 0) -> str:
        """`index` is the value's position among those that `role` has in one row."""
        names, widths = zip(*self.source.widths[role], strict=True)
        name = names[np.searchsorted(np.cumsum(widths), index, side="right")]
        return f"{self.format_row(row)}, column {name!r}"


@dataclass(frozen=True, eq=False)
class Segments:
    """Episode i is rows `offsets[i]` to `offsets[i + 1]` of a table."""

    offsets: Array
    terminated: Array
    truncated: Array
    predecessors: Array
    """The index of the episode that the same environment logged before, or -1."""
    timeouts_marked: bool

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def first_rows(self) -> Array:
        return self.offsets[:-1]

    @property
    def last_rows(self) -> Array:
        return self.offsets[1:] - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @property
    def unfinished(self) -> Array:
        return ~(self.terminated | self.truncated)


def subsample(indices: Array, max_count: int) -> Array:
    """At most `max_count` of `indices`, in order. Seeded, since a stride can alias a period."""
    if len(indices) <= max_count:
        return indices
    chosen = np.random.default_rng(0).choice(len(indices), max_count, replace=False)
    return indices[np.sort(chosen)]


def _find_empty_rows(array: Array) -> Array:
    if array.dtype.kind != "f":
        return np.zeros(len(array), bool)
    values = array.reshape(len(array), -1)
    is_empty = np.isnan(values[:, 0])
    is_empty[is_empty] = np.isnan(values[is_empty]).all(1)
    return is_empty
