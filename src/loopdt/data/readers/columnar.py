"""Parquet and Arrow files."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from loopdt.data.readers import arrow_messages, parquet_footer, trees
from loopdt.data.readers.cells import Cells
from loopdt.data.readers.limits import Budget, check_depth, estimate_array_bytes
from loopdt.data.readers.options import ReadOptions
from loopdt.data.readers.roles import assign_roles
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.streams import Source
from loopdt.data.readers.tables import read_table
from loopdt.data.readers.vocabulary import Role

_PARQUET_MAGIC = b"PAR1"
MAGIC = (_PARQUET_MAGIC, arrow_messages.FILE_MAGIC, b"\xff\xff\xff\xff")
_BLOCK_ROWS = 65_536


def read(source: Source, options: ReadOptions) -> Rows:
    content = source.content()
    table = _scan(content, source.head)
    assignment = assign_roles(table.collect_schema().names(), options.columns, table=True)
    _check_declared_size(table, list(assignment.used), content, source.head)
    frame = table.select(pl.selectors.by_name(assignment.used)).collect()
    # Rows can share one dictionary-encoded string, but parsing copies it for each.
    text_bytes = frame.select(pl.selectors.string().str.len_bytes().cast(pl.Int64).sum())
    Budget().spend(sum(column.item() for column in text_bytes))
    rewards = frame[assignment.columns(Role.REWARD)[0]]
    if rewards.dtype in (pl.List, pl.Array) and len(rewards.explode()) > len(rewards):
        # Each row is an episode.
        tree: dict[str, Any] = dict.fromkeys(assignment.names)
        return trees.read_tree(tree | frame.to_dict(as_series=False), options)
    blocks = (
        (block, np.arange(len(block)) + 1 + index * _BLOCK_ROWS)
        for index, block in enumerate(frame.iter_slices(_BLOCK_ROWS))
    )
    return read_table(blocks, assignment, Cells(options.action_names), "row")


def scan(source: Source) -> pl.LazyFrame:
    """The table, with each field of a struct as a column called `struct/field`."""
    content = source.content()
    table = _scan(content, source.head)
    _check_declared_size(table, table.collect_schema().names(), content, source.head)
    return table


def _scan(content: Path | io.BytesIO, head: bytes) -> pl.LazyFrame:
    if head.startswith(_PARQUET_MAGIC):
        table = pl.scan_parquet(content, glob=False, hive_partitioning=False)
    else:
        with _open_content(content) as file:
            Budget().spend(arrow_messages.compute_decompressed_bytes(file))
        if head.startswith(arrow_messages.FILE_MAGIC):
            table = pl.scan_ipc(content, glob=False, hive_partitioning=False)
        else:
            table = pl.read_ipc_stream(content).lazy()
    return table.select(_fields(table.collect_schema()))


def _check_declared_size(
    table: pl.LazyFrame, names: Sequence[str], content: Path | io.BytesIO, head: bytes
) -> None:
    """Refuses the columns `names` from the file's metadata, if they would not fit in memory."""
    schema, row_count = table.collect_schema(), table.select(pl.len()).collect().item()
    sizes = {name: _estimate_column_bytes(schema[name], row_count) for name in names}
    # The schema does not give the length of a list or a string.
    unsized = {name for name in names if not schema[name].is_numeric()}
    if unsized and head.startswith(_PARQUET_MAGIC):
        value_counts, encoded_bytes = Counter[str](), Counter[str]()
        with _open_content(content) as file:
            for chunk in parquet_footer.read_column_chunks(file):
                for name in unsized.intersection(accumulate(chunk.path, "{}/{}".format)):
                    value_counts[name] += max(chunk.value_count, 0)
                    encoded_bytes[name] += max(chunk.encoded_bytes, 0)
        for name, value_count in value_counts.items():
            shape = row_count, math.ceil(value_count / max(row_count, 1))
            item_bytes = _get_item_bytes(schema[name])
            text_bytes = encoded_bytes[name] if schema[name] in (pl.String, pl.Binary) else 0
            sizes[name] = max(sizes[name], estimate_array_bytes(shape, item_bytes), text_bytes)
    Budget().spend(sum(sizes.values()))


def _estimate_column_bytes(dtype: pl.DataType, row_count: int) -> int:
    row_shape = dtype.shape if isinstance(dtype, pl.Array) else ()
    return estimate_array_bytes((row_count, *row_shape), _get_item_bytes(dtype))


def _get_item_bytes(dtype: Any) -> int:
    while isinstance(dtype, pl.List | pl.Array):
        dtype = dtype.inner
    return 1 if dtype == pl.UInt8 else 8 if dtype in (pl.Float64, pl.Int64, pl.UInt64) else 4


def _open_content(content: Path | io.BytesIO) -> IO[bytes]:
    """Returns a stream with its own position."""
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content.getvalue())


def _fields(
    schema: Mapping[str, Any], outer: pl.Expr | None = None, path: tuple[str, ...] = ()
) -> Iterator[pl.Expr]:
    check_depth(len(path))
    for place, (name, kind) in enumerate(schema.items()):
        column = pl.nth(place) if outer is None else outer.struct[place]
        if isinstance(kind, pl.Struct):
            yield from _fields(kind.to_schema(), column, (*path, name))
        else:
            yield column.alias("/".join([*path, name]))
