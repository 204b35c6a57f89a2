"""CSV and its kin, as spreadsheets and people save them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from loopdt.data.readers.cells import Cells
from loopdt.data.readers.decimal_mark import find_decimal_mark
from loopdt.data.readers.limits import MAX_LINE, MAX_TITLE_LINES, check_columns
from loopdt.data.readers.options import ReadOptions
from loopdt.data.readers.roles import Assignment, assign_roles
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.streams import Source
from loopdt.data.readers.tables import Block, read_table
from loopdt.data.readers.vocabulary import Role, role_of
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_SEPARATORS = ",;\t| "
_LETTER = re.compile(r"[^\W\d_eE]")
_FLAGS = ["true", "false"]
_INTEGER = re.compile(r"\d+(?:[.,]0*)?")
_UNNAMED_INDEX = "Unnamed: 0"  # as pandas calls it


class _Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]
    spaced: bool  # a space follows each separator


def read(source: Source, options: ReadOptions) -> Rows:
    with source.text() as texts:
        lines = next(texts, "").split("\n", MAX_TITLE_LINES)
        header = _name_index_column(_find_header(lines[:MAX_TITLE_LINES]), lines)
        assignment = assign_roles(header.names, options.columns, table=True)
        body = chain(["\n".join(lines[header.line + 1 :])], texts)
        del lines
        cells = Cells(options.action_names, options.decimal == "comma")
        blocks = _Parser(header, assignment, cells, options.decimal).blocks(body)
        rows = read_table(blocks, assignment, cells, "row")
    rows.whole_actions_are_discrete = True
    if header.line:
        rows.notes.append(f"the header is on line {header.line + 1}")
    return rows


def _find_header(lines: list[str]) -> _Header:
    """The line, and the separator, that give the most usual names and fit the next line."""
    filled = [(number, line) for number, line in enumerate(lines) if line.strip()]
    if not filled:
        raise InputError("It is empty.")
    best, best_score = None, (False, -1, -1)
    for (number, line), (_, below) in zip(filled, [*filled[1:], filled[-1]], strict=True):
        line = line.lstrip("# ")  # numpy.savetxt marks its header as a comment
        for separator in _SEPARATORS if _LETTER.search(line) else "":
            check_columns(line.count(separator) * (separator != " "))
            try:
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue
            words = [name for name in names if _LETTER.search(name)]
            roles = set(map(role_of, words)) - {None}
            fits = abs(_outside_quotes(below).count(separator) + 1 - len(names)) <= 1
            score = (fits and len(roles) > 1, len(roles), len(words) * fits)
            if score > best_score:
                spaced = separator != " " and f"{separator} " in line
                best = _Header(number, separator, [name.strip() for name in names], spaced)
                best_score = score
        if best_score[0] and best_score[1] > 3:
            break
    if best is None:
        raise InputError("It has no header. Add a first line that names the columns.")
    return best


def _name_index_column(header: _Header, lines: list[str]) -> _Header:
    """pandas writes its index as a column of integers with an empty name."""
    if "" not in header.names or _UNNAMED_INDEX in header.names:
        return header
    position = header.names.index("")
    first_row = next((line for line in lines[header.line + 1 :] if re.search(r"\d", line)), "")
    cells = _outside_quotes(re.sub(r'"([\d.]+)"', r"\1", first_row)).split(header.separator)
    if position >= len(cells) or not _INTEGER.fullmatch(cells[position].strip()):
        return header
    names = [_UNNAMED_INDEX if i == position else name for i, name in enumerate(header.names)]
    return header._replace(names=names)


class _Parser:
    """Has polars split each block of text into the assigned columns."""

    def __init__(
        self, header: _Header, assignment: Assignment, cells: Cells, decimal: str | None
    ) -> None:
        self.header, self.assignment, self.cells, self.decimal = header, assignment, cells, decimal
        names = header.names
        # Columns go by their position, since their names may be empty or repeated.
        positions = {name: str(position) for position, name in enumerate(names)}
        self.positions = {name: positions[name] for name in assignment.used}
        self.heading = (header.separator.join(map(str, range(len(names) + 1))) + "\n").encode()
        self.width = max(position for position, name in enumerate(names) if name) + 1
        self.types: dict[str, pl.DataType] | None = None

    def blocks(self, texts: Iterator[str]) -> Iterator[Block]:
        separator, names, first = self.header.separator, self.header.names, self.header.line + 2
        # A spare column catches rows that are too long, and the last one those that may be short.
        last, spare = str(self.width - 1), str(len(names))
        for text in texts:
            text = _close_quotes(text, texts)
            if self.header.spaced:
                text = text.replace(f"{separator} ", separator)
            try:
                parsed = self._parse(text, sorted({*self.positions.values(), last, spare}, key=int))
            except pl.exceptions.ComputeError:
                _check_widths(text, separator, first, len(names), np.zeros(0, int))
                raise _stray_quote(text, separator, first) from None
            frame = pl.DataFrame({name: parsed[place] for name, place in self.positions.items()})
            numbers = np.arange(first, first + len(frame))
            frame, numbers, stepless = self._drop_empty_rows(frame, numbers)
            if parsed[last].has_nulls() or parsed[spare].null_count() < len(parsed):
                # A final observation may leave off its empty cells, unless the file stops there.
                whole = numbers[~stepless]
                if text.rpartition("\n")[2].strip(f" {separator}"):
                    whole = np.append(whole, first + len(parsed) - 1)
                _check_widths(text, separator, first, len(names), whole, self.width)
            first += len(parsed)
            if len(frame):
                yield self._learn_from(frame, numbers), numbers

    def _learn_from(self, frame: pl.DataFrame, numbers: Array) -> pl.DataFrame:
        """Settles the decimal mark and the columns to parse straight to a type, and casts those."""
        assignment = self.assignment
        if self.decimal is None:
            self.decimal = find_decimal_mark((frame, numbers), self.header.separator, assignment)
            self.cells.decimal_comma = self.decimal == "comma"
        if self.types is None:
            roles = {name: role for role in assignment.parts for name in assignment.columns(role)}
            typed = []
            for cast in frame.select(self.cells.quick(*each) for each in roles.items()):
                cells = frame[cast.name]
                if cast.null_count() == cells.null_count() < len(frame):
                    typed.append(cast)
                elif (words := cells.str.to_lowercase()).is_in(_FLAGS).all(ignore_nulls=False):
                    typed.append(words == "true")
            self.types = {self.positions[each.name]: each.dtype for each in typed}
            return frame.with_columns(typed)
        return frame

    def _parse(self, text: str, columns: list[str]) -> pl.DataFrame:
        parse = partial(
            pl.read_csv,
            self.heading + text.encode(),
            separator=self.header.separator,
            columns=columns,
            infer_schema=False,
        )
        # With decimal commas polars takes a point too, which may then mark thousands.
        if self.types and not (self.decimal == "comma" and "." in text):
            with suppress(pl.exceptions.ComputeError):  # `Cells` mends or names the odd cell
                return parse(schema_overrides=self.types, decimal_comma=self.decimal == "comma")
        return parse()

    def _drop_empty_rows(
        self, frame: pl.DataFrame, numbers: Array
    ) -> tuple[pl.DataFrame, Array, Array]:
        """Repeated headers go too. Also says which of the other rows have no action or reward."""
        reward, action = (self.assignment.columns(role)[0] for role in (Role.REWARD, Role.ACTION))
        if not frame[reward].cast(pl.Float32, strict=False).has_nulls():
            return frame, numbers, np.zeros(len(frame), bool)
        values = frame.drop(self.assignment.columns(Role.ROW_INDEX))
        blank = {
            cells.name: (cells.str.strip_chars() == "").fill_null(True)
            if cells.dtype == pl.String
            else cells.is_null()
            for cells in values
        }
        kept = ~np.all([each.to_numpy() for each in blank.values()], 0)
        if frame[reward].dtype == pl.String:
            for row in _spells(frame[reward]).arg_true():
                kept[row] &= not all(_spells(cells.slice(row, 1)).any() for cells in values)
        stepless = (blank[reward] & blank[action]).to_numpy()
        return frame.filter(kept), numbers[kept], stepless[kept]


def _spells(cells: pl.Series) -> pl.Series:
    """Which cells hold their own column's name."""
    tidy = cells.cast(pl.String).str.strip_chars(" \ufeff").str.to_lowercase()
    return tidy == cells.name.lower()


def _close_quotes(text: str, texts: Iterator[str]) -> str:
    """Extends a block that ends inside a quoted cell, as NumPy's wrapped arrays can."""
    pieces, quotes = [text], text.count('"') if '"' in text else 0
    while quotes % 2 and sum(map(len, pieces)) < MAX_LINE and (more := next(texts, "")):
        pieces.append(more)
        quotes += more.count('"')
    return "".join(pieces)


def _outside_quotes(text: str) -> str:
    return "".join(text.split('"')[::2])


def _field_counts(text: str, separator: str) -> Array:
    lines = pl.Series([_outside_quotes(text)]).str.split("\n").explode(empty_as_null=False)
    return lines.str.count_matches(separator, literal=True).to_numpy() + 1


def _check_widths(
    text: str, separator: str, first: int, most: int, whole: Array, least: int = 0
) -> None:
    """Refuse a row whose cells cannot be under the right names. `whole` rows need `least`."""
    trimmed = text.replace(f"{separator}\n", "\n").removesuffix(separator)
    bad = _field_counts(trimmed, separator) > most
    counts = _field_counts(text, separator)
    bad[whole - first] |= counts[whole - first] < least
    if bad.any():
        row = int(bad.argmax())
        fix = "It is cut short or has lost a cell. Complete or remove it."
        if counts[row] > most:
            fix = f"Put one {separator!r} between cells, and quotes around a cell that holds one."
        raise InputError(
            f"Row {first + row:,} has {counts[row]:,} cells, but the header has {most:,}. {fix}"
        )


def _stray_quote(text: str, separator: str, first: int) -> InputError:
    mark = re.escape(separator)
    cell = rf'(?:"(?:[^"]|"")*+"|[^"\n{mark}]*+)'
    sound = re.match(rf"(?:{cell}(?:{mark}{cell})*+\n)*+", text)
    row = first + _outside_quotes(sound[0] if sound else "").count("\n")
    return InputError(
        f"Row {row:,} has a quote that does not enclose a cell. If the file is cut short, restore "
        "it. Otherwise put the cell in quotes and double the quotes inside it."
    )
