"""Reads the sizes that the record batches of an Arrow file or stream declare.

Its metadata is in FlatBuffers. Field indices are from Arrow's `Message.fbs` and `File.fbs`.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple, Self

FILE_MAGIC = b"ARROW1"

_CONTINUATION = -1
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES = 2, 3
_MESSAGE_HEADER_TYPE, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 1, 2, 3
_DICTIONARY_DATA = 1
_BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 3
_BLOCK, _BUFFER = struct.Struct("<QI4xQ"), struct.Struct("<QQ")


class _Table(NamedTuple):
    data: bytes
    position: int

    @classmethod
    def read_at(cls, data: bytes, pointer: int = 0) -> Self:
        return cls(data, pointer + _unpack("<I", data, pointer))

    def find_field(self, index: int) -> int:
        """Returns the position of a field, or 0 if it is absent."""
        vtable, slot = self.position - _unpack("<i", self.data, self.position), 4 + 2 * index
        is_listed = slot < _unpack("<H", self.data, vtable)
        offset = _unpack("<H", self.data, vtable + slot) if is_listed else 0
        return self.position + offset if offset else 0

    def get_integer(self, index: int, code: str) -> int:
        return _unpack(code, self.data, field) if (field := self.find_field(index)) else 0

    def get_table(self, index: int) -> Self:
        return self.read_at(self.data, self.find_field(index))

    def get_structs(self, index: int, layout: struct.Struct) -> list[tuple[int, ...]]:
        if not self.find_field(index):
            return []
        vector = self.get_table(index).position
        size = _unpack("<I", self.data, vector) * layout.size
        return list(layout.iter_unpack(self.data[vector + 4 : vector + 4 + size]))


def compute_decompressed_bytes(file: IO[bytes]) -> int:
    """Returns the total size of the compressed buffers, once decompressed."""
    total = 0
    for message, body_start in _read_messages(file):
        kind = message.get_integer(_MESSAGE_HEADER_TYPE, "<B")
        if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
            continue
        batch = message.get_table(_MESSAGE_HEADER)
        batch = batch.get_table(_DICTIONARY_DATA) if kind == _DICTIONARY_BATCH else batch
        if batch.find_field(_BATCH_COMPRESSION):
            for offset, length in batch.get_structs(_BATCH_BUFFERS, _BUFFER):
                # A buffer starts with its decompressed length, or -1 if it is stored as it is.
                total += max(_read_integer(file, body_start + offset, 8), 0) if length else 0
    return total


def _read_messages(file: IO[bytes]) -> Iterator[tuple[_Table, int]]:
    """Yields each message and the position of its body."""
    file.seek(0)
    if file.read(len(FILE_MAGIC)) == FILE_MAGIC:
        footer_end = file.seek(-len(FILE_MAGIC) - 4, io.SEEK_END)
        footer_bytes = _read_integer(file, footer_end, 4)
        file.seek(footer_end - footer_bytes)
        footer = _Table.read_at(file.read(footer_bytes))
        for field in (_FOOTER_DICTIONARIES, _FOOTER_RECORD_BATCHES):
            for position, metadata_bytes, _ in footer.get_structs(field, _BLOCK):
                if message := _read_message(file, position):
                    yield message, position + metadata_bytes
    else:
        position = 0
        while message := _read_message(file, position):
            body_start = file.tell()
            yield message, body_start
            position = body_start + message.get_integer(_MESSAGE_BODY_LENGTH, "<Q")


def _read_message(file: IO[bytes], position: int) -> _Table | None:
    """Returns None at the end of a stream."""
    if (length := _read_integer(file, position, 4)) == _CONTINUATION:
        length = _read_integer(file, position + 4, 4)
    return _Table.read_at(file.read(length)) if length > 0 else None


def _read_integer(file: IO[bytes], position: int, size: int) -> int:
    file.seek(position)
    return int.from_bytes(file.read(size), "little", signed=True)


def _unpack(code: str, data: bytes, position: int) -> int:
    return struct.unpack_from(code, data, position)[0]
