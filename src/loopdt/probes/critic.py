"""The return head as a critic: its chance of success along random Key-to-Door episodes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopdt.acting.collection import play_randomly
from loopdt.acting.rollout import Played
from loopdt.envs.key_to_door import chances_of_random_play, touches
from loopdt.envs.task import Task
from loopdt.models.block import Attention
from loopdt.models.cache import TOKENS_PER_STEP
from loopdt.models.transformer import DecisionTransformer
from loopdt.policy.policy import Policy
from loopdt.probes.replay import decisions
from loopdt.specs.arrays import Array
from loopdt.specs.seeds import Stream, draw_seeds

_PLAYED, _PER_CASE = 20_000, 64


@dataclass(frozen=True)
class Case:
    """The episodes with one outcome. The lists are of the first of them, with a value a step."""

    episodes: int
    error: float
    """The mean distance between the head's chance and the exact one, over all their steps."""
    predicted: list[float]
    exact: list[float]
    attention: list[float]
    """The share that each step's tokens get, as a mean over the predictions that can see them."""
    key_step: int | None
    door_step: int | None
    """The step whose move first touches it."""


@dataclass(frozen=True)
class Critique:
    cases: dict[str, Case]

    @property
    def error(self) -> float:
        """The cases count alike. Among random episodes, always saying 0 would look good."""
        return fmean(case.error for case in self.cases.values())

    def to_json(self) -> dict[str, Any]:
        return {"error": self.error, "cases": {k: vars(case) for k, case in self.cases.items()}}

    def __str__(self) -> str:
        each = ", ".join(f"{case.error:.3f} with {name}" for name, case in self.cases.items())
        return (
            f"If the log was random play, the critic's chance of success is off by "
            f"{self.error:.3f}:\n  {each}"
        )


def critique(policy: Policy, task: Task, seed: int) -> Critique:
    assert task.room_size
    played = play_randomly(task, draw_seeds(seed, Stream.EVALUATION, _PLAYED))
    key, door = touches(played.observations, played.actions, _PLAYED, task.room_size).T
    members = {
        "no key": key < 0,
        "key but no door": (key >= 0) & (door < 0),
        "key and door": (key >= 0) & (door >= 0),
    }
    cases = {}
    for name, member in members.items():
        if len(chosen := np.flatnonzero(member)[:_PER_CASE]):
            own = played.select(chosen)
            exact = chances_of_random_play(
                own.observations, own.actions, len(chosen), task.room_size
            )
            predicted, attention = _forecast(policy, task, own)
            cases[name] = Case(
                len(chosen),
                float(abs(predicted - exact).mean()),
                *(each.tolist() for each in (predicted[0], exact[0], attention)),
                *(int(step) if (step := steps[chosen[0]]) >= 0 else None for steps in (key, door)),
            )
    return Critique(cases)


@torch.inference_mode()
def _forecast(policy: Policy, task: Task, played: Played) -> tuple[Array, Array]:
    """(episodes, steps) chances of success, and (steps,) attention in the first episode."""
    network = policy.eval().transformer("A critic")
    assert network.return_head
    wins = network.return_head.values * policy.scaling.return_scale > 0.5
    steps = int(played.lengths[0])
    chances, attention = np.empty(len(played.rewards)), np.full((steps, steps), np.nan)
    for rows, window in decisions(policy, task, played, target=0):
        with _watching_attention(network) as weights:
            states = network.states(None, *window[1:4], output="newest-step")
        drawn = network.return_head(states).softmax(-1)[:, wins].sum(-1).numpy(force=True)
        # The head learned the odds among training's draws, which favour successes.
        chances[rows] = drawn / (drawn + (1 - drawn) * policy.info.success_oversampling)
        if (step := rows[0]) < steps:
            by_token = F.pad(torch.stack(weights).mean(0), (0, 1))  # the last action has no token
            by_step = by_token.view(-1, TOKENS_PER_STEP).sum(1).numpy(force=True)
            attention[step, step + 1 - len(by_step) : step + 1] = by_step
    return chances.reshape(-1, steps), np.nanmean(attention, 0)


@contextmanager
def _watching_attention(network: DecisionTransformer) -> Iterator[list[Tensor]]:
    """Fills with the first window's newest token's weights, for each block application."""
    weights: list[Tensor] = []

    def keep(module: object, inputs: object, probabilities: Tensor) -> None:
        weights.append(probabilities[: network.config.heads, -1].mean(0))

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, Attention):
                hooks.enter_context(module.dropout.register_forward_hook(keep))
        yield weights
