"""Soft actor-critic (Haarnoja et al. 2018), with a learned temperature."""

import torch
from torch import Tensor, nn

from loopdt.baselines.core import ActorCritic, bellman_error
from loopdt.baselines.transitions import Transition


class SoftActorCritic(ActorCritic):
    def build(self) -> None:
        super().build()
        self.log_temperature = nn.Parameter(torch.zeros(()))

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.detach().exp()

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        with torch.no_grad():
            following = self.policy(batch.next_observations)
            raw = following.sample()
            next_values = self.target_critics(batch.next_observations, raw.tanh()).amin(0)
            next_values -= self.temperature * following.log_density_after_tanh(raw)
        values = self.critics(batch.observations, batch.actions)

        policy = self.policy(batch.observations)
        raw = policy.sample()
        log_density = policy.log_density_after_tanh(raw)
        worth = self.critics.judge(batch.observations, raw.tanh())
        return {
            "critic": bellman_error(values, self.backup(batch, next_values)),
            "actor": (self.temperature * log_density - worth).mean(),
            "temperature": self.temperature_loss(log_density),
        }

    def temperature_loss(self, log_density: Tensor) -> Tensor:
        """Steers the policy's entropy toward minus the size of the action."""
        return self.log_temperature * (self.action_size - log_density.detach().mean())
