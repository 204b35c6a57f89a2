"""Opens a file that may be compressed, and cuts text into blocks of whole lines."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from loopdt.data.readers.limits import MAX_LINE, Budget, check_expansion
from loopdt.specs.errors import InputError

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
# A block is large enough to busy polars' threads. The first is one piece, because it is examined
# closely to learn what the columns hold.
_PIECE, _PIECES = 2**18, 64
_HEAD_BYTES = 1024


class Source:
    """A file's bytes, unpacked. Each call reads from the start."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        with self.open() as stream:
            self.head = stream.read(_HEAD_BYTES)
        with path.open("rb") as file:
            self.is_compressed = file.read(_HEAD_BYTES) != self.head

    def content(self) -> Path | io.BytesIO:
        """What a reader that seeks can open: the file itself, unless it is compressed."""
        return io.BytesIO(self.read()) if self.is_compressed else self.path

    def read(self) -> bytes:
        if not self.is_compressed:
            Budget().spend(self.size)
            return self.path.read_bytes()
        budget, whole = Budget(self.size), io.BytesIO()
        with self.open() as stream:
            while block := stream.read(_PIECE):
                budget.spend(whole.write(block))
        return whole.getvalue()

    @contextmanager
    def text(self) -> Iterator[Iterator[str]]:
        """Blocks of whole lines, with every kind of line end made a newline."""
        with (
            self.open() as stream,
            io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text,
            closing(self._blocks(text)) as blocks,
        ):
            yield blocks

    def _blocks(self, text: IO[str]) -> Any:
        total = 0
        # Reading in pieces reuses their memory, and takes half as long as one large read.
        while block := "".join(map(text.read, [_PIECE] * (_PIECES if total else 1))):
            if "\0" in block:
                raise InputError(
                    "It is not UTF-8 text, nor any other format that loopdt reads. Save a table as "
                    "CSV UTF-8, or restore the file if it is damaged."
                )
            rest = text.readline(MAX_LINE)
            if len(rest) == MAX_LINE:
                raise InputError(f"It has a line of over {MAX_LINE >> 20} MB, which is the limit.")
            total += len(block) + len(rest)
            check_expansion(total, self.size)
            yield block + rest

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yields the decompressed stream. The caller must limit how much of it is read."""
        with self.path.open("rb") as file, ExitStack() as stack:
            stream: IO[bytes] = file
            magic = file.peek(8)
            for start, opener in _OPENERS.items():
                if magic.startswith(start):
                    stream = stack.enter_context(opener(file))
            if magic.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                names = [n for n in archive.namelist() if not n.startswith("__MACOSX/")]
                if len(names) == 1 and not names[0].endswith(".npy"):
                    check_expansion(archive.getinfo(names[0]).file_size, self.size)
                    stream = stack.enter_context(archive.open(names[0]))
                else:
                    file.seek(0)
            yield stream
