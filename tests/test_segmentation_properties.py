"""Any generated log is read exactly or refused."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from logs import load
from rollouts import (
    KEY_TO_DOOR,
    add_autoreset_rows,
    add_final_rows,
    concatenate,
    flag_first_rows,
    interleave,
    rename,
    roll_out,
    take_rows,
    to_csv,
    to_hdf5,
    to_npz,
)

from loopdt import InputError

TASKS = [
    ("CartPole-v1", 12, 18),
    ("Pendulum-v1", 6, 30),
    ("MountainCar-v0", 6, 30),
    (KEY_TO_DOOR, 6, None),
    ("FrozenLake-v1", 60, None),
    ("noise", 12, None),
]
BOUNDARY_COLUMNS = [
    ("done",),
    ("terminated", "truncated"),
    ("terminated", "truncated", "done"),
    ("terminated",),
    ("is_first",),
    ("step",),
    ("episode",),
    ("episode", "step", "done"),
]
CONVENTIONS = ["plain", "autoreset rows", "flags on first rows", "Dreamer", "RLDS"]


@dataclass
class GeneratedLog:
    description: str
    content: bytes | str = field(repr=False)
    episodes: list = field(repr=False)
    is_unambiguous: bool


@st.composite
def generate_logs(draw):
    """Noise carries no evidence, so its logs use only layouts that state every boundary."""
    task = draw(st.sampled_from(TASKS))
    is_noise = task[0] == "noise"
    convention = "plain" if is_noise else draw(st.sampled_from(CONVENTIONS))
    columns = draw(st.sampled_from(BOUNDARY_COLUMNS))
    if convention == "flags on first rows":
        columns = ("done",)
    elif convention in ("Dreamer", "RLDS"):
        columns = ("is_first", "is_last", "is_terminal")
    elif columns == ("terminated",) and (is_noise or convention != "plain"):
        columns = ("done",)
    has_final_rows = "is_last" in columns
    if not has_final_rows and draw(st.booleans()):
        columns = (*columns, "next_obs")
    is_sparse = draw(st.booleans())
    skipped_count = 0 if has_final_rows else draw(st.sampled_from([0, 0, 1, 5]))
    first_seed, env_count = draw(st.integers(0, 2)), draw(st.sampled_from([1, 1, 2, 3]))

    expected, streams = [], []
    for seed in range(first_seed, first_seed + env_count):
        episodes = list(roll_out(*task, seed))
        if is_sparse:
            episodes = [each | {"reward": each["done"] * 1.0} for each in episodes]
        first_row = min(skipped_count, len(episodes[0]["step"]) - 1)
        episodes[0] = take_rows(episodes[0], slice(first_row, None))
        expected += episodes
        if has_final_rows:
            episodes = add_final_rows(episodes, ("action", "reward") * (convention == "Dreamer"))
        arrays = concatenate(
            add_autoreset_rows(episodes) if convention == "autoreset rows" else episodes
        )
        streams.append(flag_first_rows(arrays) if convention == "flags on first rows" else arrays)

    arrays = streams[0]
    if env_count > 1:
        stream_name = draw(st.sampled_from(["env_id", "robot_id", "unit"][: 2 if is_noise else 3]))
        # Rows with no recognized id are refused, so their streams can be cut to one length.
        arrays = interleave(streams, truncate=stream_name == "unit" and "episode" not in columns)
        arrays, columns = rename(arrays, env_id=stream_name), (*columns, stream_name)
    arrays = {key: arrays[key] for key in ("obs", "action", "reward", *columns)}
    if decimals := draw(st.sampled_from([None, 4, 6])):
        arrays["obs"] = arrays["obs"].astype(np.float64).round(decimals)
    save = draw(st.sampled_from([to_csv, to_npz, to_hdf5]))
    description = (
        f"{task} {convention} {columns} {is_sparse=} {skipped_count=} {first_seed=} {env_count=} "
        f"{decimals=} {save.__name__}"
    )
    has_all_ends = columns[0] != "terminated" or "truncated" in columns
    is_unambiguous = convention == "plain" and has_all_ends and "unit" not in columns
    return GeneratedLog(description, save(arrays), expected, is_unambiguous)


def join_steps(observations, actions, rewards):
    return np.column_stack([observations, actions, rewards]).astype(np.float64)


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@settings(max_examples=200)
@given(generate_logs())
def test_any_log_is_read_exactly_or_refused(log_directory, log):
    content, episodes = log.content, log.episodes
    try:
        loaded = load(log_directory, content)
    except InputError as error:
        event("refused")
        message = str(error)
    else:
        message = None
    if message is not None:
        assert not log.is_unambiguous, message
        assert "--" in message, "a refusal names an option"
        return
    steps = join_steps(loaded.observations, loaded.actions, loaded.rewards)
    remaining = np.split(steps, loaded.offsets[1:-1])
    assert len(remaining) == len(episodes)
    # Ids may put the episodes in another order.
    for episode in episodes:
        expected = join_steps(episode["obs"], episode["action"], episode["reward"])
        index = next(
            index
            for index, actual in enumerate(remaining)
            if actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4)
        )
        del remaining[index]
