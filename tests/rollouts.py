"""Rollouts with known episodes, and the layouts in which loggers write them."""

import io
from functools import cache
from itertools import pairwise

import gymnasium
import h5py
import numpy as np

import loopdt  # noqa: F401 (registers Key-to-Door)

KEY_TO_DOOR = "loopdt/KeyToDoor-3x3-v0"
STEP_KEYS = ("obs", "action", "reward")


class NoiseEnv(gymnasium.Env):
    """Independent observations, as in a contextual bandit, and episodes of random length."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        terminated = self.np_random.random() < 0.08
        return self.sample_observation(), self.np_random.normal(), terminated, False, {}

    def sample_observation(self):
        return self.np_random.standard_t(3, size=3).astype(np.float32)


def make_env(name, step_limit):
    if name == "noise":
        return gymnasium.wrappers.TimeLimit(NoiseEnv(), step_limit or 50)
    return gymnasium.make(name, max_episode_steps=step_limit)


def balance_pole(observation):
    """A bang-bang controller, under which CartPole oscillates with a period of a few steps."""
    return int(observation @ [0.02, 0.1, 1, 0.5] > 0)


@cache
def roll_out(name, episode_count, step_limit=None, seed=0, policy=None):
    """A tuple with a dict of per-step arrays for each episode. Callers must not modify them."""
    env = make_env(name, step_limit)
    env.action_space.seed(seed)
    episodes = []
    for index in range(episode_count):
        observation, _ = env.reset(seed=None if index else seed)
        steps, done = [], False
        while not done:
            action = policy(observation) if policy else env.action_space.sample()
            following, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            steps.append(
                {
                    "obs": np.atleast_1d(observation),
                    "action": action,
                    "reward": float(reward),
                    "next_obs": np.atleast_1d(following),
                    "terminated": terminated,
                    "truncated": truncated and not terminated,
                    "done": done,
                    "is_first": not steps,
                    "episode": seed * 1000 + index,
                    "step": len(steps),
                }
            )
            observation = following
        episodes.append({key: np.array([step[key] for step in steps]) for key in steps[0]})
    return tuple(episodes)


def concatenate(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def select(arrays, *keys):
    return {key: arrays[key] for key in (*STEP_KEYS, *keys)}


def take_rows(arrays, rows):
    return {key: array[rows] for key, array in arrays.items()}


def add_autoreset_rows(episodes):
    """Gymnasium's next-step autoreset: a row from each final observation to the next first one."""
    result = [episodes[0]]
    for previous, episode in pairwise(episodes):
        row = take_rows(episode, [0]) | {
            "obs": previous["next_obs"][-1:],
            "next_obs": episode["obs"][:1],
            "action": previous["action"][:1],
            "reward": np.zeros(1),
            **dict.fromkeys(["terminated", "truncated", "done"], np.zeros(1, bool)),
        }
        steps = np.arange(len(episode["step"]) + 1)
        result.append(concatenate([row, episode]) | {"step": steps, "is_first": steps == 0})
    return result


def add_final_rows(episodes, late=()):
    """T + 1 rows, with zeros for the missing values. `late` columns are logged one row late."""
    result = []
    for episode in episodes:
        steps = np.arange(len(episode["step"]) + 1)
        arrays = {
            key: np.roll(np.concatenate([episode[key], 0 * episode[key][:1]]), key in late, axis=0)
            for key in ("action", "reward")
        }
        is_last = steps == steps[-1]
        arrays["obs"] = np.concatenate([episode["obs"], episode["next_obs"][-1:]])
        arrays["is_terminal"] = is_last & episode["terminated"][-1]
        result.append(arrays | {"is_first": steps == 0, "is_last": is_last})
    return result


def interleave(streams, generator=None, truncate=True):
    """Round-robin rows from each stream's arrays, or in random order if `generator` is given."""
    counts = [len(stream["reward"]) for stream in streams]
    if truncate:
        counts = [min(counts)] * len(streams)
    arrays = concatenate([take_rows(s, slice(n)) for s, n in zip(streams, counts, strict=True)])
    arrays["env_id"] = np.arange(len(streams)).repeat(counts)
    intervals = (generator.exponential(size=n) if generator else np.ones(n) for n in counts)
    times = np.concatenate([each.cumsum() for each in intervals])
    return take_rows(arrays, times.argsort(kind="stable"))


def flag_first_rows(arrays):
    """CleanRL's `dones`: the previous step's flag, stored beside the observation that followed."""
    return arrays | {"done": np.append(False, arrays["done"][:-1])}


def rename(arrays, **names):
    return {names.get(key, key): array for key, array in arrays.items()}


def to_npz(arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def to_hdf5(arrays, **attributes):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return content.getvalue()


def to_csv(arrays):
    columns = {}
    for key, array in arrays.items():
        if array.ndim == 1:
            columns[key] = array
        else:
            columns |= {f"{key}_{index}": column for index, column in enumerate(array.T)}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in (columns, *rows))


def assert_episodes_equal(loaded, episodes, atol=1e-6):
    expected = concatenate(episodes)
    assert loaded.lengths.tolist() == [len(episode["reward"]) for episode in episodes]
    np.testing.assert_allclose(loaded.observations, expected["obs"], atol=atol, rtol=1e-6)
    np.testing.assert_allclose(loaded.actions.ravel(), expected["action"].ravel(), rtol=1e-6)
    np.testing.assert_allclose(loaded.rewards, expected["reward"], atol=1e-4, rtol=1e-6)
