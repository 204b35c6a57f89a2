"""Hostile, oversized and randomly damaged files."""

import gzip
import io
import json
import os
import pickle
import zipfile
from contextlib import suppress

import h5py
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import PLAY, ROWS, as_csv, as_json_lines, assert_is_play, keep, load, play, steps_of

from loopdt import InputError
from loopdt.data.readers import pickles, streams
from loopdt.data.readers.cell_error import CellError
from loopdt.data.readers.cells import Cells
from loopdt.data.readers.vocabulary import Role


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_hostile_pickle_runs_nothing(tmp_path, protocol):
    mark = str(tmp_path / "ran")
    calls = (os.mkdir, (mark,)), (exec, (f"open({mark!r}, 'w')",)), (np.savetxt, (mark, [1]))
    for call in calls:
        with pytest.raises(InputError, match="can run code"):
            load(tmp_path, pickle.dumps([PLAY[0] | {"infos": Calls(*call)}], protocol))
    assert not (tmp_path / "ran").exists()


def test_numpy_is_never_given_a_pickles_bytes_as_pointers(tmp_path):
    forged = Calls(np.ndarray, ((2,), np.dtype(object), b"\x41" * 16))
    with pytest.raises(InputError):
        load(tmp_path, pickle.dumps([PLAY[1] | {"rewards": forged}]))


def doubled(times):
    nest = [0.0]
    for _ in range(times):
        nest = [nest, nest]
    return nest


def claims_a_petabyte():
    header, content = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**48,)}
    )
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("obs", "action", "reward"):
            archive.writestr(f"{name}.npy", header.getvalue())
    return content.getvalue()


def hdf5_with(add):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(actions=[0], rewards=[0], done=[1])
        add(file)
    return content.getvalue()


def loop():
    nest = []
    nest.append(nest)
    return nest


PAST_A_LIMIT = {
    "shared lists": (lambda: pickle.dumps({"rewards": doubled(30)}), "500 times its size"),
    "a list inside itself": (lambda: pickle.dumps(loop()), "32 levels"),
    "a deep pickle": (lambda: b"\x80\x02" + b"]" * 10**4 + b"a" * (10**4 - 1) + b".", "32 levels"),
    "a memo index": (lambda: b"\x80\x02]r\xff\xff\xff\x7f.", "damaged"),
    "a length": (lambda: b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".", "damaged"),
    "deep JSON": (lambda: '{"obs": ' + "[" * 10**5 + "]" * 10**5 + "}", "32 levels"),
    "an NPZ header": (claims_a_petabyte, "damaged"),
    "a sparse array": (
        lambda: hdf5_with(lambda file: file.create_dataset("obs", (2**48,), "f", chunks=(8,))),
        "half of this machine's memory",
    ),
    "a link": (
        lambda: hdf5_with(lambda file: file.update(obs=h5py.ExternalLink("other.h5", "obs"))),
        "is a link",
    ),
    "outside storage": (
        lambda: hdf5_with(lambda f: f.create_dataset("obs", (1,), "u1", external="other.bin")),
        "is a link",
    ),
    "columns": (lambda: "obs," * 100_001 + "\n1\n", "100,000 columns"),
    "expansion": (lambda: gzip.compress(b"\x80\x05" + b"N" * 2**27), "500 times its size"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    make, cause = PAST_A_LIMIT[name]
    with pytest.raises(InputError, match=cause):
        load(tmp_path, make())


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE", 2**20)
    with pytest.raises(InputError, match="line of over 1 MB"):
        load(tmp_path, "obs" * 2**20)


def test_names_from_a_file_cannot_drive_the_terminal(cli, tmp_path):
    load(tmp_path, as_csv([row | {"\x1b[2J{steps}": 0} for row in keep(ROWS, "done")]))
    assert r"\x1b[2J{steps}" in cli("inspect", "log").out


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)
SPELLINGS = [
    json.dumps,
    lambda row: str(tuple(row)),
    lambda row: str(list(np.float32(row))),
    lambda row: np.array2string(np.float32(row), floatmode="unique", max_line_width=30),
    lambda row: np.array_repr(np.float64(row), precision=60),
]


@given(st.data(), st.integers(1, 6), st.sampled_from(SPELLINGS))
def test_a_vector_survives_any_way_of_printing_it(data, size, spell):
    rows = data.draw(st.lists(st.lists(numbers, min_size=size, max_size=size), min_size=1))
    read = Cells().read(pl.Series(map(spell, rows)), Role.OBSERVATION, lone=True)
    np.testing.assert_array_equal(read, np.float32(rows))


@settings(max_examples=300)
@given(
    st.lists(st.none() | st.text('01.,;-e []()"naTRUE\n', max_size=9), min_size=1, max_size=4),
    st.sampled_from([Role.OBSERVATION, Role.ACTION, Role.REWARD, Role.EPISODE]),
    st.booleans(),
)
def test_any_cells_give_a_row_each_or_name_the_bad_one(cells, role, comma):
    try:
        rows = len(Cells(decimal_comma=comma).read(pl.Series(cells, dtype=pl.String), role, True))
    except CellError as error:
        rows = len(cells) if cells[error.row] is not None else None
    assert rows == len(cells)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.sets(st.sampled_from(["episode", "step", "done", "is_first", "next_obs"]), min_size=1),
    st.sampled_from([as_csv, as_json_lines, pickle.dumps]),
    st.randoms(),
)
def test_any_episodes_come_back_from_any_columns_that_divide_them(
    scratch, lengths, names, save, random
):
    episodes = play([*lengths, 2 + len(lengths)])
    rows = keep(steps_of(episodes), *names)
    if {"episode", "step"} <= names:
        random.shuffle(rows)
    loaded = load(scratch, save(rows))
    if {"episode", "step"} <= names:  # ids that never alternate keep the file's order
        assert sorted(loaded.returns) == sorted(each["rewards"].sum() for each in episodes)
    else:
        assert_is_play(loaded, episodes)


small = st.sampled_from([0, 1, 0, 1, 2, None])
OPTIONAL = ["episode", "step", "done", "terminated", "truncated", "is_first", "next_obs", "env_id"]


@settings(max_examples=400)
@given(st.data(), st.sets(st.sampled_from(OPTIONAL)), st.sampled_from([as_csv, pickle.dumps]))
def test_any_rows_give_sound_episodes_or_a_clear_refusal(scratch, data, names, save):
    row = st.fixed_dictionaries(dict.fromkeys(["obs", "action", "reward", *sorted(names)], small))
    rows = data.draw(st.lists(row, min_size=1, max_size=6))
    try:
        episodes = load(scratch, save(rows))
    except InputError as error:
        if "is damaged" in str(error):  # which is how a fault of ours would surface
            raise
        return
    assert (episodes.lengths > 0).all()
    assert len(episodes.terminated) == len(episodes)
    assert episodes.offsets[-1] == len(episodes.observations) == len(episodes.actions)
    assert episodes.steps == sum(row["action"] is not None for row in rows)
    assert episodes.returns.sum() == sum(row["reward"] or 0 for row in rows)


@settings(max_examples=300)
@given(st.sampled_from([as_csv, as_json_lines, pickle.dumps]), st.data())
def test_random_damage_never_gives_a_traceback(scratch, save, data):
    content = save(PLAY if save is pickle.dumps else ROWS)
    content = bytearray(content.encode() if isinstance(content, str) else content)
    place = data.draw(st.integers(0, len(content) - 1))
    content[place : place + data.draw(st.integers(0, 30))] = data.draw(st.binary(max_size=3))
    with suppress(InputError):
        assert 0 < load(scratch, content).steps <= len(ROWS)


@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    ),
    st.sampled_from(["<f2", ">f8", "u1", "<i8", "?", "<U3"]),
    st.permutations(range(3)),
    st.integers(0, 5),
)
def test_the_unpickler_agrees_with_pickle(plain, dtype, axes, protocol):
    array = np.arange(24).astype(dtype).reshape(2, 3, 4).transpose(axes)
    loaded = pickles.load(pickle.dumps([plain, array, array[1, 1, 1]], protocol))
    assert (loaded[0], loaded[2]) == (plain, array[1, 1, 1])
    np.testing.assert_array_equal(loaded[1], array)
