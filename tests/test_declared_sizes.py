"""A file that declares more than fits is refused before that memory is allocated."""

import base64
import gzip
import io
import pickle
import subprocess
import sys
import tracemalloc
from collections import deque

import h5py
import lz4.frame
import numpy as np
import polars as pl
import pytest
from logs import load

from loopdt import InputError
from loopdt.data.load import load_episodes
from loopdt.data.readers import arrow_messages, columnar, parquet_footer
from loopdt.specs import memory

MEMORY_LIMIT = 2**23
OVERSIZED = (8, 2**18)  # in float32, twice what arrays may take
SCALARS = {"action": np.arange(8) % 2, "reward": np.arange(8) // 7 * 1.0, "done": np.arange(8) // 7}


@pytest.fixture
def cgroup_limit(monkeypatch):
    monkeypatch.setattr(memory, "_read_cgroup_limits", lambda: [MEMORY_LIMIT])


def assert_refused_before_allocating(directory, content, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            load(directory, content)
        assert tracemalloc.get_traced_memory()[1] < MEMORY_LIMIT
    finally:
        tracemalloc.stop()


def to_bytes(write, *arguments, **options):
    write(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def write_hdf5(stream, **observations):
    with h5py.File(stream, "w") as file:
        file.update(SCALARS)
        file.create_dataset("obs", **observations)


def make_frame(observations, as_list=False):
    column = pl.Series(observations)
    return pl.DataFrame({"obs": column.arr.to_list() if as_list else column, **SCALARS})


def make_packed_csv(frames):
    cells = [base64.b64encode(frame).decode() for frame in frames]
    return "obs,action,reward,done\n" + "".join(f"{cell},0,0,1\n" for cell in cells)


def pack_rows(rows, **options):
    return make_packed_csv([lz4.frame.compress(pickle.dumps(row), **options) for row in rows])


def make_records(observations):
    fields = [("obs", observations.dtype, observations.shape[1:]), *((n, "f4") for n in SCALARS)]
    return np.rec.fromarrays([observations, *SCALARS.values()], dtype=fields)


WRITERS = {
    "HDF5": lambda obs: to_bytes(write_hdf5, data=obs, compression="gzip"),
    "NPZ": lambda obs: to_bytes(np.savez_compressed, obs=obs, **SCALARS),
    "NPY": lambda obs: gzip.compress(to_bytes(np.save, make_records(obs))),
    "Parquet array": lambda obs: to_bytes(make_frame(obs).write_parquet),
    "Parquet list": lambda obs: to_bytes(make_frame(obs, True).write_parquet),
    "Arrow file": lambda obs: to_bytes(make_frame(obs, True).write_ipc, compression="zstd"),
    "Arrow stream": lambda obs: to_bytes(make_frame(obs, True).write_ipc_stream, compression="lz4"),
    "LZ4 cells": pack_rows,
    "LZ4 cells of undeclared size": lambda obs: pack_rows(obs, store_size=False),
    "pickle": lambda obs: pickle.dumps({"obs": [obs[0]] * len(obs), **SCALARS}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_arrays_over_the_cgroup_limit_are_refused(tmp_path, cgroup_limit, monkeypatch, name):
    def limit_frames(read):
        def read_small_frame(*arguments, **options):
            if (frame := read(*arguments, **options)).estimated_size() > MEMORY_LIMIT // 2:
                pytest.fail("polars decoded the column, which tracemalloc does not see")
            return frame

        return read_small_frame

    content = WRITERS[name](np.zeros(OVERSIZED, np.float32))
    monkeypatch.setattr(pl.LazyFrame, "collect", limit_frames(pl.LazyFrame.collect))
    monkeypatch.setattr(pl, "read_ipc_stream", limit_frames(pl.read_ipc_stream))
    assert_refused_before_allocating(tmp_path, content, "cgroup limit")
    assert load(tmp_path, WRITERS[name](np.ones((8, 3), np.float32))).steps == 8


@pytest.mark.parametrize("name", ["HDF5", "NPZ", "Parquet array", "Arrow file"])
def test_blank_frames_within_the_limit_are_read(tmp_path, cgroup_limit, name):
    frames = np.zeros((8, 600, 600), np.uint8)
    assert load(tmp_path, WRITERS[name](frames)).observations.size == frames.size


def test_a_dictionary_encoded_string_counts_for_each_row(tmp_path, cgroup_limit, monkeypatch):
    monkeypatch.setattr(columnar, "read_table", lambda *_: pytest.fail("the text was parsed"))
    frame = pl.DataFrame(SCALARS).with_columns(obs=pl.lit("0 " * 2**19))
    assert_refused_before_allocating(tmp_path, to_bytes(frame.write_parquet), "cgroup limit")


def test_an_unused_parquet_column_does_not_count(tmp_path, cgroup_limit):
    unused = pl.Series("debug", np.zeros(OVERSIZED, np.float32)).arr.to_list()
    frame = make_frame(np.ones((8, 3)), True).with_columns(unused)
    assert load(tmp_path, to_bytes(frame.write_parquet)).steps == 8


@pytest.mark.parametrize("chunks", [None, (1, 2**10)])
def test_hdf5_fill_values_are_refused_below_the_memory_limit(tmp_path, chunks):
    content = to_bytes(write_hdf5, shape=(8, 2**22), dtype="f4", fillvalue=1, chunks=chunks)
    assert_refused_before_allocating(tmp_path, content, "fill values")


def test_hdf5_sparse_rewards_with_unwritten_chunks_are_read(tmp_path):
    with h5py.File(tmp_path / "log", "w") as file:
        file.update(obs=np.arange(8.0), action=SCALARS["action"], done=SCALARS["done"])
        file.create_dataset("reward", (8,), "f4", chunks=(1,))[7] = 1
    assert load_episodes(tmp_path / "log").returns.tolist() == [1]


@pytest.mark.parametrize(
    ("declared_bytes", "cause"), [(7_500_000_000, "LZ4 cell that decompresses"), (100, "damaged")]
)
def test_an_lz4_cell_is_never_decompressed_past_its_declared_size(tmp_path, declared_bytes, cause):
    header = lz4.frame.LZ4FrameCompressor().begin(declared_bytes)
    frame = header + lz4.frame.compress(bytes(4 * MEMORY_LIMIT))[len(header) :]
    assert_refused_before_allocating(tmp_path, make_packed_csv([frame]), cause)


def test_a_pickle_cannot_copy_one_object_without_limit(tmp_path, cgroup_limit):
    class Copy:
        def __reduce__(self):
            return deque, (items,)

    items = [None] * 2**12
    content = pickle.dumps([Copy() for _ in range(2**10)])
    assert_refused_before_allocating(tmp_path, content, "cgroup limit")


@pytest.mark.parametrize(("shape", "cause"), [((-1,), "has the shape"), ((2**19,), "cgroup limit")])
def test_dqn_replay_terminals_are_limited(tmp_path, cgroup_limit, shape, cause):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    files = {
        "$store$_terminal": to_bytes(np.lib.format.write_array_header_1_0, header) + b"\1" * 2**19,
        "$store$_observation": b"",
        "add_count": to_bytes(np.save, np.array(0)),
    }
    for name, content in files.items():
        (tmp_path / f"{name}_ckpt.0.gz").write_bytes(gzip.compress(content))
    with pytest.raises(InputError, match=cause):
        load_episodes(tmp_path)


def test_declared_sizes_agree_with_pyarrow():
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"a": {"b": [0.0] * row}, "c": "x" * row, "d": row > 9} for row in range(64)]
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, file := io.BytesIO(), row_group_size=4, write_page_index=True)
    metadata = parquet.read_metadata(file).to_dict()
    assert list(parquet_footer.read_column_chunks(file)) == [
        (
            tuple(each["path_in_schema"].split(".")),
            each["num_values"],
            each["total_uncompressed_size"],
        )
        for group in metadata["row_groups"]
        for each in group["columns"]
    ]

    table = pa.table({"a": np.zeros(1000), "b": pa.array(np.zeros(1000)).dictionary_encode()})
    for create_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with create_writer(file := io.BytesIO(), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=200)
        assert arrow_messages.compute_decompressed_bytes(file) == table.nbytes


@pytest.mark.parametrize("swmr", [False, True])
def test_an_hdf5_lock_is_named(tmp_path, swmr):
    program = f"""
import h5py
with h5py.File("log", "w", libver="latest", locking=True) as file:
    if {swmr}:
        file.swmr_mode = True
    file.flush()
    input("open\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="locked by a process"):
            load_episodes(tmp_path / "log")
        writer.communicate(b"\n")
