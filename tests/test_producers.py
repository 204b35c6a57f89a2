"""The layouts and conventions of particular libraries, and the roles that define the reward."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from logs import load
from rollouts import (
    add_final_rows,
    assert_episodes_equal,
    concatenate,
    rename,
    roll_out,
    select,
    take_rows,
    to_csv,
    to_hdf5,
    to_npz,
)

from loopdt import InputError
from loopdt.data.episodes import Episodes

CARTPOLE = ("CartPole-v1", 12, 18)
PENDULUM = ("Pendulum-v1", 6, 30)


def fill_tianshou_buffer(arrays, size):
    """The `_meta` group of a ring buffer after these steps, and the index of its newest row."""
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    arrays = rename(select(arrays, "next_obs", "terminated", "truncated", "done"), **names)
    buffer = {key: np.zeros((size, *array.shape[1:]), array.dtype) for key, array in arrays.items()}
    for step in range(len(arrays["rew"])):
        for key, array in arrays.items():
            buffer[key][step % size] = array[step]
    return {f"_meta/{key}": array for key, array in buffer.items()}, step % size


@pytest.mark.parametrize("has_next_observations", [True, False])
def test_wrapped_tianshou_buffer_is_read_from_its_oldest_row(tmp_path, has_next_observations):
    episodes = list(roll_out(*PENDULUM))
    buffer, newest_row = fill_tianshou_buffer(take_rows(concatenate(episodes), slice(170)), 100)
    if not has_next_observations:
        del buffer["_meta/obs_next"]
    buffer |= {"last_index": [newest_row], "_indices": np.arange(100)}
    loaded = load(tmp_path, to_hdf5(buffer, _size=100))
    first, last = take_rows(episodes[2], slice(10, None)), take_rows(episodes[5], slice(20))
    assert_episodes_equal(loaded, [first, *episodes[3:5], last])
    assert np.flatnonzero(loaded.partial_starts).tolist() == [0]
    assert loaded.unfinished.tolist() == [False, False, False, True]


def test_tianshou_vector_buffer_keeps_environments_apart(tmp_path):
    streams = [take_rows(concatenate(roll_out(*PENDULUM, seed)), slice(45)) for seed in range(3)]
    buffers = [fill_tianshou_buffer(stream, 60)[0] for stream in streams]
    metadata = {"_offset": [0, 60, 120], "_lengths": [45] * 3, "last_index": [44, 104, 164]}
    loaded = load(tmp_path, to_hdf5(concatenate(buffers) | metadata, _size=0))
    halves = (slice(30), slice(30, None))
    assert_episodes_equal(loaded, [take_rows(each, half) for each in streams for half in halves])
    with pytest.raises(InputError, match="outside its 180 rows"):
        load(tmp_path, to_hdf5(concatenate(buffers) | metadata | {"_lengths": [45, 45, 99]}))


def stack_padded(episodes, width, mode="constant"):
    def pad(array):
        return np.pad(array, [(0, width - len(array))] + [(0, 0)] * (array.ndim - 1), mode)

    return {key: np.stack([pad(episode[key]) for episode in episodes]) for key in episodes[0]}


@pytest.mark.parametrize("flags", [[], ["done"]])
@pytest.mark.parametrize(("task", "width"), [(PENDULUM, 30), (CARTPOLE, 18), (CARTPOLE, 25)])
def test_masks_that_are_not_done_drop_no_step(tmp_path, task, width, flags):
    episodes = roll_out(*task)
    masked = [select(each, *flags) | {"masks": 1.0 - each["done"]} for each in episodes]
    loaded = load(tmp_path, to_npz(stack_padded(masked, width)))
    assert_episodes_equal(loaded, episodes)
    assert loaded.terminated.all()
    assert_episodes_equal(load(tmp_path, to_npz(concatenate(masked))), episodes)


@pytest.mark.parametrize("mode", ["constant", "edge"])
@pytest.mark.parametrize(("task", "width"), [(PENDULUM, 31), (CARTPOLE, 25)])
def test_padding_masks_drop_padding(tmp_path, task, width, mode):
    episodes = roll_out(*task)
    arrays = stack_padded([select(each) for each in episodes], width, mode)
    arrays["masks"] = np.arange(width) < np.array([[len(each["step"])] for each in episodes])
    loaded = load(tmp_path, to_npz(arrays))
    assert_episodes_equal(loaded, episodes)
    assert f"{(~arrays['masks']).sum()} rows of padding are dropped" in loaded.reading.notes


def test_time_major_buffer_drops_unfilled_rows_and_splits_at_unmarked_timeouts(tmp_path):
    episodes = [*roll_out(*CARTPOLE), *roll_out(*CARTPOLE, 1)]
    streams = [concatenate(half) for half in (episodes[:12], episodes[12:])]
    arrays = stack_padded([select(each, "terminated", "next_obs") for each in streams], 250)
    content = to_npz({key: array.swapaxes(0, 1) for key, array in arrays.items()})
    assert_episodes_equal(load(tmp_path, content), episodes)


def encode_one_hot(episodes):
    return [each | {"action": np.eye(2, dtype=np.float32)[each["action"]]} for each in episodes]


@pytest.mark.parametrize("late", [("action", "reward"), ()], ids=["Dreamer", "RLDS"])
@pytest.mark.parametrize("episode_count", [1, 2, 5])
@pytest.mark.parametrize("task", [PENDULUM, CARTPOLE])
def test_zero_filled_rows_are_found_in_any_number_of_episodes(tmp_path, task, episode_count, late):
    episodes = roll_out(*task)[:episode_count]
    logged = encode_one_hot(episodes) if task == CARTPOLE else episodes
    loaded = load(tmp_path, to_npz(concatenate(add_final_rows(logged, late))))
    assert_episodes_equal(loaded, episodes)


def test_ambiguous_zero_filled_rows_are_refused_until_declared(tmp_path):
    episodes = [each | {"reward": each["done"] * 1.0} for each in roll_out(*CARTPOLE)]
    arrays = concatenate(add_final_rows(episodes, ("action", "reward")))
    with pytest.raises(InputError, match=r"--extra-rows initial.*--extra-rows none"):
        load(tmp_path, to_npz(arrays))
    assert_episodes_equal(load(tmp_path, to_npz(arrays), extra_rows="initial"), episodes)
    # Read as steps, these rows hold the observation after the action.
    unchanged = load(
        tmp_path, to_npz(arrays), extra_rows="none", observation_timing="before-action"
    )
    assert unchanged.steps == len(arrays["reward"])


@pytest.mark.parametrize("task", [PENDULUM, CARTPOLE])
def test_d3rlpy_before_version_1_logs_rewards_one_row_late(tmp_path, task):
    episodes = roll_out(*task)
    arrays = concatenate(add_final_rows(episodes, ["reward"]))
    arrays["action"][arrays["is_last"]] = 1  # the policy also acts on the final observation
    names = {"obs": "observations", "action": "actions", "reward": "rewards"}
    names |= {"is_terminal": "terminals", "is_last": "episode_terminals"}
    arrays = rename(select(arrays, "is_terminal", "is_last"), **names)
    arrays["discrete_action"] = task == CARTPOLE
    loaded = load(tmp_path, to_hdf5(arrays))
    assert_episodes_equal(loaded, episodes)
    assert loaded.terminated.tolist() == [each["terminated"][-1] for each in episodes]
    versioned = to_hdf5(arrays | {"version": "1.0"})
    assert load(tmp_path, versioned).steps == len(arrays["rewards"])
    assert_episodes_equal(load(tmp_path, versioned, extra_rows="late-reward"), episodes)


@pytest.mark.parametrize("reward", ["sparse", "shifted", "dense"])
@pytest.mark.parametrize("columns", [[], ["next_obs"]])
def test_terminals_that_repeat_at_the_goal_end_no_episode(tmp_path, reward, columns):
    arrays = concatenate(roll_out(*PENDULUM))
    at_goal = np.isin(np.arange(180), [*range(10, 16), 20, *range(82, 90), *range(130, 134)])
    rewards = {"sparse": at_goal * 1.0, "shifted": at_goal - 1.0, "dense": arrays["reward"]}[reward]
    content = to_hdf5(
        select(arrays, "truncated", *columns) | {"reward": rewards, "terminals": at_goal}
    )
    assert load(tmp_path, content).lengths.tolist() == [30] * 6
    assert len(load(tmp_path, content, columns={"terminated": "terminals"})) == 24


def test_one_step_episodes_between_periodic_timeouts_are_kept(tmp_path):
    arrays = concatenate(roll_out("Blackjack-v1", 200))
    timeouts = np.arange(len(arrays["done"])) % 50 == 49
    loaded = load(tmp_path, to_npz(select(arrays, "terminated") | {"timeouts": timeouts}))
    assert len(loaded) == (arrays["terminated"] | timeouts).sum()


@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_one_hot_actions_are_one_categorical_action(cli, tmp_path, dtype):
    episodes = roll_out(*CARTPOLE)
    arrays = select(concatenate(episodes), "done")
    content = to_npz(arrays | {"action": np.eye(3, dtype=dtype)[arrays["action"]]})
    loaded = load(tmp_path, content)
    assert loaded.action_space == Discrete(3)
    assert_episodes_equal(loaded, episodes)
    assert isinstance(load(tmp_path, content, actions="continuous").action_space, Box)
    assert isinstance(load(tmp_path, content, actions="multi-binary").action_space, MultiDiscrete)
    assert cli("inspect", "log", "--actions=multi-binary").status == 0


def test_multi_binary_actions_stay_independent(tmp_path):
    arrays = select(concatenate(roll_out(*CARTPOLE)), "done")
    actions = np.eye(2, dtype=int)[arrays["action"]]
    actions[-1] = 1
    loaded = load(tmp_path, to_npz(arrays | {"action": actions}))
    assert loaded.action_space == MultiDiscrete([2, 2])


def make_labeled_log(labels, stray_label):
    arrays = select(concatenate(roll_out(*CARTPOLE)), "done")
    actions = np.array(labels, object)[arrays["action"]]
    actions[5] = stray_label
    return to_csv(arrays | {"action": actions})


@pytest.mark.parametrize("label", ["go right.", "go right!", "'go right", "go_right", "go  right"])
def test_labels_that_differ_in_punctuation_are_refused(tmp_path, label):
    content = make_labeled_log(["go left", "go right"], label)
    with pytest.raises(InputError, match=r"1 rows, first at row 7.* differs from 'go right'"):
        load(tmp_path, content)
    loaded = load(tmp_path, content, action_names=["go left", "go right", label])
    assert loaded.action_space == Discrete(3)


@pytest.mark.parametrize(
    ("labels", "rare_label", "is_reported"),
    [
        (["left", "right"], "rigth", True),
        (["x+", "x-"], "x", False),
        (["up1", "up2"], "up3", False),
    ],
)
def test_rare_label_is_reported_if_it_resembles_another(tmp_path, labels, rare_label, is_reported):
    loaded = load(tmp_path, make_labeled_log(labels, rare_label))
    assert len(loaded.action_names) == 3
    assert any("misspelling" in note for note in loaded.reading.notes) == is_reported


@pytest.mark.parametrize("save", [to_csv, to_npz])
@pytest.mark.parametrize("name", ["cost", "Energy Cost", "total_loss"])
def test_cost_is_negated_and_is_refused_as_reward(cli, tmp_path, save, name):
    episodes = roll_out(*PENDULUM)
    arrays = select(concatenate(episodes), "done")
    content = save(rename(arrays | {"reward": -arrays["reward"]}, reward=name))
    for columns in ({"reward": name}, {}):
        with pytest.raises(InputError, match=f"--column cost={name} "):
            load(tmp_path, content, columns=columns)
    assert_episodes_equal(load(tmp_path, content, columns={"cost": name}), episodes)
    summary = cli("inspect", "log", f"--column=cost={name}", "--json").json()
    assert summary["return_max"] < 0
    assert summary["reading"]["columns"]["cost"] == [name]


def test_reward_outranks_cost_unless_the_user_assigns_it(tmp_path):
    episodes = roll_out(*PENDULUM)
    arrays = select(concatenate(episodes), "done") | {"cost": np.ones(180)}
    loaded = load(tmp_path, to_npz(arrays))
    assert_episodes_equal(loaded, episodes)
    assert loaded.reading.ignored == ["cost"]
    assert (load(tmp_path, to_npz(arrays), columns={"cost": "cost"}).rewards == -1).all()
    with pytest.raises(InputError, match="both define the reward"):
        load(tmp_path, to_npz(arrays), columns={"cost": "cost", "reward": "reward"})
    content = to_npz(rename(arrays, reward="negative_cost"))
    assert_episodes_equal(load(tmp_path, content, columns={"reward": "negative_cost"}), episodes)


@pytest.mark.parametrize("save", [to_csv, to_npz])
@pytest.mark.parametrize("name", ["rtg", "returns_to_go", "Reward To Go"])
def test_rewards_are_derived_from_returns_to_go(tmp_path, save, name):
    episodes = roll_out(*PENDULUM)
    summed = [each | {"reward": each["reward"][::-1].cumsum()[::-1]} for each in episodes]
    content = save(rename(select(concatenate(summed), "done"), reward=name))
    assert_episodes_equal(load(tmp_path, content), episodes)
    with pytest.raises(InputError, match=f"--column return_to_go={name} "):
        load(tmp_path, content, columns={"reward": name})
    assert_episodes_equal(load(tmp_path, content, columns={"return_to_go": name}), episodes)


def test_observations_reach_validation_in_their_own_precision(tmp_path, monkeypatch):
    arrays = select(concatenate(roll_out(*PENDULUM)), "done", "next_obs")
    arrays |= {key: arrays[key].astype(np.float64) + 1e7 for key in ("obs", "next_obs")}
    validate, received = Episodes.checked, {}

    def record_arguments(observations, *arguments, **keywords):
        received.update(keywords, observations=observations)
        return validate(observations, *arguments, **keywords)

    monkeypatch.setattr(Episodes, "checked", record_arguments)
    load(tmp_path, to_npz(arrays))
    np.testing.assert_array_equal(received["observations"], arrays["obs"])
    np.testing.assert_array_equal(received["final_observations"], arrays["next_obs"][29::30])


def test_git_lfs_pointer_is_named(tmp_path):
    with pytest.raises(InputError, match="Git LFS pointer"):
        load(tmp_path, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
