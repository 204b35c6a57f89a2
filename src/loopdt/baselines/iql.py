"""Implicit Q-learning (Kostrikov et al. 2021), which asks Q about logged actions only."""

import torch
from torch import Tensor, nn

from loopdt.baselines.core import Gaussian, QLearning, bellman_error
from loopdt.baselines.transitions import Transition

_LARGEST_WEIGHT = 100


class ImplicitCritic(QLearning):
    """IQL's Q and value, which need no policy."""

    def build(self) -> None:
        super().build()
        self.value = self.perceptron(self.observation_size, 1)

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        with torch.no_grad():
            next_values = self.value(batch.next_observations)[:, 0]
        values = self.critics(batch.observations, batch.actions)
        advantages = self.advantages(batch.observations, batch.actions)
        sides = torch.where(advantages > 0, self.config.expectile, 1 - self.config.expectile)
        return {
            "value": (sides * advantages.square()).mean(),
            "critic": bellman_error(values, self.backup(batch, next_values)),
            **self.policy_losses(batch, advantages.detach()),
        }

    def advantages(self, observations: Tensor, actions: Tensor) -> Tensor:
        worth = self.target_critics(observations, actions).amin(0)
        return worth - self.value(observations)[..., 0]

    def policy_losses(self, batch: Transition, advantages: Tensor) -> dict[str, Tensor]:
        return {}


class ImplicitQLearning(ImplicitCritic):
    def build(self) -> None:
        super().build()
        self.spread = nn.Parameter(torch.zeros(self.action_size))

    def policy_losses(self, batch: Transition, advantages: Tensor) -> dict[str, Tensor]:
        weights = (self.config.inverse_temperature * advantages).exp().clamp(max=_LARGEST_WEIGHT)
        policy = Gaussian.bounded(self.network.body(batch.observations).tanh(), self.spread)
        return {"actor": -(weights * policy.log_density(batch.actions)).mean()}
