"""Single steps of episodes, with what followed them, in a network's units."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopdt.data.episodes import Episodes
from loopdt.policy.scaling import Scaling
from loopdt.specs.arrays import Array


class Transition(NamedTuple):
    """One row for each step drawn."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    continues: Tensor  # 0 where the task ended the episode. A time-out bootstraps.
    positions: Array  # among the steps of its `Transitions`


class Transitions:
    """The steps of the chosen episodes, in order.

    With a `span` over 1, a transition runs on for that many steps, or to its episode's end. Its
    reward is their discounted sum, and `continues` holds the discount of the further steps.
    """

    def __init__(
        self,
        episodes: Episodes,
        chosen: Array,
        scaling: Scaling,
        span: int = 1,
        discount: float = 1,
    ) -> None:
        self.episodes, self.scaling = episodes, scaling
        self.owners = np.repeat(chosen, episodes.lengths[chosen])
        self.rows = episodes.rows_of(chosen)
        self.discounts = np.float32(discount) ** np.arange(span, dtype=np.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def gather(self, positions: Array) -> Transition:
        episodes, scaling = self.episodes, self.scaling
        rows, owners = self.rows[positions], self.owners[positions]
        ends = episodes.offsets[owners + 1] - 1
        spanned = rows[:, None] + np.arange(len(self.discounts))
        inside = np.minimum(spanned, ends[:, None])
        rewards = (episodes.rewards[inside] * (spanned == inside)) @ self.discounts
        reached = inside[:, -1]
        last = reached == ends
        # Where a log lacks an episode's final observation, the one before stands in for it.
        # Dropping the step would lose its reward, which may be the only one.
        observations = episodes.observations[np.stack([rows, reached + ~last])]
        if episodes.final_observations is not None:
            observations[1, last] = episodes.final_observations[owners[last]]
        continues = self.discounts[reached - rows] * ~(last & episodes.terminated[owners])
        before, after = scaling.scale_observations(self.tensor(observations), 2)
        return Transition(
            before,
            scaling.scale_actions(self.tensor(episodes.actions[rows]), 1),
            self.tensor(rewards) / scaling.return_scale,
            after,
            self.tensor(continues),
            positions,
        )

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.scaling.return_scale.device)
