"""HDF5, NPZ and NPY files, as nested dicts whose arrays are read only when they are wanted."""

import io
import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import h5py
import numpy as np

from loopdt.data.readers import pickles
from loopdt.data.readers.limits import (
    FREE_EXPANSION,
    MAX_EXPANSION,
    Budget,
    check_depth,
    check_expansion,
    estimate_array_bytes,
)
from loopdt.data.readers.streams import Source
from loopdt.data.readers.trees import Stored
from loopdt.data.readers.vocabulary import Role, role_of
from loopdt.specs.errors import InputError

_FEW_LINKS = 100
_MAX_DEFLATE_RATIO = 1032
_HDF5_LOCK_MESSAGES = ("unable to lock file", "file is already open for write")


@contextmanager
def open_hdf5(source: Source) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The tree, and the attributes of its root."""
    budget = _Hdf5Budget(source.size)
    with _open_hdf5_file(source) as file:

        def load(name: bytes, hard: bool) -> Any:
            # Through h5py's low level, since its high level is slow on many small arrays.
            stored = h5py.h5o.open(file.id, name) if hard else None
            if isinstance(stored, h5py.h5g.GroupID):
                return None
            if stored is None or _lies_elsewhere(storage := stored.get_create_plist()):
                raise InputError(f"Its {name.decode()!r} is a link. Store the array in the file.")
            budget.reserve(name.decode(), stored, storage)
            array = np.zeros(stored.shape, stored.dtype)
            stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
            return array

        links: list[tuple[bytes, bool]] = []
        file.id.links.visit(
            lambda name, link: links.append((name, link.type == h5py.h5l.TYPE_HARD)), info=True
        )
        named = ((name.decode(), Stored(partial(load, name, hard))) for name, hard in links)
        tree = _nest(named)
        for name, hard in links if len(links) <= _FEW_LINKS else ():
            # A table of records, as PyTables writes, is a dict of columns.
            stored = file[name] if hard and b"/" not in name else None
            if isinstance(stored, h5py.Dataset) and stored.dtype.names:
                records = load(name, hard)
                tree[name.decode()] = {field: records[field] for field in records.dtype.names}
        yield tree, file.attrs


def _open_hdf5_file(source: Source) -> h5py.File:
    try:
        return h5py.File(source.content(), "r")
    except OSError as error:
        if any(message in str(error) for message in _HDF5_LOCK_MESSAGES):
            raise InputError(
                "It is locked by a process that has it open for writing. Close it there, or wait "
                "until that process ends. If the process has crashed, run `h5clear -s` on it."
            ) from error
        raise


class _Hdf5Budget:
    """Also limits fill values, which HDF5 returns for data that the file does not store."""

    def __init__(self, file_bytes: int) -> None:
        self._memory, self._file_bytes = Budget(), file_bytes
        self._fill_bytes = 0

    def reserve(self, name: str, dataset: h5py.h5d.DatasetID, storage: h5py.h5p.PropDCID) -> None:
        shape, item_bytes = dataset.shape, dataset.dtype.itemsize
        # A chunk is decompressed whole, even if it extends past the array.
        chunk_shape = storage.get_chunk() if storage.get_layout() == h5py.h5d.CHUNKED else ()
        declared_bytes = max(math.prod(shape), math.prod(chunk_shape)) * item_bytes
        self._memory.spend(estimate_array_bytes(shape, item_bytes))
        stored_bytes = min(dataset.get_storage_size(), self._file_bytes)
        self._fill_bytes += max(declared_bytes - _MAX_DEFLATE_RATIO * stored_bytes, 0)
        if self._fill_bytes > max(MAX_EXPANSION * self._file_bytes, FREE_EXPANSION):
            raise InputError(
                f"Its {name!r} declares shape {shape} ({declared_bytes / 1e9:,.1f} GB) but stores "
                f"{stored_bytes:,} bytes, so it would be read as fill values. Resize the array to "
                "the rows that were written."
            )


@contextmanager
def open_npz(source: Source) -> Iterator[Any]:
    budget = Budget()
    with zipfile.ZipFile(source.content()) as archive:
        members = archive.infolist()
        if not members or not all(member.filename.endswith(".npy") for member in members):
            raise InputError(
                "It is a zip archive, but neither NPZ nor one compressed table. Save a spreadsheet "
                "as CSV, and tensors with numpy.savez."
            )

        def load(member: zipfile.ZipInfo) -> Any:
            with archive.open(member) as stream:
                return _read_npy(stream, member.file_size, member.compress_size, budget)

        tree = {each.filename.removesuffix(".npy"): Stored(partial(load, each)) for each in members}
        roles = list(map(role_of, tree))
        for name, member, role in zip(list(tree), members, roles, strict=True):
            # Dicts and records do not show their keys until they are read.
            if Role.REWARD not in roles or role in (Role.OBSERVATION, Role.NEXT_OBSERVATION):
                with archive.open(member) as stream:
                    dtype = read_header(stream)[1]
                if dtype.hasobject or dtype.names:
                    tree[name] = load(member)
        yield tree if len(tree) > 1 else tree[name]


def read_npy(source: Source) -> Any:
    with source.open() as stream:
        shape, dtype = read_header(stream)
    if not dtype.hasobject:  # before a compressed file is decompressed
        Budget().spend(estimate_array_bytes(shape, dtype.itemsize))
    data = source.read()
    return _read_npy(io.BytesIO(data), len(data), len(data), Budget())


def _lies_elsewhere(storage: Any) -> bool:
    return storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count() > 0


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {shape}")
    return shape, dtype


def _read_npy(stream: IO[bytes], size: int, packed_size: int, budget: Budget) -> Any:
    shape, dtype = read_header(stream)
    if dtype.hasobject:
        check_expansion(size, packed_size)
        budget.spend(size)
        return pickles.load(stream.read())
    if math.prod(shape) * dtype.itemsize != size - stream.tell():
        raise ValueError("an array does not have the size that its header gives")
    budget.spend(estimate_array_bytes(shape, dtype.itemsize))
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    return {name: array[name] for name in dtype.names} if dtype.names else array


def _nest(named: Iterable[tuple[str, Stored]]) -> dict[str, Any]:
    """A group is listed before its members, and is replaced by a dict when the first arrives."""
    tree: dict[str, Any] = {}
    for name, stored in named:
        *groups, last = name.split("/")
        check_depth(len(groups))
        level = tree
        for group in groups:
            if not isinstance(level[group], dict):
                level[group] = {}
            level = level[group]
        level[last] = stored
    return tree
