"""BRAC-v (Wu et al. 2019): leaving the logged policy costs the actor, and lowers the value too."""

import torch
from torch import Tensor

from loopdt.baselines.core import ActorCritic, Gaussian, before_tanh, bellman_error
from loopdt.baselines.transitions import Transition


class BehaviorRegularizedActorCritic(ActorCritic):
    def build(self) -> None:
        super().build()
        self.clone = self.perceptron(self.observation_size, 2 * self.action_size)

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        weight = self.config.penalty_weight
        with torch.no_grad():
            following = self.policy(batch.next_observations)
            next_actions = following.sample().tanh()
            next_values = self.target_critics(batch.next_observations, next_actions).amin(0)
            next_values -= weight * following.divergence(self._behavior(batch.next_observations))
        values = self.critics(batch.observations, batch.actions)

        policy, behavior = self.policy(batch.observations), self._behavior(batch.observations)
        actor = weight * policy.divergence(Gaussian(*map(Tensor.detach, behavior)))
        if step >= self.config.cloning_steps:
            actor = actor - self.critics.judge(batch.observations, policy.sample().tanh())
        return {
            "behavior": -behavior.log_density(before_tanh(batch.actions)).mean(),
            "critic": bellman_error(values, self.backup(batch, next_values)),
            "actor": actor.mean(),
        }

    def _behavior(self, observations: Tensor) -> Gaussian:
        return Gaussian.bounded(*self.clone(observations).chunk(2, -1))
