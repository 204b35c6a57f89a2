"""How rows become episodes, whatever file they came in."""

import base64
import io
import json
import pickle

import gymnasium
import h5py
import lz4.frame
import numpy as np
import pytest
from logs import (
    PLAY,
    ROWS,
    as_columnar,
    as_csv,
    as_json_lines,
    assert_is_play,
    keep,
    load,
    play,
    steps_of,
)

from loopdt import InputError


def columns(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def npz(arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def hdf5(arrays):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(arrays)
    return content.getvalue()


def interleaved(rows):
    return sorted(rows, key=lambda row: (row["step"], row["episode"]))


def shuffled(rows):
    return [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]


def with_final_rows(*names, late=(), empty=None):
    """T + 1 rows per episode. The `late` columns stand beside the observation that they led to."""
    rows = []
    for number in range(len(PLAY)):
        steps = [row for row in ROWS if row["episode"] == number]
        final = dict.fromkeys(steps[0], empty) | {"obs": steps[-1]["next_obs"], "episode": number}
        own = [*steps, final]
        rows += [row | {name: own[n - 1][name] for name in late} for n, row in enumerate(own)]
    return keep(rows, *names)


CONTAINERS = {
    "CSV": as_csv,
    "JSON Lines": as_json_lines,
    "Parquet": as_columnar,
    "NPZ": lambda rows: npz(columns(rows)),
    "HDF5": lambda rows: hdf5(columns(rows)),
    "pickled columns": lambda rows: pickle.dumps(columns(rows)),
    "pickled rows": pickle.dumps,
}
DIVIDED = {
    "ids": keep(ROWS, "episode"),
    "done": keep(ROWS, "done"),
    "two flags": keep(ROWS, "terminated", "truncated"),
    "done and terminated": keep(ROWS, "terminated", "done"),
    "start flags": keep(ROWS, "is_first"),
    "a counter": keep(ROWS, "step"),
    "a counter from 1": keep([row | {"step": row["step"] + 1} for row in ROWS], "step"),
    "a running counter and done": keep(
        [r | {"step": n} for n, r in enumerate(ROWS)], "step", "done"
    ),
    "breaks": keep(ROWS, "next_obs"),
    "terminations and breaks": keep(ROWS, "terminated", "next_obs"),
    "everything": ROWS,
    "ids beside each episode's length": [
        row | {"steps": len(PLAY[row["episode"]]["actions"])} for row in keep(ROWS, "episode")
    ],
    "ids beside a coarse clock": [
        row | {"t": n // 3 + 0.5} for n, row in enumerate(keep(ROWS, "episode"))
    ],
    "shuffled": keep(shuffled(ROWS), "episode", "step"),
    "interleaved": keep(interleaved(ROWS), "episode"),
    "streams": keep([r | {"env_id": r["episode"]} for r in interleaved(ROWS)], "env_id", "done"),
    "one id for two episodes": keep(
        [r | {"episode": r["episode"] // 2} for r in ROWS], "episode", "step", "done"
    ),
    "a flag on the last two rows": keep(
        [row | {"done": row["done"] or ROWS[n + 1]["done"]} for n, row in enumerate(ROWS)],
        "episode",
        "done",
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("rule", DIVIDED)
def test_each_rule_divides_each_container(tmp_path, container, rule):
    rows = DIVIDED[rule]
    episodes = load(tmp_path, CONTAINERS[container](rows))
    assert_is_play(episodes, ends="terminated" in rows[0], finals="next_obs" in rows[0])


@pytest.mark.parametrize("container", ["CSV", "JSON Lines", "Parquet", "pickled rows"])
@pytest.mark.parametrize(
    ("names", "late"),
    [
        (["episode", "step"], []),
        (["episode", "terminated"], []),
        (["done"], []),
        ([], []),
        (["episode", "terminated"], ["reward", "terminated"]),
        (["done"], ["reward", "done"]),
        (["episode"], ["action", "reward"]),
        (["done"], ["action", "reward", "done"]),
    ],
)
def test_a_row_may_hold_only_an_observation(tmp_path, container, names, late):
    episodes = load(tmp_path, CONTAINERS[container](with_final_rows(*names, late=late)))
    assert_is_play(episodes, ends="terminated" in names, finals=True)


@pytest.mark.parametrize("late", [[], ["reward"], ["action", "reward"]])
def test_zeros_stand_for_empty_in_the_logs_of_rlds_and_dreamer(tmp_path, late):
    rows = with_final_rows("is_first", late=late, empty=0)
    assert_is_play(load(tmp_path, npz(columns(rows))), finals=True)


def flat(*names):
    return {name: np.concatenate([episode[name] for episode in PLAY]) for name in names}


def padded(name, width):
    pads = [[(0, width - len(each[name]))] + [(0, 0)] * (each[name].ndim - 1) for each in PLAY]
    return np.array([np.pad(each[name], pad) for each, pad in zip(PLAY, pads, strict=True)])


def ragged(name):
    return np.array([episode[name] for episode in PLAY], object)


def packed(array):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(array))).decode()


STEPS = flat("observations", "actions", "rewards")
LISTS = [{name: np.asarray(value).tolist() for name, value in each.items()} for each in PLAY]
TERMINATED = [episode["terminated"] for episode in PLAY]
GROUPED = {
    "split indices": npz(STEPS | {"indices": [4, 6], "terminal": TERMINATED}),
    "starts": npz(STEPS | {"index": [0, 4, 6], "terminal": TERMINATED}),
    "ends": hdf5(STEPS | {"episode_ends": [4, 6, 11], "terminal": TERMINATED}),
    "last rows": hdf5(STEPS | {"episode_ends": [3, 5, 10], "terminal": TERMINATED}),
    "lengths": npz(STEPS | {"traj_lengths": [4, 2, 5], "terminal": TERMINATED}),
    "flags": npz(STEPS | {name: columns(ROWS)[name] for name in ("terminated", "truncated")}),
    "arrays of arrays": npz({name: ragged(name) for name in STEPS} | {"terminal": TERMINATED}),
    "padded": npz(
        {name: padded(name, 6 + (name == "observations")) for name in STEPS}
        | {"lengths": [4, 2, 5], "terminal": TERMINATED}
    ),
    "groups": hdf5(
        {f"data/demo_{9 + n}/{name}": each[name] for n, each in enumerate(PLAY) for name in each}
    ),
    "numbered keys": hdf5(
        {f"{name}_{9 + n}": each[name] for n, each in enumerate(PLAY) for name in each}
    ),
    **{f"protocol {protocol}": pickle.dumps(PLAY, protocol) for protocol in range(6)},
    "a pickle in NPZ": npz({"trajectories": np.array(PLAY)}),
    "Fortran order": pickle.dumps(
        [each | {"observations": np.asfortranarray(each["observations"])} for each in PLAY], 5
    ),
    "a line per episode": as_json_lines(LISTS),
    "packed observations": as_json_lines(
        [
            lists | {"observations": packed(each["observations"])}
            for lists, each in zip(LISTS, PLAY, strict=True)
        ]
    ),
    "a JSON document": json.dumps({"seed": 0, "episodes": LISTS}),
    "a list beside a seed": npz({"episodes": np.array(PLAY), "seed": 0}),
    "a row per episode": as_columnar(LISTS),
}


@pytest.mark.parametrize("form", GROUPED)
def test_episodes_with_a_final_observation_keep_their_alignment(tmp_path, form):
    assert_is_play(load(tmp_path, GROUPED[form]), ends=True, finals=True)


def test_some_episodes_may_lack_their_final_observation(tmp_path):
    mixed = [PLAY[0] | {"observations": PLAY[0]["observations"][:-1]}, *PLAY[1:]]
    episodes = load(tmp_path, pickle.dumps(mixed))
    assert_is_play(episodes, ends=True)
    assert episodes.final_observations is None


def test_lists_of_steps_and_batches_that_ignore_the_episodes(tmp_path):
    lists = [keep([row for row in ROWS if row["episode"] == number]) for number in range(3)]
    assert_is_play(load(tmp_path, pickle.dumps(lists)))
    for size in (1, 3):
        batches = [columns(keep(ROWS[n : n + size], "episode")) for n in range(0, 11, size)]
        lines = [
            {name: packed(a) if name == "obs" else a.tolist() for name, a in batch.items()}
            for batch in batches
        ]
        assert_is_play(load(tmp_path, as_json_lines(lines)))


def test_the_axes_of_a_vector_environments_arrays_are_told_apart(tmp_path):
    even = play([3, 3, 3, 3])
    arrays = columns(keep(steps_of(even), "next_obs", "done"))
    by_episode = {name: array.reshape(4, 3, *array.shape[1:]) for name, array in arrays.items()}
    assert_is_play(load(tmp_path, npz(by_episode)), even)
    by_time = {n: a.reshape(2, 6, *a.shape[1:]).swapaxes(0, 1) for n, a in arrays.items()}
    assert_is_play(load(tmp_path, npz(by_time)), even)
    del by_time["next_obs"]
    with pytest.raises(InputError, match=r"\(episodes, steps\) or \(steps, environments\)"):
        load(tmp_path, npz(by_time))


@pytest.mark.parametrize("container", ["CSV", "pickled rows"])
@pytest.mark.parametrize("late", [[], ["action", "reward"]])
@pytest.mark.parametrize("nothing", ["None", "null", "-", -1])
def test_a_placeholder_is_no_action(tmp_path, container, late, nothing):
    names = [0, 1, 2] if nothing == -1 else ["a", "b", "c"]
    rows = [
        row
        | {"action": nothing if row["action"] is None else names[row["action"]]}
        | {"reward": row["reward"] or 0}
        for row in with_final_rows("episode", late=late)
    ]
    assert_is_play(load(tmp_path, CONTAINERS[container](rows)), finals=True)


def test_episodes_may_be_keyed_by_any_names(tmp_path):
    four = play([3, 1, 2, 4])
    assert_is_play(load(tmp_path, pickle.dumps(dict(zip("zyxw", four, strict=True)))), four)


def test_one_empty_first_row_shifts_nothing(tmp_path):
    rows = keep([ROWS[0] | {"action": None, "reward": None}, *ROWS[1:]], "episode")
    with pytest.raises(InputError, match="NaN at row 2, column 'action'"):
        load(tmp_path, as_csv(rows))


def test_a_policy_that_always_opens_with_action_0_is_not_taken_for_dreamers_zeros(tmp_path):
    sparse = [
        each | {"actions": np.int64([0, 1, 0, 2]), "rewards": np.float32([0, 0, 0, 1])}
        for each in play([4, 4, 4])
    ]
    assert_is_play(load(tmp_path, as_csv(keep(steps_of(sparse), "is_first"))), sparse)


def test_an_action_may_really_be_called_none(tmp_path):
    rows = [r | {"action": ["Left", "None", "Right"][r["action"]]} for r in keep(ROWS, "done")]
    assert_is_play(load(tmp_path, as_csv(rows)))


def test_an_empty_next_observation_ends_an_episode(tmp_path):
    rows = [row | {"next_obs": None} if row["done"] else row for row in ROWS]
    assert_is_play(load(tmp_path, as_csv(keep(rows, "next_obs"))))


def test_a_vector_environments_reset_steps_are_left_out(tmp_path):
    envs, rows = gymnasium.make_vec("CartPole-v1", 2), []
    observations, _ = envs.reset(seed=0)
    for _ in range(60):
        following, rewards, terminated, _, _ = envs.step(np.ones(2, int))
        steps = enumerate(zip(observations, rewards, terminated, strict=True))
        rows += [
            {"env": n, "obs": o, "action": 1, "reward": r, "done": d} for n, (o, r, d) in steps
        ]
        observations = following
    episodes = load(tmp_path, pickle.dumps(rows))
    assert (episodes.rewards == 1).all()
    assert abs(episodes.observations[episodes.offsets[:-1]]).max() <= 0.05


def test_a_mask_or_a_table_of_records_is_understood(tmp_path):
    arrays = {name: padded(name, 6 + (name == "observations")) for name in STEPS}
    assert_is_play(load(tmp_path, npz(arrays | {"mask": arrays["rewards"] > 0})))
    flat = columns(keep(ROWS, "done"))
    kinds = [(name, array.dtype, array.shape[1:]) for name, array in flat.items()]
    records = np.rec.fromarrays(list(flat.values()), dtype=kinds)
    for save in (npz, hdf5):
        assert_is_play(load(tmp_path, save({"steps": records, "seed": 0})))


def test_the_unfilled_end_of_a_buffer_is_no_episode(tmp_path):
    arrays = columns(keep(ROWS, "done"))
    arrays = {name: np.concatenate([array, np.zeros_like(array)]) for name, array in arrays.items()}
    assert_is_play(load(tmp_path, npz(arrays)))


@pytest.mark.parametrize("names", [["done"], ["episode", "done"], ["episode", "terminated"]])
def test_an_episode_that_the_log_stopped_in_is_unfinished(tmp_path, names):
    assert load(tmp_path, as_csv(keep(ROWS[:-1], *names))).unfinished.tolist() == [0, 0, 1]


def test_without_flags_only_a_short_last_episode_among_equal_ones_is_unfinished(tmp_path):
    for lengths, unfinished in ([5, 5, 2], 1), ([5, 4, 2], 0), ([5, 5, 5], 0):
        episodes = load(tmp_path, as_csv(keep(steps_of(play(lengths)), "episode")))
        assert episodes.unfinished.sum() == unfinished


def test_a_step_limit_divides_a_log_that_nothing_else_does(tmp_path):
    assert load(tmp_path, as_csv(keep(ROWS)), step_limit=5).lengths.tolist() == [5, 5, 1]


@pytest.mark.parametrize(
    ("rows", "cause", "fix"),
    [
        (keep(ROWS), "Nothing in it divides", None),
        (
            keep(ROWS[:8] + ROWS[9:], "episode", "step"),
            "row 10, 'step' jumps from step 1 to 3",
            "step",
        ),
        (
            keep(ROWS[:9] + ROWS[8:], "episode", "step"),
            "row 11, 'step' goes from step 2 to 2",
            "step",
        ),
        (keep(interleaved(ROWS), "step", "done"), "several episodes are mixed", "step"),
        (keep(shuffled(ROWS), "next_obs", "done"), "shuffled", "next_observation"),
        (keep([r | {"episode": 0} for r in ROWS], "episode", "done"), "row 5, 'done' ends", "done"),
        (keep([r | {"episode": r["episode"] % 2} for r in ROWS], "episode"), "comes back", None),
    ],
)
def test_rows_with_two_readings_are_refused_with_the_way_out(tmp_path, rows, cause, fix):
    with pytest.raises(InputError, match=cause) as refusal:
        load(tmp_path, as_csv(rows))
    if fix:
        assert f"--column {fix}=" in str(refusal.value)
        assert load(tmp_path, as_csv(rows), columns={fix: None}).steps == len(rows)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npz(STEPS | {"indices": [6, 4]}), "'indices' does not divide the 11 steps"),
        (npz(STEPS | {"lengths": [4, 2, 4]}), "'lengths' does not divide"),
        (npz(STEPS | {"indices": [4]}), "'observations' has 14 rows.* needs 11 or 13"),
        (pickle.dumps([PLAY[0], PLAY[1] | {"actions": [0]}]), "episode 1, 'actions' has 1 rows"),
        (
            pickle.dumps([PLAY[0], PLAY[1] | {"rewards": [0, np.nan]}]),
            "NaN at episode 1, step 1, column 'rewards'",
        ),
        (pickle.dumps([PLAY[0], PLAY[1] | {"observations": np.ones((3, 2))}]), r"shape \(2,\)"),
        (npz(columns(keep(ROWS)) | {"indices": [3, 5, 10]}), "first rows or last rows"),
        (b"s,a,r,t\n0,1,0,0\n4,2,0,0\n8,1,1,1\n", "count steps or mark terminations"),
        (pickle.dumps([(1, 2, 3)]), "no names"),
        (pickle.dumps({"train": STEPS, "test": STEPS}), "rewards in 'test', 'train'"),
        (pickle.dumps(PLAY[0]) + pickle.dumps(PLAY[1]), "several pickles"),
        (pickle.dumps(PLAY)[:-40], "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_that_do_not_fit_together_are_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, content)
