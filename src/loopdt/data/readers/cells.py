"""Reads the cells of a column: numbers, flags, names and vectors, typed or as text."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from loopdt.data.columns import needs_float64, single
from loopdt.data.readers.action_names import EMPTY, ActionNames
from loopdt.data.readers.cell_error import CellError
from loopdt.data.readers.limits import Budget
from loopdt.data.readers.packed_cells import PACKED, unpack
from loopdt.data.readers.vocabulary import IDS, OBSERVATIONS, VECTORS, Role
from loopdt.specs.arrays import Array

_MISSING = [*EMPTY, "none"]  # which among numbers cannot be a name
# Spreadsheets translate TRUE and FALSE.
_WORDS = {
    **dict.fromkeys(_MISSING, "nan"),
    **dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero"], "1"),
    **dict.fromkeys(["false", "f", "no", "n", "falsch", "faux", "falso"], "0"),
}
_WRAPPING = r"\b(?:dtype|device|grad_fn|requires_grad)=[^,)]*|\b[a-z][\w.]*\("
_PUNCTUATION = [", ", *"[](){},;\"'\n\t", "\N{NO-BREAK SPACE}"]
# Commas within numbers that something else keeps apart, as in [0,5 1,5].
_COMMA_DECIMALS = r"^[^.]*(?:\d,\d+(?:{0})-?\d|\d(?:{0})-?\d+,\d)[^.]*$"
_WRAPPED_VECTOR = re.compile(r"[\[({]|(?:np\.\w+|array|tensor)\(")
_WRAPPED_NUMBER = r"^(?:\[+([^\]]*)\]+|[a-z][\w.]*\(\[*([^,\])]*)\]*(?:, \w+=.*)?\))$"
_BARE_VECTOR = re.compile(r"[-+.\deE]+[,;\s]+[-+.\d]")
_NAME = re.compile(r"(?!(?:true|false|inf)$)(?:[^\W\d]|\D+$)", re.IGNORECASE)
_FIRST_NAMED_ID = -(2**62)  # far from any id that is a number


class Cells:
    """Reads one file, a block of a column at a time. The first settles what a column holds."""

    def __init__(self, action_names: Sequence[str] = (), decimal_comma: bool = False) -> None:
        self.decimal_comma = decimal_comma
        self.actions = ActionNames(action_names)
        self._codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._named: set[str] = set()
        self._float64_columns: set[str] = set()
        self._packed_budget = Budget()

    def quick(self, name: str, role: Role) -> pl.Expr:
        """Casts the cells that are plain numbers, so that a caller can do all columns at once."""
        text = pl.col(name)
        if self.decimal_comma and role not in IDS:
            # Swapped, so that a point, which would mark thousands, does not pass for a decimal.
            text = text.str.replace_many([",", "."], [".", ","])
        return text.cast(_number_type(role), strict=False)

    def read(
        self, cells: pl.Series, role: Role, lone: bool, quick: pl.Series | None = None
    ) -> Array:
        """One row per cell. Only a `lone` column can hold names, or a vector with no brackets.

        Floats are float32, except for steps and for observations that need float64.
        """
        values = self._parse(cells, role, lone, quick)
        if values.dtype != np.float64 or role is Role.STEP:
            return values
        if role in OBSERVATIONS and (cells.name in self._float64_columns or needs_float64(values)):
            self._float64_columns.add(cells.name)
            return values
        return single(values)

    def _parse(
        self, cells: pl.Series, role: Role, lone: bool, quick: pl.Series | None = None
    ) -> Array:
        if cells.dtype in (pl.List, pl.Array):
            return self._lists(cells)
        if cells.dtype.is_temporal():
            return cells.to_physical().to_numpy()
        if cells.dtype == pl.Boolean:
            cells = cells.cast(pl.UInt8)
        if cells.dtype.is_numeric():
            self._shapes.setdefault(cells.name, ())  # or a later block could pass for names
        if cells.dtype.is_integer() and not cells.has_nulls():
            return (cells.cast(pl.Int64, wrap_numerical=True) if role in IDS else cells).to_numpy()
        if role in VECTORS and cells.dtype == pl.Float32:
            return cells.to_numpy()
        if role not in IDS and cells.dtype.is_numeric():
            return cells.cast(_number_type(role)).to_numpy()
        cells = cells.cast(pl.String)
        if quick is None:
            quick = cells.to_frame().select(self.quick(cells.name, role)).to_series()
        if role in IDS:
            return self._ids(cells, quick)
        if cells.name not in self._shapes:
            self._settle(cells, quick, role, lone)
        if cells.name in self._named:
            return self.actions.read(cells, quick)
        if self._shapes.get(cells.name):
            return self._vectors(cells)
        return self._repair(cells, quick).to_numpy()

    def _settle(self, cells: pl.Series, quick: pl.Series, role: Role, lone: bool) -> None:
        if len(quick) and quick[0] is not None and math.isfinite(quick[0]):
            self._shapes[cells.name] = ()
            return
        filled = cells.filter(~_folded(cells).is_in(_MISSING)).head(1).str.strip_chars()
        if filled.is_empty():
            return
        first = filled[0]
        # Two numbers with a comma between them are one, where that is the decimal mark.
        one_number = self.decimal_comma and first.count(",") == 1 and len(first.split()) == 1
        bare = lone and role in VECTORS and not one_number and _BARE_VECTOR.match(first)
        self._shapes[cells.name] = ()
        if first.startswith(PACKED):
            self._shapes[cells.name] = unpack(first).shape
        elif bare or _WRAPPED_VECTOR.match(first):
            self._shapes[cells.name] = (int(self._tokens(filled).list.len()[0]) or 1,)
        elif role is Role.ACTION and lone and _NAME.match(first):
            self._named.add(cells.name)

    def _repair(self, cells: pl.Series, numbers: pl.Series, swap: bool = True) -> pl.Series:
        """Fills in the cells that are numbers only after tidying, and refuses the others."""
        if numbers.null_count() == cells.null_count():
            return numbers
        odd = (numbers.is_null() & cells.is_not_null()).arg_true()
        spelt = cells.gather(odd)
        distinct = spelt.unique()
        tidy = _folded(distinct).str.replace(_WRAPPED_NUMBER, "$1$2").replace(_WORDS)
        tidy = tidy.str.replace("\N{MINUS SIGN}", "-")
        if swap and self.decimal_comma:
            tidy = tidy.str.replace_many([",", "."], [".", ","])
        repaired = spelt.replace_strict(distinct, tidy.cast(numbers.dtype, strict=False))
        if repaired.has_nulls():
            row = odd[repaired.is_null().arg_true()[0]]
            raise CellError(row, cells[row], self._fault(cells[row]))
        return numbers.scatter(odd, repaired)

    def _fault(self, cell: str) -> str:
        if "..." in cell:
            return "where NumPy left numbers out of a long array. Log it with .tolist()."
        if not cell.strip("0123456789+-.,eE \N{NO-BREAK SPACE}") and ("," in cell or "." in cell):
            mark, other = ("comma", "point") if self.decimal_comma else ("point", "comma")
            return (
                f"which is not a number with a decimal {mark}. Save the file with one kind of "
                f"decimal mark and no thousands marks, or give --decimal {other}."
            )
        return "which is not a number. Correct it."

    def _vectors(self, cells: pl.Series) -> Array:
        shape = self._shapes[cells.name]
        if cells.str.starts_with(PACKED).any():
            return self._unpack_cells(cells, shape)
        tokens = self._tokens(cells)
        counts = tokens.list.len().fill_null(0).to_numpy()
        flat = tokens.explode(empty_as_null=False, keep_nulls=False)
        try:
            numbers = self._repair(flat, flat.cast(pl.Float64, strict=False), swap=False)
        except CellError as error:
            row = int(np.searchsorted(counts.cumsum(), error.row, side="right"))
            fault = error.fault.replace("which is", f"in which {error.cell[:20]!r} is")
            raise CellError(row, cells[row], fault) from None
        opened = cells.str.contains(r"^\s*[\[(]") & ~cells.str.contains(r"[\])]\s*$")
        if opened.any():
            row = opened.arg_true()[0]
            raise CellError(row, cells[row], "which is cut short. Restore the file from a copy.")
        return _rectangle(cells, numbers.to_numpy(), counts, shape)

    def unpack_batch(self, cell: str) -> Array:
        """Decodes a cell that holds many rows, and counts it toward the file's memory limit."""
        array = unpack(cell)
        self._packed_budget.spend(array.nbytes)
        return array

    def _unpack_cells(self, cells: pl.Series, shape: tuple[int, ...]) -> Array:
        dtype = unpack(cells.filter(cells.str.starts_with(PACKED))[0]).dtype
        self._packed_budget.spend(len(cells) * math.prod(shape) * dtype.itemsize)
        rows = np.empty((len(cells), *shape), dtype)
        for row, cell in enumerate(cells):
            values = unpack(cell) if cell else np.full(shape, np.nan)
            if values.shape != shape:
                fault = f"which has shape {values.shape} where the first row has {shape}."
                raise CellError(row, cell, fault)
            rows[row] = values
        return rows

    def _tokens(self, cells: pl.Series) -> pl.Series:
        """The numbers in each cell, as text, however JSON, Python, NumPy or torch wrapped them."""
        if cells.str.contains("(", literal=True).any():
            cells = cells.str.replace_all(_WRAPPING, " ")
        apart = r"[,;]?\s+|;" if self.decimal_comma else r";?\s+|;"
        if (commas := cells.str.contains(_COMMA_DECIMALS.format(apart))).any():
            cells = cells.str.replace_all(r"(\d),(\d)", "$1.$2").zip_with(commas, cells)
        spaced = cells.str.replace_many(_PUNCTUATION, [" "] * len(_PUNCTUATION), leftmost=True)
        return spaced.str.split(" ").list.filter(pl.element() != "")

    def _lists(self, cells: pl.Series) -> Array:
        flat, counts, inner = cells, None, []
        while flat.dtype in (pl.List, pl.Array):
            if flat.dtype == pl.Array:
                flat = flat.arr.to_list()
            lengths = flat.list.len().fill_null(0).to_numpy()
            inner.append(int(lengths[lengths.argmax() if not lengths[0] else 0]))
            counts = lengths if counts is None else _sum_runs(lengths, counts)
            flat = flat.explode(empty_as_null=False, keep_nulls=False)
            if flat.is_empty():
                break
        assert counts is not None
        if not flat.is_empty():
            self._shapes.setdefault(cells.name, tuple(inner))
        numbers = self._parse(flat.alias(f"{cells.name}[]"), Role.OBSERVATION, lone=False)
        return _rectangle(cells, numbers, counts, self._shapes.get(cells.name, (1,)))

    def _ids(self, cells: pl.Series, numbers: pl.Series) -> Array:
        if not numbers.has_nulls():
            return numbers.to_numpy()
        codes, known = {}, self._codes[cells.name]
        for cell in cells.unique(maintain_order=True):
            text = (cell or "").strip()
            whole, _, fraction = text.replace(",", ".").partition(".")
            if whole.isdecimal() and len(whole) < 19 and not fraction.strip("0"):
                codes[cell or ""] = int(whole)
            else:
                codes[cell or ""] = known.setdefault(text, _FIRST_NAMED_ID + len(known))
        blank = cells.fill_null("")
        return numbers.fill_null(blank.replace_strict(codes, return_dtype=pl.Int64)).to_numpy()

    def missing_ids(self, name: str) -> list[int]:
        """The codes that stand for an empty cell in a column of ids."""
        return [code for text, code in self._codes[name].items() if text.lower() in _MISSING]


def read_vector(text: str) -> Array:
    """The numbers of one cell."""
    return Cells().read(pl.Series([f"[{text}]"]), Role.OBSERVATION, lone=True).ravel()


def _number_type(role: Role) -> type[pl.DataType]:
    is_wide = role is Role.STEP or role in OBSERVATIONS
    return pl.Int64 if role in IDS else pl.Float64 if is_wide else pl.Float32


def _folded(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase()


def _sum_runs(values: Array, lengths: Array) -> Array:
    totals = np.concatenate([[0], values.cumsum()])[lengths.cumsum()]
    return np.diff(totals, prepend=0).astype(np.int64)


def _rectangle(cells: pl.Series, numbers: Array, counts: Array, shape: tuple[int, ...]) -> Array:
    """Rows of equal size. A cell that is empty, or one NaN, gives a row of NaN."""
    size = int(np.prod(shape))
    full = counts == size
    if full.all():
        return numbers.reshape(-1, *shape)
    blank = counts == 0
    blank[counts == 1] = np.isnan(numbers[counts.cumsum()[counts == 1] - 1])
    if not (full | blank).all():
        row = int((full | blank).argmin())
        cell = cells[row].to_list() if isinstance(cells[row], pl.Series) else cells[row]
        fault = f"which has {counts[row]} numbers where the first row has {size}. Correct it."
        raise CellError(row, cell, fault)
    rows = np.full((len(counts), *shape), np.nan, np.result_type(numbers, np.float32))
    rows[full] = numbers[np.repeat(full, counts)].reshape(-1, *shape)
    return rows
