"""Reads the sizes that a Parquet footer declares, which polars does not expose.

The footer is a `FileMetaData` struct in Thrift's compact protocol. Field ids are from
`parquet.thrift`.
"""

import io
from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Any, NamedTuple

from loopdt.data.readers.limits import check_depth

_TRAILER_BYTES = 8  # the footer's length, then the magic number
_ROW_GROUPS, _COLUMNS, _METADATA = 4, 1, 3
_PATH_IN_SCHEMA, _NUM_VALUES, _TOTAL_UNCOMPRESSED_SIZE = 3, 5, 6


class ColumnChunk(NamedTuple):
    path: tuple[str, ...]
    value_count: int
    """Counts the elements of lists, and not the rows."""
    encoded_bytes: int
    """The size of its pages after decompression."""


class _Type(IntEnum):
    TRUE, FALSE, I8, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)


def read_column_chunks(file: IO[bytes]) -> Iterator[ColumnChunk]:
    file.seek(-_TRAILER_BYTES, io.SEEK_END)
    footer_bytes = int.from_bytes(file.read(4), "little")
    file.seek(-_TRAILER_BYTES - footer_bytes, io.SEEK_END)
    for row_group in _read_struct(io.BytesIO(file.read(footer_bytes)), 0)[_ROW_GROUPS]:
        for column in row_group[_COLUMNS]:
            metadata = column[_METADATA]
            path = tuple(name.decode() for name in metadata[_PATH_IN_SCHEMA])
            yield ColumnChunk(path, metadata[_NUM_VALUES], metadata[_TOTAL_UNCOMPRESSED_SIZE])


def _read_struct(stream: IO[bytes], depth: int) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    field_id = 0
    while header := stream.read(1)[0]:
        id_delta, kind = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_integer(stream)
        is_flag = kind in (_Type.TRUE, _Type.FALSE)  # a boolean field has no bytes of its own
        fields[field_id] = kind == _Type.TRUE if is_flag else _read_value(stream, kind, depth + 1)
    return fields


def _read_value(stream: IO[bytes], kind: int, depth: int) -> Any:
    match kind:
        case _Type.I16 | _Type.I32 | _Type.I64:
            return _read_integer(stream)
        case _Type.BINARY:
            return stream.read(_read_varint(stream))
        case _Type.STRUCT:
            check_depth(depth)
            return _read_struct(stream, depth)
        case _Type.LIST | _Type.SET:
            check_depth(depth)
            count, element_kind = divmod(stream.read(1)[0], 16)
            count = _read_varint(stream) if count == 15 else count
            return [_read_value(stream, element_kind, depth + 1) for _ in range(count)]
        case _Type.TRUE | _Type.FALSE | _Type.I8:
            return stream.read(1)[0]
        case _Type.DOUBLE:
            return stream.read(8)[7]  # skipped, and an error at the end of the stream
    raise ValueError(f"its footer has a value of Thrift type {kind}")


def _read_integer(stream: IO[bytes]) -> int:
    zigzag = _read_varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("its footer has an integer of over 64 bits")
