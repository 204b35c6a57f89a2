"""Whether a CSV file writes one and a half as 1.5 or as 1,5."""

from typing import Literal

import polars as pl

from loopdt.data.readers.roles import Assignment
from loopdt.data.readers.tables import Block
from loopdt.data.readers.vocabulary import VECTORS, Role
from loopdt.specs.errors import InputError

_WITH_COMMA = r"^\s*[-+−]?\d*,\d+(?:[eE][-+]?\d+)?\s*$"  # noqa: RUF001
_WITH_POINT = r"^[^,\[(]*\d\.[^,]*$"
_THOUSANDS = r"^\s*-?[1-9]\d{0,2},\d{3}\s*$"


def find_decimal_mark(
    block: Block, separator: str, assignment: Assignment
) -> Literal["point", "comma"] | None:
    """None while the numbers are all whole."""
    frame, numbers = block
    roles = (*VECTORS, Role.REWARD, Role.STEP)
    columns = [frame[name] for role in roles for name in assignment.columns(role)]
    texts = [cells for cells in columns if cells.dtype == pl.String]
    if texts and not pl.concat(texts).str.contains(",", literal=True).any():
        texts = []
    commas = {each.name: found for each in texts if (found := each.str.contains(_WITH_COMMA)).any()}
    # Alone in its column, 3,4 may be a pair. Anywhere, 1,234 may be over a thousand.
    pairs = {each[0] for each in map(assignment.columns, VECTORS) if len(each) == 1}
    for name, found in commas.items():
        clear = name not in pairs and (found & ~frame[name].str.contains(_THOUSANDS)).any()
        if clear or separator == ";":
            return "comma"
    if any(
        (cells.str.contains(_WITH_POINT) if cells.dtype == pl.String else cells % 1 != 0).any()
        for cells in columns
        if cells.dtype != pl.Boolean
    ):
        return "point"
    for name, found in commas.items():
        row = found.arg_true()[0]
        raise InputError(
            f"Row {numbers[row]:,}, column {name!r}, holds {frame[name][row]!r}, whose comma may "
            "or may not be a decimal mark. Give --decimal comma or --decimal point."
        )
    return None
