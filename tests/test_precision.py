"""Observations with a large offset or tiny units, and action bounds that float32 rounds."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box
from helpers import TINY, table

import loopdt
from loopdt import Episodes, Policy


class SignTask(gymnasium.Env):
    """Pays 1 for naming the sign of a signal, which is observed in other units."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_observation(), {}

    def draw_observation(self):
        self.signal = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.1, 0.2)
        return np.array([self.signal * self.scale + self.offset])

    def step(self, action):
        reward = float(action == (self.signal > 0))
        return self.draw_observation(), reward, False, False, {}


class NarrowBounds(gymnasium.Env):
    observation_space, action_space = Box(-9, 9, (3,)), Box(-0.1, 0.1, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(3, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(3, np.float32), 0.0, True, False, {}


gymnasium.register("SignTask-v0", SignTask, max_episode_steps=2)
gymnasium.register("NarrowBounds-v0", NarrowBounds)


@pytest.mark.parametrize("units", [{"scale": 1e-9}, {"offset": 1e7}], ids=str)
def test_policy_learns_and_exports_in_any_units(tmp_path, units):
    loopdt.collect("SignTask-v0", episodes=500, env_kwargs=units).save(tmp_path / "data")
    settings = TINY | {"steps": 200, "learning_rate": 0.01, "dropout": 0, "return_head": False}
    loopdt.train(tmp_path / "data", tmp_path / "run", **settings)
    assert loopdt.evaluate(tmp_path / "run").results[0].return_mean == 2

    loopdt.export(tmp_path / "run", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observations = np.array([[-0.15], [0.15]]) * units.get("scale", 1) + units.get("offset", 0)
    inputs = {
        "observation": observations if "offset" in units else np.float32(observations),
        "reward": np.zeros(2, np.float32),
        "target_return": np.full(2, 2, np.float32),
        "memory": np.zeros((2, session.get_inputs()[3].shape[1]), np.float32),
    }
    assert session.run(["action"], inputs)[0].tolist() == [0, 1]
    policy = Policy.load(tmp_path / "run")
    assert [policy.actor().act(row.tolist()) for row in observations] == [0, 1]


@pytest.mark.parametrize("source", ["arrays", "parts", "npz", "csv", "minari"])
def test_unix_time_keeps_its_distinct_values(tmp_path, source):
    arrays, times = table([100] * 40), 1_700_000_000 + np.arange(4000)
    signal = arrays["observations"][:, 0]
    arrays["observations"] = np.stack([signal, times], 1)
    if source == "parts":
        arrays["observations"] = {"signal": signal, "time": times}
    episodes, path = Episodes.from_arrays(**arrays), tmp_path / f"log.{source}"
    if source == "npz":
        np.savez(path, **arrays)
    elif source == "csv":
        columns = np.column_stack([signal, times, signal, signal, arrays["terminals"]])
        header = "obs_0,obs_1,action,reward,done"
        np.savetxt(path, columns, "%.12g", ",", header=header, comments="")
    elif source == "minari":
        with pytest.warns(loopdt.LoopdtWarning, match="no final observations"):
            loopdt.save_minari(episodes, path)
    if path.exists():
        episodes = loopdt.load_episodes(path)
    np.testing.assert_array_equal(episodes.observations[:, 1], times)


def test_ordinary_float64_observations_are_stored_as_float32():
    observations = np.random.default_rng(0).normal(size=(16, 3)) * [1, 1e-9, 0] + [20, 0, 0.1]
    episodes = Episodes.from_arrays(**table() | {"observations": observations})
    assert episodes.observations.dtype == np.float32


@pytest.mark.parametrize("source", ["environment", "float64 log", "float32 log"])
def test_saturated_action_is_inside_a_float64_box(source):
    actions = np.resize([[0.1, -0.1], [-0.1, 0.1]], (16, 2))
    actions = np.float32(actions) if source == "float32 log" else actions
    env = "NarrowBounds-v0" if source == "environment" else None
    policy = loopdt.train(Episodes.from_arrays(**table() | {"actions": actions}), env=env, **TINY)
    policy.network.action_head.bias.data[:] = policy.network.action_head.bias.new([50, -50])
    assert loopdt.evaluate(policy, "NarrowBounds-v0", episodes=2).results[0].steps == 2
    if source != "float32 log":
        assert NarrowBounds.action_space.contains(policy.actor().act(np.ones(3)))
