"""Decodes RLlib's packed cells: a pickled array in an LZ4 frame, in base64."""

import base64

import lz4.frame
import numpy as np

from loopdt.data.readers import pickles
from loopdt.data.readers.limits import MAX_PACKED_CELL, Budget
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

PACKED = "BCJNG"
"""How base64 begins an LZ4 frame."""

_CHUNK_BYTES = 2**20


def unpack(cell: str) -> Array:
    """Returns the cell's array: in float64 if it has 8-byte numbers, and otherwise in float32."""
    frame = base64.b64decode(cell)
    size = lz4.frame.get_frame_info(frame)["content_size"] or _measure_frame(frame)
    if size > MAX_PACKED_CELL:
        raise InputError(
            f"It has an LZ4 cell that decompresses to over {MAX_PACKED_CELL >> 20} MB, which is "
            "the limit. Write fewer steps in each cell."
        )
    Budget().spend(size)
    decompressor = lz4.frame.LZ4FrameDecompressor()
    content = decompressor.decompress(frame, max_length=size + 1)
    if not decompressor.eof:
        raise ValueError("an LZ4 cell does not have the size that its header gives")
    array = np.asarray(pickles.load(content))
    dtype = np.dtype(np.float64 if array.itemsize == 8 else np.float32)
    Budget().spend(array.size * dtype.itemsize)
    return array.astype(dtype, copy=False)


def _measure_frame(frame: bytes) -> int:
    """Counts the bytes of a frame that declares no size, without keeping them."""
    context, remaining, size = lz4.frame.create_decompression_context(), memoryview(frame), 0
    while size <= MAX_PACKED_CELL:
        chunk, consumed, is_last = lz4.frame.decompress_chunk(context, remaining, _CHUNK_BYTES)
        remaining, size = remaining[consumed:], size + len(chunk)
        if is_last or not (chunk or consumed):
            break
    return size
