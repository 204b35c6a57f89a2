"""Conservative Q-learning (Kumar et al. 2020): CQL(H), with a fixed weight."""

import math

import torch
from torch import Tensor

from loopdt.baselines.core import Method, before_tanh, bellman_error
from loopdt.baselines.sac import SoftActorCritic
from loopdt.baselines.transitions import Transition
from loopdt.training.objective import step_losses

_SAMPLES = 10  # from each of three proposals


class ConservativeQLearning(SoftActorCritic):
    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        policy = self.policy(batch.observations)
        with torch.no_grad():
            following = self.policy(batch.next_observations)
            next_actions = following.sample().tanh()
            next_values = self.target_critics(batch.next_observations, next_actions).amin(0)

            # The log of the integral of exp(Q) over actions, by importance sampling.
            uniform = torch.rand(_SAMPLES, *batch.actions.shape, device=next_values.device) * 2 - 1
            proposed = [uniform]
            log_densities = [torch.full_like(uniform[..., 0], self.action_size * math.log(0.5))]
            for proposal in (policy, following):
                raw = proposal.sample(_SAMPLES)
                proposed.append(raw.tanh())
                log_densities.append(proposal.log_density_after_tanh(raw))
        scored = self.critics(batch.observations, torch.cat([batch.actions[None], *proposed]))
        values, soft_maximum = scored[:, 0], (scored[:, 1:] - torch.cat(log_densities)).logsumexp(1)

        raw = policy.sample()
        log_density = policy.log_density_after_tanh(raw)
        if step < self.config.cloning_steps:
            worth = policy.log_density_after_tanh(before_tanh(batch.actions))
        else:
            worth = self.critics.judge(batch.observations, raw.tanh())
        return {
            "critic": bellman_error(values, self.backup(batch, next_values)),
            "penalty": self.config.penalty_weight * (soft_maximum - values).mean(-1).sum(),
            "actor": (self.temperature * log_density - worth).mean(),
            "temperature": self.temperature_loss(log_density),
        }


class DiscreteConservativeQLearning(Method):
    """The penalty on Double DQN. The policy's network is Q, and it takes the best action.

    An action of several choices is worth the mean of their values.
    """

    def build(self) -> None:
        self.target_critic = self.target_of(self.network.body)

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        with torch.no_grad():
            best = self.data.scaling.likeliest(self.network.body(batch.next_observations))
            next_values = self._value_of(self.target_critic(batch.next_observations), best)
        every = self.network.body(batch.observations)
        values = self._value_of(every, batch.actions)
        # logsumexp(Q) - Q(logged action) is the cross-entropy of Q read as logits.
        gaps = step_losses(every[None], batch.actions[None], self.network.choices)
        return {
            "critic": bellman_error(values, self.backup(batch, next_values)),
            "penalty": self.config.penalty_weight * gaps.mean(),
        }

    def _value_of(self, every: Tensor, actions: Tensor) -> Tensor:
        taken = actions.view(len(every), -1).split(1, 1)
        pairs = zip(every.split(self.network.choices, 1), taken, strict=True)
        return torch.cat([values.gather(1, option) for values, option in pairs], 1).mean(1)
