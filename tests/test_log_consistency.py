"""Logs whose flags, rows or columns disagree with their observations, and sound ones alike."""

import re
import shlex

import numpy as np
import pytest
from logs import load
from rollouts import (
    KEY_TO_DOOR,
    add_autoreset_rows,
    assert_episodes_equal,
    balance_pole,
    concatenate,
    flag_first_rows,
    interleave,
    rename,
    roll_out,
    select,
    take_rows,
    to_csv,
    to_npz,
)

from loopdt import InputError

TASKS = {
    "CartPole": ("CartPole-v1", 12, 18),
    "Pendulum": ("Pendulum-v1", 6, 30),
    "MountainCar": ("MountainCar-v0", 6, 30),
    "FrozenLake": ("FrozenLake-v1", 60, None),
    "Key-to-Door": (KEY_TO_DOOR, 6, None),
}
CONTINUOUS_TASKS = ["CartPole", "Pendulum", "MountainCar"]


def get_episodes(task, seed=0):
    return roll_out(*TASKS[task], seed)


def make_sparse(episodes):
    return [episode | {"reward": episode["done"] * 1.0} for episode in episodes]


def read_error(tmp_path, content, cause, **options):
    with pytest.raises(InputError, match=cause) as error:
        load(tmp_path, content, **options)
    return str(error.value)


def inspect_with_hint(cli, message, pattern):
    """Runs `inspect` with the options that `pattern` matches in an error message."""
    return cli("inspect", "log", *shlex.split(re.search(pattern, message)[0]), "--json").json()


@pytest.mark.parametrize("task", CONTINUOUS_TASKS)
@pytest.mark.parametrize("column", ["obs", "next_obs"])
@pytest.mark.parametrize("precision", [4, 2, "float16"])
def test_rounding_of_one_observation_column_splits_no_episode(tmp_path, task, column, precision):
    episodes = get_episodes(task)
    arrays = select(concatenate(episodes), "done", "next_obs")
    values = arrays[column].astype(np.float64)
    rounded = values.astype(precision) if precision == "float16" else values.round(precision)
    loaded = load(tmp_path, to_csv(arrays | {column: rounded}))
    assert_episodes_equal(loaded, episodes, atol=0.006)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1, 1e7)])
@pytest.mark.parametrize("flags", [["done"], ["terminated", "truncated", "done"], ["is_first"]])
def test_restart_without_flag_ends_episode_in_any_units(tmp_path, flags, scale, offset):
    episodes = list(get_episodes("CartPole"))
    episodes[1] = take_rows(episodes[1], slice(7))
    episodes[2] = episodes[2] | {"is_first": np.zeros_like(episodes[2]["is_first"])}
    arrays = select(concatenate(episodes), "next_obs", *flags)
    arrays |= {key: arrays[key].astype(np.float64) * scale + offset for key in ("obs", "next_obs")}
    loaded = load(tmp_path, to_npz(arrays))
    assert loaded.lengths.tolist() == [len(episode["step"]) for episode in episodes]
    assert any(note.startswith("1 episodes end with no flag") for note in loaded.reading.notes)


def test_frequent_discontinuities_conflict_with_flags(cli, tmp_path):
    arrays = select(concatenate(get_episodes("Pendulum")), "done", "next_obs")
    arrays["next_obs"] = arrays["next_obs"] + (np.arange(180) % 5 == 0)[:, None]
    message = read_error(tmp_path, to_npz(arrays), "flags delimit 6 episodes.* at 36 more rows")
    assert inspect_with_hint(cli, message, "--column next_observation=")["episodes"] == 6
    assert inspect_with_hint(cli, message, "--column done=")["episodes"] == 42


def test_ids_outrank_discontinuities_which_are_reported(tmp_path):
    arrays = take_rows(concatenate(get_episodes("Pendulum")), np.arange(180) != 40)
    loaded = load(tmp_path, to_npz(select(arrays, "episode", "next_obs")))
    assert len(loaded) == 6
    assert "at 1 rows inside episodes, first at row 39" in loaded.reading.notes[-1]


@pytest.mark.parametrize("task", ["CartPole", "Pendulum", "Key-to-Door", "noise"])
def test_zero_first_rewards_and_partial_start_lose_no_step(tmp_path, task):
    episodes = roll_out("noise", 12) if task == "noise" else get_episodes(task)
    episodes = [each | {"reward": np.minimum(each["step"], 1.0)} for each in episodes]
    episodes[0] = take_rows(episodes[0], slice(-3, None))
    assert_episodes_equal(load(tmp_path, to_csv(select(concatenate(episodes), "done"))), episodes)


@pytest.mark.parametrize("rewards", ["first is zero", "all zero at the end", "sparse"])
def test_last_action_of_minus_one_is_a_step(tmp_path, rewards):
    episodes = [
        each
        | {"action": np.where(each["done"], -1, each["action"])}
        | {
            "reward": {
                "first is zero": np.minimum(each["step"], 1.0),
                "all zero at the end": (each["step"] == 2) * 1.0,
                "sparse": each["done"] * 1.0,
            }[rewards]
        }
        for each in get_episodes("CartPole")
    ]
    loaded = load(tmp_path, to_csv(select(concatenate(episodes), "episode")))
    assert_episodes_equal(loaded, episodes)
    assert "is kept as a step" in loaded.reading.notes[-1]


@pytest.mark.parametrize("env_count", [2, 5])
@pytest.mark.parametrize("task", TASKS)
def test_interleaved_environments_are_refused_until_separated(cli, tmp_path, task, env_count):
    arrays = interleave([concatenate(get_episodes(task, seed)) for seed in range(env_count)])
    expected = load(tmp_path, to_npz(select(arrays, "done", "env_id")))
    renamed = rename(select(arrays, "done", "env_id"), env_id="robot_id")
    assert load(tmp_path, to_npz(renamed)).fingerprint == expected.fingerprint
    content = to_csv(rename(renamed, robot_id="unit"))
    message = read_error(tmp_path, content, f"{env_count} environments are interleaved.*'unit'")
    for summary in (
        inspect_with_hint(cli, message, r"--num-envs \d+"),
        cli("inspect", "log", "--column=stream=unit", "--json").json(),
    ):
        assert (summary["episodes"], summary["steps"]) == (len(expected), expected.steps)
    assert inspect_with_hint(cli, message, "--num-envs 1")["steps"] == expected.steps


@pytest.mark.parametrize("task", CONTINUOUS_TASKS)
def test_asynchronous_environments_are_refused(tmp_path, task):
    streams = [concatenate(get_episodes(task, seed)) for seed in range(3)]
    arrays = interleave(streams, np.random.default_rng(0))
    read_error(tmp_path, to_npz(select(arrays, "done")), "several environments are interleaved")


@pytest.mark.parametrize("task", TASKS)
def test_autoreset_rows_of_sparse_task_are_dropped(tmp_path, task):
    episodes = make_sparse(get_episodes(task))
    arrays = concatenate(add_autoreset_rows(episodes))
    content = to_npz(select(arrays, "next_obs", "terminated", "truncated"))
    loaded = load(tmp_path, content)
    assert_episodes_equal(loaded, episodes)
    assert f"{len(episodes) - 1} autoreset rows" in loaded.reading.notes[-1]
    assert load(tmp_path, content, extra_rows="none").steps == len(arrays["step"])


def test_one_sign_of_autoreset_rows_is_a_conflict(cli, tmp_path):
    episodes = make_sparse(get_episodes("CartPole"))
    content = to_npz(select(concatenate(add_autoreset_rows(episodes)), "done"))
    message = read_error(tmp_path, content, "like an autoreset step")
    assert_episodes_equal(load(tmp_path, content, extra_rows="autoreset"), episodes)
    step_count = len(concatenate(episodes)["step"])
    assert inspect_with_hint(cli, message, "--extra-rows none")["steps"] == step_count + 11


@pytest.mark.parametrize("columns", [[], ["next_obs"]])
@pytest.mark.parametrize("task", TASKS)
def test_done_on_first_rows_is_refused_until_assigned(cli, tmp_path, task, columns):
    episodes = get_episodes(task)
    arrays = rename(select(flag_first_rows(concatenate(episodes)), "done", *columns), done="dones")
    message = read_error(tmp_path, to_npz(arrays), "marks first rows")
    assert_episodes_equal(load(tmp_path, to_npz(arrays), columns={"start": "dones"}), episodes)
    assert inspect_with_hint(cli, message, r"--column start=\w+")["episodes"] == len(episodes)
    if not columns:
        assert inspect_with_hint(cli, message, r"--column done=\w+")["steps"] == len(arrays["obs"])


def test_cleanrl_buffer_with_autoreset_rows_is_refused_until_declared(tmp_path):
    episodes = get_episodes("CartPole")
    arrays = flag_first_rows(concatenate(add_autoreset_rows(episodes)))
    arrays = select(arrays, "done") | dict.fromkeys(["logprobs", "values"], arrays["reward"])
    read_error(tmp_path, to_npz(arrays), "--extra-rows final")
    assert_episodes_equal(load(tmp_path, to_npz(arrays), extra_rows="final"), episodes)


@pytest.mark.parametrize(
    "task", [*(TASKS[name] for name in CONTINUOUS_TASKS), ("FrozenLake-v1", 150, 8)]
)
def test_unmarked_timeouts_are_refused_with_their_step_limit(cli, tmp_path, task):
    episodes, step_limit = roll_out(*task), task[2]
    content = to_npz(select(concatenate(episodes), "terminated"))
    message = read_error(tmp_path, content, f"--step-limit {step_limit} ")
    assert_episodes_equal(load(tmp_path, content, step_limit=step_limit), episodes)
    assert inspect_with_hint(cli, message, "--column truncated=")["episodes"] < len(episodes)


def test_environment_step_limit_accounts_for_unmarked_timeouts(cli, tmp_path):
    arrays = select(concatenate(roll_out("Pendulum-v1", 4)), "terminated")
    read_error(tmp_path, to_npz(arrays), "--step-limit 200", env_step_limit=100)
    settings = ["--steps=1", "--width=8", "--rollouts=0"]
    outcome = cli("train", "log", "--env=Pendulum-v1", "--out=run", *settings)
    assert outcome.status == 0, outcome.err


def test_unmarked_timeouts_after_partial_start_are_refused(tmp_path):
    arrays = take_rows(concatenate(get_episodes("Pendulum")), slice(11, None))
    read_error(tmp_path, to_npz(select(arrays, "terminated")), "remove the partial first episode")


def test_timeouts_in_the_initial_state_are_refused(tmp_path):
    episodes = roll_out("FrozenLake-v1", 150, 8)
    content = to_npz(select(concatenate(episodes), "terminated", "next_obs"))
    read_error(tmp_path, content, "--step-limit 8 ")
    assert_episodes_equal(load(tmp_path, content, step_limit=8), episodes)


def make_named_columns(arrays):
    names = ["state_x", "state_speed", "state_angle", "state_spin"]
    columns = dict(zip(names, arrays["obs"].T, strict=True))
    return columns | {key: arrays[key] for key in ("action", "reward", "done")}


@pytest.mark.parametrize("name", ["state_x_new", "state_x_after", "state_position"])
@pytest.mark.parametrize("source", ["next_obs", "shifted column"])
def test_copy_of_next_value_is_refused(tmp_path, name, source):
    arrays = concatenate(get_episodes("CartPole"))
    columns = make_named_columns(arrays)
    leak = arrays["next_obs"][:, 0] if source == "next_obs" else np.roll(columns["state_x"], -1)
    content = to_csv(columns | {name: leak})
    read_error(tmp_path, content, f"'{name}' is the next row's 'state_x'")
    loaded = load(tmp_path, content, columns={"observation": list(columns)[:4]})
    assert_episodes_equal(loaded, get_episodes("CartPole"))


@pytest.mark.parametrize("name", ["state_x_lag", "state_position"])
def test_copy_of_previous_value_is_history(tmp_path, name):
    arrays = concatenate(get_episodes("CartPole"))
    history = np.roll(arrays["obs"][:, 0], 1)
    if name == "state_position":
        history = np.where(arrays["is_first"], 0, history)
    loaded = load(tmp_path, to_csv(make_named_columns(arrays) | {name: history}))
    assert loaded.observations.shape[1] == 5


@pytest.mark.parametrize("index_name", ["", "Unnamed: 0", "index"])
def test_shuffled_rows_are_sorted_by_data_frame_index(tmp_path, index_name):
    episodes = get_episodes("CartPole")
    arrays = select(concatenate(episodes), "done")
    order = np.random.default_rng(0).permutation(len(arrays["done"]))
    assert_episodes_equal(
        load(tmp_path, to_csv({index_name: order} | take_rows(arrays, order))), episodes
    )
    reordered = take_rows(arrays, order) | {index_name: order * 1.0}
    assert_episodes_equal(load(tmp_path, to_csv(reordered)), episodes)
    # The same index on rows that are in order is left from an earlier sort.
    assert_episodes_equal(load(tmp_path, to_csv({index_name: order} | arrays)), episodes)


def test_shuffled_index_of_noise_is_a_conflict(cli, tmp_path):
    episodes = roll_out("noise", 12)
    arrays = select(concatenate(episodes), "done")
    order = np.random.default_rng(0).permutation(len(arrays["done"]))
    message = read_error(tmp_path, to_csv({"": order} | take_rows(arrays, order)), "shuffled")
    summary = inspect_with_hint(cli, message, "--column 'step=.*?'")
    assert summary["length_max"] == max(len(episode["step"]) for episode in episodes)
    assert inspect_with_hint(cli, message, "--column row_index=")["steps"] == len(order)


def test_index_column_leaves_repeated_headers_skipped(tmp_path):
    episodes = get_episodes("CartPole")
    parts = ({"": each["step"]} | select(each, "done") for each in episodes)
    assert_episodes_equal(load(tmp_path, "".join(map(to_csv, parts))), episodes)


@pytest.mark.parametrize("columns", [["step"], ["step", "done"], ["step", "episode"], ["is_first"]])
@pytest.mark.parametrize("first_step", [0, 1])
def test_partial_start_is_reported(tmp_path, columns, first_step):
    arrays = concatenate(get_episodes("Pendulum"))
    arrays = select(arrays | {"step": arrays["step"] + first_step}, *columns)
    assert np.flatnonzero(load(tmp_path, to_csv(arrays)).partial_starts).tolist() == []
    loaded = load(tmp_path, to_csv(take_rows(arrays, slice(25, None))))
    assert loaded.lengths.tolist() == [5, 30, 30, 30, 30, 30]
    assert np.flatnonzero(loaded.partial_starts).tolist() == [0]


def test_partial_start_indices_follow_streams_and_step_limit(tmp_path):
    streams = [concatenate(get_episodes("Pendulum", seed)) for seed in range(2)]
    arrays = interleave([take_rows(streams[0], slice(120)), take_rows(streams[1], slice(20, None))])
    loaded = load(tmp_path, to_csv(select(arrays, "step", "env_id")), step_limit=15)
    assert np.flatnonzero(loaded.partial_starts).tolist() == [8]


def test_running_counter_reports_no_partial_start(tmp_path):
    arrays = select(concatenate(get_episodes("Pendulum")), "episode") | {"step": np.arange(180)}
    assert np.flatnonzero(load(tmp_path, to_csv(arrays)).partial_starts).tolist() == []


def make_signal(kind, generator, row_count):
    time, noise = np.arange(row_count), generator.normal(size=(row_count, 2))
    schedule = np.random.default_rng(0).normal(size=(7, 2))
    match kind:
        case "heavy-tailed noise":
            return np.exp(2 * noise)
        case "random walk with jumps":
            return generator.standard_t(1.5, size=(row_count, 2)).cumsum(0)
        case "weekly schedule":
            return schedule[(time + generator.integers(7)) % 7] + 0.05 * noise
        case "wrapping clock":
            return np.c_[time % 10 / 10, noise[:, 0].cumsum()]
        case "oscillator":
            return np.c_[np.sin(2 * time + noise[0, 0]), np.cos(2 * time + noise[0, 0])]
        case "sample and hold":
            return noise.repeat(4, 0)[:row_count]
        case "rooms":
            return np.c_[noise.repeat(8, 0)[:row_count] + 0.02 * noise, np.minimum(time // 8, 3)]
        case "cue and query":
            return np.c_[(time == 0) * np.sign(noise[0, 0]), time == row_count - 2]
        case "crash":
            return 0.1 * noise.cumsum(0) + 5 * (time >= row_count - 2)[:, None]
        case "grid":
            return (generator.integers(4, size=2) + noise.round().cumsum(0)).clip(0, 3)
        case "images":
            return generator.integers(256, size=(row_count, 36, 36, 1), dtype=np.uint8)


def assert_read_without_inference(tmp_path, episodes):
    arrays = concatenate(episodes)
    lengths = {len(episode["done"]) for episode in episodes}
    if len(lengths) == 1:
        loaded = load(tmp_path, to_npz(select(arrays)), step_limit=lengths.pop())
        assert_episodes_equal(loaded, episodes)
    starts = select(arrays) | {"is_first": np.roll(arrays["done"], 1)}
    assert_episodes_equal(load(tmp_path, to_npz(starts)), episodes)
    # Vector environments with same-step autoreset log the reset observation as the next one.
    same_step = select(arrays, "done") | {"next_obs": np.roll(arrays["obs"], -1, axis=0)}
    for layout in (select(arrays, "done"), select(arrays, "done", "next_obs"), same_step):
        loaded = load(tmp_path, to_npz(layout))
        assert_episodes_equal(loaded, episodes)
        assert loaded.reading.notes == [f"{len(episodes)} episodes end at 'done'"]


@pytest.mark.parametrize("has_fixed_length", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "heavy-tailed noise",
        "random walk with jumps",
        "weekly schedule",
        "wrapping clock",
        "oscillator",
        "sample and hold",
        "rooms",
        "cue and query",
        "crash",
        "grid",
        "images",
    ],
)
def test_sound_signals_trigger_no_check(tmp_path, kind, has_fixed_length):
    generator, episodes = np.random.default_rng(1), []
    for _ in range(4 if kind == "images" else 20):
        length = 24 if has_fixed_length else generator.integers(3, 60)
        observations, done = (
            make_signal(kind, generator, length + 1),
            np.arange(length) == length - 1,
        )
        episode = {"obs": observations[:-1], "next_obs": observations[1:], "done": done}
        episodes.append(
            episode | {"action": generator.integers(3, size=length), "reward": done * 1.0}
        )
    assert_read_without_inference(tmp_path, episodes)


@pytest.mark.parametrize(
    "task",
    [
        *TASKS.values(),
        ("CartPole-v1", 5, 80, 0, balance_pole),
        ("Blackjack-v1", 200),
        ("noise", 40),
        ("noise", 200, 1),
    ],
    ids=lambda task: task[0],
)
def test_sound_rollouts_trigger_no_check(tmp_path, task):
    assert_read_without_inference(tmp_path, roll_out(*task))
