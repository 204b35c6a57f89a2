"""SAC as it made D4RL's medium-replay data: play a round, learn from all rounds so far, repeat."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopdt.acting.collection import as_episodes, play_steps
from loopdt.acting.random_actor import RandomActor
from loopdt.acting.rollout import Played, rollout
from loopdt.baselines.config import MethodConfig
from loopdt.baselines.learner import BaselineLearner
from loopdt.baselines.sac import SoftActorCritic
from loopdt.baselines.transitions import Transitions
from loopdt.data.episodes import REGENERATED, Episodes
from loopdt.envs.batch import BatchActor
from loopdt.envs.task import Task
from loopdt.models.config import FeedForwardConfig
from loopdt.policy.config import ScalingConfig
from loopdt.policy.info import PolicyInfo
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, draw_seeds, generator
from loopdt.training.config import Precision, TrainingConfig

_ROUND_STEPS, _BATCH_SIZE, _LEARNING_RATE = 1000, 256, 3e-4
_BUFFER = ("observations", "actions", "rewards", "offsets", "terminated", "final_observations")


def sac_learner(episodes: Episodes, seed: int, precision: Precision = "auto") -> BaselineLearner:
    """With rlkit's defaults, under which nothing is normalised."""
    config, every = MethodConfig(), np.arange(len(episodes))
    network = FeedForwardConfig(config.hidden_width, config.hidden_layers, squash_actions=True)
    first, second = draw_seeds(seed, Stream.WEIGHTS, 2).tolist()
    policy = Policy(network, episodes.layout, episodes.action_space, PolicyInfo(), first)
    policy.scaling.fit(episodes, every, ScalingConfig(normalize_observations=False), squash=True)
    method = SoftActorCritic(policy, episodes, every, config, second)
    training = TrainingConfig(
        seed=seed,
        learning_rate=_LEARNING_RATE,
        warmup_steps=0,
        schedule="constant",
        precision=precision,
    )
    return BaselineLearner(policy, method, every[:0], _BATCH_SIZE, training)


class OnlineLearner:
    """One of its steps is a round of updates and a round of play. The first round is random.

    There is one update for each step played. No episode spans two rounds, so a checkpoint needs
    no simulator state.
    """

    def __init__(self, task: Task, seed: int) -> None:
        if task.layout.images:
            raise InputError(f"SAC takes no images, and {task.environment} shows them.")
        self.task, self.seed = task, seed
        self.updates = 0
        # The buffer does not keep reported successes.
        self.episodes = replace(self._play_round(0), origin=REGENERATED, reported_successes=None)
        self.learner = sac_learner(self.episodes, seed)

    def update(self, step: int) -> dict[str, float]:
        learner, episodes = self.learner, self.episodes
        every = np.arange(len(episodes))
        learner.method.data = Transitions(episodes, every, learner.policy.scaling)
        loss = fmean(learner.update(each)["loss"] for each in range(self.updates, episodes.steps))
        self.updates = episodes.steps
        if np.isfinite(loss):
            self._append(self._play_round(step + 1))
        return {"loss": loss}

    def validate(self) -> dict[str, float]:
        return {}

    def state(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self.episodes, name) for name in _BUFFER}
        arrays["terminated"] = arrays["terminated"].astype(np.uint8)
        buffer = {f"buffer.{name}": torch.from_numpy(array) for name, array in arrays.items()}
        return self.learner.state() | buffer | {"updates": torch.tensor(self.updates)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.learner.restore(tensors)
        self.updates = int(tensors["updates"])
        self._keep({name: tensors[f"buffer.{name}"].numpy() for name in _BUFFER})

    def _append(self, more: Episodes) -> None:
        kept, more = self.episodes, replace(more, offsets=more.offsets[1:] + self.episodes.steps)
        self._keep({n: np.concatenate([getattr(kept, n), getattr(more, n)]) for n in _BUFFER})

    def _keep(self, arrays: dict[str, Any]) -> None:
        ended = arrays.pop("terminated").astype(bool)
        self.episodes = replace(self.episodes, **arrays, terminated=ended, truncated=~ended)

    def _play_round(self, index: int) -> Episodes:
        task, seed = self.task, int(draw_seeds(self.seed, Stream.EXPLORATION, 1, index)[0])

        def make_actor(seeds: Array) -> BatchActor:
            if index == 0:
                return RandomActor(task.action_space, seeds)
            return _Explorer(self.learner, generator(int(seeds[0]), Stream.EXPLORATION))

        def play(seeds: Array) -> Played:
            return rollout(task, lambda each: make_actor(seeds[each]), seeds, record=True)

        played = play_steps(play, _ROUND_STEPS, seed, 1)
        # D4RL cut the episode in play. With negative rewards, that piece would pass for the best.
        return as_episodes(played.cut(_ROUND_STEPS) if task.body else played, task)


class _Explorer:
    def __init__(self, learner: BaselineLearner, random: np.random.Generator) -> None:
        self.method, self.scaling, self.random = learner.method, learner.policy.scaling, random

    @torch.inference_mode()
    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        assert isinstance(self.method, SoftActorCritic)
        inputs = self.scaling.scale_observations(torch.from_numpy(observations), 1)
        mean, log_deviation = self.method.policy(inputs)
        noise = torch.from_numpy(self.random.standard_normal(mean.shape, np.float32))
        return self.scaling.to_actions((mean + log_deviation.exp() * noise).tanh()).numpy()
