"""Small data sets and environments that the tests share."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import loopdt

KEY_TO_DOOR = "loopdt/KeyToDoor-3x3-v0"
KEY_CHAIN = "loopdt/KeyChain-v0"
TINY = {"blocks": 1, "width": 16, "heads": 2, "context_length": 4, "steps": 4, "rollouts": 0}


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def table(lengths=(5, 3, 8), discrete=False, observation_size=3, seed=0):
    """Noise in D4RL's layout. Every episode terminates."""
    random, steps = np.random.default_rng(seed), sum(lengths)
    terminals = np.zeros(steps, bool)
    terminals[np.cumsum(lengths) - 1] = True
    return {
        "observations": random.normal(size=(steps, observation_size)).astype(np.float32),
        "actions": (
            np.resize([0, 1, 2], steps)
            if discrete
            else random.uniform(-1, 1, (steps, 2)).astype(np.float32)
        ),
        "rewards": random.normal(size=steps).astype(np.float32),
        "terminals": terminals,
        "timeouts": np.zeros(steps, bool),
    }


def noise(*arguments, **keywords):
    return loopdt.Episodes.from_arrays(**table(*arguments, **keywords))


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def metrics_of(run, without="train_seconds"):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != without} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def hugging_face_model(**config):
    """Random weights, with no bias left at zero."""
    transformers = pytest.importorskip("transformers")
    sizes = {"state_dim": 5, "act_dim": 3, "hidden_size": 32, "n_layer": 2, "max_ep_len": 1000}
    torch.manual_seed(0)
    config = transformers.DecisionTransformerConfig(**sizes | config)
    model = transformers.DecisionTransformerModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


class Recall(gymnasium.Env):
    """Shows one of three cues at the start. The last action pays 1 if it names that cue."""

    observation_space = Box(0, 1, (3,))

    def __init__(self, length=6, first_action=0):
        self.length, self.action_space = length, Discrete(3, start=first_action)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.timestep = self.np_random.integers(3), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        assert action in self.action_space
        self.timestep += 1
        over = self.timestep == self.length
        won = bool(over and action - self.action_space.start == self.cue)
        return np.zeros(3, np.float32), float(won), over, False, {"is_success": won}


class Throttle(gymnasium.Env):
    """Pays the action itself, from 10 to 30, for each of `length` steps."""

    observation_space, action_space = Box(-9, 9, (1,)), Box(10, 30, (1,))

    def __init__(self, length=4, broken=False):
        self.length, self.broken = length, broken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timestep = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.timestep += 1
        reward = np.nan if self.broken else float(action[0])
        return self.np_random.random(1, np.float32), reward, self.timestep == self.length, False, {}


class Orders(gymnasium.Env):
    """Pays 1 for naming the item that is shown, and 1 for naming the side that the offset is on."""

    observation_space = Dict(item=Discrete(4, start=1), arm=Dict(offset=Box(-1, 1, (2,))))
    action_space = MultiDiscrete([4, 2], start=[1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timestep = 0
        return self.show(), {}

    def show(self):
        self.item = self.np_random.integers(1, 5)
        self.offset = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"item": self.item, "arm": {"offset": self.offset}}

    def step(self, action):
        assert action in self.action_space
        self.timestep += 1
        reward = float(action[0] == self.item) + float(action[1] == (self.offset[1] > 0))
        return self.show(), reward, self.timestep == 2, False, {}


class Climb(gymnasium.Env):
    """Height pays, and each push up costs at once: only looking ahead shows that it is worth it."""

    observation_space = Box(-9, 9, (1,))

    def __init__(self, discrete=False, unit=1):
        self.action_space, self.unit = Discrete(2) if discrete else Box(-2, 2, (1,)), unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height = self.np_random.uniform(-0.1, 0.1)
        return np.float32([self.height]), {}

    def step(self, action):
        push = 2 * action - 1 if isinstance(self.action_space, Discrete) else action[0] / 2
        reward = self.unit * (self.height - 0.1 * push)
        self.height = 0.5 * self.height + 0.5 * push
        return np.float32([self.height]), float(reward), False, False, {}


gymnasium.register("Climb-v0", Climb, max_episode_steps=6)
gymnasium.register("Orders-v0", Orders)
gymnasium.register("Recall-v0", Recall)
gymnasium.register("Throttle-v0", Throttle)
