"""CSV, JSON Lines and Parquet, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
from compression import zstd

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from logs import (
    ROWS,
    as_columnar,
    as_csv,
    as_json_lines,
    assert_is_play,
    keep,
    load,
    play,
    renamed,
    spread,
    steps_of,
)

from loopdt import InputError
from loopdt.data.readers import columnar, streams

USUAL = keep(ROWS, "episode", "step", "terminated", "truncated")
FLAT = spread(USUAL)
CLEAN = as_csv(FLAT)
HEADER, BODY = CLEAN.split("\n", 1)
LINES = as_json_lines(USUAL)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def changed(rows, **changes):
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in rows]


def with_cell(row, name, value, rows=FLAT):
    return [each | {name: value} if place == row else each for place, each in enumerate(rows)]


def words(yes, no):
    return changed(FLAT, terminated=[no, yes].__getitem__, truncated=[no, yes].__getitem__)


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("log.csv", content)
    return archive.getvalue()


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "decimal commas in quotes": as_csv(
        [{k: str(v).replace(".", ",") for k, v in r.items()} for r in FLAT]
    ),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "capitals": f"{HEADER.upper()}\n{BODY}",
    "words": f"{HEADER.replace('_', ' ').title().replace(',', ' ,')}\n{BODY}",
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,,,,,\n"),
    "title": f"State, action and reward by episode\n\nExported: 1/2/27,,\n{CLEAN}",
    "title with an odd quote": f'The 5" robot\n{CLEAN}',
    "title in Latin-1": "Résultats\n".encode("latin-1") + CLEAN.encode(),
    "sep line": f"sep=;\n{EUROPEAN}",
    "everything at once": "\ufeffLauf 3;;\r\n\r\n" + EUROPEAN.upper().replace("\n", "\r\n;;;\r\n"),
    "TRUE": as_csv(words("TRUE", "FALSE")),
    "yes or nothing": as_csv(words("Yes", "")),
    "whole numbers with points": as_csv(changed(FLAT, episode=float, action=float, step=float)),
    "all quoted": as_csv(FLAT, quoting=csv.QUOTE_ALL),
    "spaces after commas": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "reversed columns": as_csv([dict(reversed(row.items())) for row in FLAT]),
    "repeated header": CLEAN.replace("\n1,0,", f"\n\ufeff{HEADER.upper()}\n1,0,"),
    "an index and a note": as_csv([{"": n, **r, "note": 'a\n"b",'} for n, r in enumerate(FLAT)]),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "named episodes": as_csv(changed(FLAT, episode="run-{}".format)),
    "JSON cells": as_csv(USUAL),
    "JSON cells, spaced": as_csv(USUAL).replace(',"', ', "').replace(",obs", ", obs"),
    "NumPy cells": as_csv(changed(USUAL, obs=lambda x: np.array2string(np.array(x), 12))),
    "NumPy reprs": as_csv(changed(USUAL, obs=lambda x: repr(np.float32(x)))),
    "NumPy scalars": as_csv(changed(USUAL, obs=lambda x: str(list(np.float32(x))))),
    "tensors": as_csv(changed(USUAL, obs=lambda x: torch.tensor([x]), action=lambda a: [a])),
    "tuples": as_csv(changed(USUAL, obs=tuple)),
    "bare vectors": as_csv(changed(USUAL, obs=lambda x: " ".join(map(str, x)))),
    "vectors with decimal commas": as_csv(USUAL, delimiter=";").replace(".", ","),
    "tensors among numbers": as_csv(with_cell(4, "action", torch.tensor(FLAT[4]["action"]))),
    "a JSON title": f'{{"seed": 0}}\n{CLEAN}',
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(LINES.encode()),
    "zstd": zstd.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
    "JSON Lines": LINES,
    "JSON Lines from Windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n  \r\n"),
    "JSON Lines under a title": f"Run 3\n\n{LINES}",
    "JSON Lines in capitals": LINES.upper(),
    "JSON Lines with mixed types": as_json_lines(
        with_cell(3, "terminated", True, with_cell(2, "reward", str(USUAL[2]["reward"]), USUAL))
    ),
    "JSON Lines with TRUE": as_json_lines(words("TRUE", "FALSE")),
    "JSON Lines with NaN elsewhere": as_json_lines([row | {"loss": np.nan} for row in USUAL]),
    "JSON Lines with flags only where set": as_json_lines(
        [{k: v for k, v in row.items() if v or not k.endswith("ated")} for row in USUAL]
    ),
    "JSON Lines inside a key": as_json_lines([{"time": 1, "transition": row} for row in USUAL]),
    "JSON Lines with bare TRUE": as_json_lines(words(True, False)).replace("true", "TRUE"),
    "JSON Lines with a first record about the run": '{"episodes": 3, "actions": [0]}\n' + LINES,
    "JSON Lines, joined": "[INFO] start\n" + LINES.replace("\n", "\n# resumed\n\ufeff", 1),
    "JSON records, indented": "".join(json.dumps(row, indent=1) for row in USUAL),
    "JSON array": json.dumps(USUAL, indent=1),
    "JSON columns": json.dumps({name: [row[name] for row in USUAL] for name in USUAL[0]}),
    "Parquet": as_columnar(USUAL),
    "Parquet in gzip": gzip.compress(as_columnar(FLAT)),
    "Arrow": as_columnar(USUAL, "write_ipc"),
    "Arrow stream": as_columnar(USUAL, "write_ipc_stream"),
}


@pytest.fixture(params=[None, 150], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(streams, "_PIECE", request.param)
        monkeypatch.setattr(streams, "_PIECES", 1)


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_episodes(tmp_path, blocks, form):
    assert_is_play(load(tmp_path, SAVED[form]), ends=True)


@pytest.mark.parametrize(
    "pattern", ["{}{}", "{}.{}", "{}[{}]", "{} {}", "{}_feature_{}", "{}_{} (m)"]
)
def test_numbered_columns_are_put_in_numeric_order(tmp_path, pattern):
    rows = spread([row | {"obs": list(range(12))} for row in USUAL], pattern)
    rows = [dict(sorted(row.items())) for row in rows]
    assert load(tmp_path, as_csv(rows)).observations[0].tolist() == list(range(12))


@pytest.mark.parametrize(
    "names",
    [
        {"obs": "States", "action": "ACTS", "reward": "rews", "done": "Dones"},
        {"obs": "s", "action": "a", "reward": "r", "done": "d", "next_obs": "s'"},
        {"obs": "observation.state", "reward": "next.reward", "done": "next.done"},
        {"obs": "CurrentState", "next_obs": "NextState", "done": "isDone"},
        {"obs": "obs_t", "next_obs": "obs_tp1"},
        {"obs": "state", "next_obs": "state_"},
        {"next_obs": "new_obs"},
    ],
)
def test_the_usual_names_are_recognized(tmp_path, names):
    rows = keep(ROWS, "done", *names)
    assert_is_play(load(tmp_path, as_csv(renamed(rows, **names))), finals="next_obs" in names)


def test_unrelated_columns_stay_out(tmp_path):
    others = ["state_value", "obs_timestamp", "action_prob", "action_logp", "next_action", "d"]
    others += ["prev_reward", "episode_reward", "reward_to_go", "global_step", "q_0", "index"]
    others += ["obstacle", "statement", "observer_1"]
    episodes = load(tmp_path, as_csv([row | dict.fromkeys(others, 7) for row in FLAT]))
    assert_is_play(episodes)
    assert episodes.reading.ignored == others


def test_columns_with_a_next_twin_are_the_observation(tmp_path):
    rows = spread(keep(ROWS, "next_obs"))
    names = {f"{a}obs_{n}": f"{a}{x}" for a in ("", "next_") for n, x in enumerate("zyx")}
    episodes = load(tmp_path, as_csv([r | {"speed": 1} for r in renamed(rows, **names)]))
    assert_is_play(episodes, finals=True)
    assert [part.name for part in episodes.layout.parts] == ["z", "y", "x"]


def test_any_column_can_be_named_by_hand(cli, tmp_path):
    names = {"obs_0": "x", "obs_1": "v1", "obs_2": "v2", "reward": "Score", "episode": "game"}
    rows = [row | {"reward": 0} for row in renamed(spread(keep(ROWS, "episode")), **names)]
    columns = {"observation": ["x", "v*"], "reward": "score", "episode": "game"}
    episodes = load(tmp_path, as_csv(rows), columns=columns)
    assert_is_play(episodes)
    flags = ["--column=observation=x,v*", "--column=reward=score", "--column=episode=game"]
    assert cli("inspect", "log", *flags, "--json").json()["fingerprint"] == episodes.fingerprint


def test_the_kind_of_action_follows_the_values(tmp_path):
    def space(change, save=as_csv, **options):
        return load(tmp_path, save(changed(USUAL, action=change)), **options).action_space

    assert space(lambda a: a - 1) == Discrete(3, start=-1)
    assert space(lambda a: a / 2) == Box(0, 1)
    assert space(int, actions="continuous") == Box(0, 2)
    assert space(lambda a: [a, a > 0]) == MultiDiscrete([3, 2])
    assert space(float, as_columnar) == Box(0, 2)  # Parquet has types


@pytest.mark.parametrize("save", [as_csv, as_json_lines, as_columnar])
def test_named_actions_are_numbered_as_listed_or_else_alphabetically(tmp_path, blocks, save):
    rows = changed(USUAL, action=["up", "none", "Down"].__getitem__)
    content = save(with_cell(9, "action", " UP", rows) if rows[9]["action"] == "up" else rows)
    episodes = load(tmp_path, content)
    assert episodes.action_names == ("Down", "none", "up")
    assert episodes.actions.tolist() == [2 - row["action"] for row in USUAL]
    assert_is_play(load(tmp_path, content, action_names=["up", "none", "down"]))
    with pytest.raises(InputError, match="'Down', which is none of 'up', 'none'"):
        load(tmp_path, content, action_names=["up", "none"])


@pytest.mark.parametrize("save", [as_json_lines, as_columnar])
def test_nested_observations_keep_their_names(tmp_path, save):
    rows = changed(USUAL, obs=lambda x: {"tail": x[1:], "head": {"x": x[0]}})
    episodes = load(tmp_path, save(rows))
    assert_is_play(episodes)
    assert str(episodes.layout) == "head/x (shape (1,)), tail (shape (2,))"


def test_a_comma_that_has_two_readings_needs_the_option(tmp_path):
    content = 'obs,action,reward,done\n"3,4",0,1,0\n"5,6",1,2,1\n'
    with pytest.raises(InputError, match=r"Row 2, column 'obs', holds '3,4'.*--decimal"):
        load(tmp_path, content)
    assert load(tmp_path, content, decimal="point").observations[0].tolist() == [3, 4]
    assert load(tmp_path, content, decimal="comma").observations[0] == np.float32(3.4)


def cut_gzip():
    return gzip.compress(as_csv(spread(steps_of(play([50] * 9)))).encode())[:-500]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (as_csv(with_cell(8, "obs_1", "")), "NaN at row 10, column 'obs_1'"),
        (as_csv(with_cell(8, "obs_1", "1e99")), "inf at row 10, column 'obs_1'"),
        (as_csv(with_cell(8, "reward", "#N/A")), "Row 10, column 'reward', holds '#N/A'"),
        (as_csv(with_cell(8, "reward", "n/a")), "NaN at row 10, column 'reward'"),
        (as_csv(with_cell(3, "action", "")), "NaN at row 5, column 'action'"),
        (as_csv(with_cell(8, "action", "left")), "Row 10, column 'action', holds 'left'"),
        (as_csv(with_cell(0, "action", "about 1")), "Row 3, column 'action', holds '1', but"),
        (as_csv(with_cell(8, "terminated", 2)), "2 at row 10, column 'terminated'"),
        (as_csv(with_cell(8, "episode", "")), "Row 10, column 'episode'"),
        (as_csv(with_cell(8, "obs_0", "1,234.5")), "no thousands marks"),
        (as_csv(with_cell(8, "obs", [1, 2], USUAL)), "Row 10, column 'obs'.* 2 numbers"),
        (as_csv(with_cell(8, "obs", "[1 2 3", USUAL)), "Row 10, column 'obs'.* cut short"),
        (as_csv(with_cell(8, "obs", "[1 ... 3]", USUAL)), "NumPy left numbers out"),
        (as_csv(changed(USUAL, reward=lambda r: [r, r])), "one number per step"),
        (as_csv(USUAL).replace('"', ""), "Row 2 has 9 cells, but the header has 7"),
        (as_csv(USUAL).rpartition("]")[0], "Row 12 has a quote"),
        ("Title\n\n" + as_csv(with_cell(8, "obs_1", "x")), "Row 12, column 'obs_1'"),
        (
            EUROPEAN + "3;0;1.234;0;0;0;0;1;0\n",
            "'1.234', which is not a number with a decimal comma",
        ),
        (CLEAN[:-5], "Row 12 has 7 cells"),
        (CLEAN.replace("\n2,2,", "\n2,"), "Row 10 has 8 cells"),
        (CLEAN.replace("\n2,2,", "\n2,2,2,"), "Row 10 has 10 cells"),
        (CLEAN + HEADER.replace("obs_0,obs_1", "obs_1,obs_0"), "Row 13, column 'obs_0'"),
        (as_csv([{"time": "12:00"} | row for row in FLAT]) + "12:", "Row 13 has 1 cells"),
        (HEADER, "no rows"),
        (BODY, "no header"),
        ("\n \n", "empty"),
        (CLEAN.encode("utf-16"), "Save a table as CSV UTF-8"),
        (CLEAN.replace("step", "rewards"), r"\['rewards'\] or \['reward'\]"),
        (CLEAN.replace("step", "reward"), "could be"),
        (CLEAN.replace("step", "state_0"), r"\['state_0'\] or \['obs_0', 'obs_1', 'obs_2'\]"),
        (CLEAN.replace("step", "prev_obs"), "taken on 'prev_obs' or on 'obs_0'"),
        (CLEAN.replace("obs_0,obs_1,obs_2", "obs_x,obs_y,obs_time"), r"\['obs_x', 'obs_y'\] or"),
        (CLEAN.replace("obs_", "x"), "Those left are 'x0', 'x1', 'x2'. Name it with --column obs"),
        (LINES[:-20], "Line 11 is not JSON"),
        (LINES + "3\n", "Line 12 is not a JSON object"),
        (as_json_lines(with_cell(8, "obs", [1, None, 2], USUAL)), "NaN at line 9, column 'obs'"),
        (as_columnar(with_cell(8, "obs", [1.0], USUAL)), "Row 9, column 'obs'.* 1 numbers"),
        (as_columnar(USUAL)[:-30], "is damaged"),
        (cut_gzip(), "is damaged"),
        (zstd.compress(CLEAN.encode())[:-9], "is damaged"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value)[:30] if isinstance(value, str) else "bytes",
)
def test_an_error_names_the_file_the_place_and_the_cause(tmp_path, blocks, content, cause):
    with pytest.raises(InputError, match=f"log.*{cause}"):
        load(tmp_path, content)


def test_a_name_after_numbered_actions_is_refused_wherever_a_block_ends(tmp_path, blocks):
    rows = [{"obs_0": n, "obs_1": 1, "action": 0, "reward": 1, "done": 1} for n in range(30)]
    for first in range(1, 30):
        content = as_csv(rows[:first] + [row | {"action": "up"} for row in rows[first:]])
        with pytest.raises(InputError, match=r"not a number"):
            load(tmp_path, content)


def test_the_decimal_mark_may_first_show_late_in_the_file(tmp_path, blocks):
    rows = [{"obs_0": n, "obs_1": 1, "action": 0, "reward": 1, "done": 1} for n in range(200)]
    for separator, half in (";", "0.5"), (";", "0,5"), ("\t", "0,5"):
        content = as_csv(with_cell(190, "reward", half, rows), delimiter=separator)
        assert load(tmp_path, content).rewards.sum() == 199.5


@pytest.mark.parametrize(
    ("record", "observation"),
    [
        ({"state": {"features": [3, 4], "speed": 5}}, [3, 4, 5]),
        ({"obs": {"1": 3, "2": 4, "speed": 5}}, [3, 4, 5]),
        ({"s": 3, "v": 4, "a": 5, "next_s": 0, "next_v": 0, "next_a": 0}, [3, 4, 5]),
        ({"x": 3, "time": 1, "next_x": 0, "next_time": 2}, [3]),
        ({"s0": 3, "s1": 4, "feature_importance": 1}, [3, 4]),
        ({"old_state": 3, "new_state": 4}, [3]),
    ],
)
def test_no_part_of_an_observation_is_lost_to_its_name(tmp_path, record, observation):
    content = as_json_lines([record | {"action": 0, "reward": 1, "done": 1}] * 2)
    assert load(tmp_path, content).observations[0].tolist() == observation


@pytest.mark.parametrize(
    "record",
    [
        {"obs": [1, 2], "action": {"id": 1, "speed": 0.5}},
        {"obs": [1, 2], "state": {"epsilon": 0.1}, "action": 0},
        {"s0": 1, "s1": 2, "state": 1, "action": 0},
        {"obs_0": 1, "obs2_0": 2, "action": 0},
        {"obs": {"x": 1, "timestamp": 2}, "action": 0},
    ],
)
def test_rival_columns_are_named_and_none_is_picked(tmp_path, record):
    with pytest.raises(InputError, match="could be"):
        load(tmp_path, as_json_lines([record | {"reward": 1, "done": 1}] * 2))


def test_the_next_observation_under_another_name_does_not_join_the_observation(tmp_path):
    rows = renamed(keep(steps_of(play([9] * 4)), "next_obs", "done"), obs="obs1", next_obs="obs2")
    with pytest.raises(InputError, match="'obs1', 'obs2' repeat others a row later"):
        load(tmp_path, as_csv(rows))


def test_whole_numbers_and_empty_cells_may_fall_in_different_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_BLOCK_ROWS", 2)
    final = USUAL[3] | {"step": 4, "action": None, "reward": None, "terminated": None}
    assert_is_play(load(tmp_path, as_columnar([*USUAL[:4], final, *USUAL[4:]])), ends=True)
