"""Critics that steer a transformer's action loss.

What they say of a batch is relative to that batch, so no task has a scale to tune.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopdt.baselines.core import QLearning, bellman_error
from loopdt.baselines.iql import ImplicitCritic
from loopdt.baselines.transitions import Transition
from loopdt.specs.arrays import Batch
from loopdt.training.objective import step_losses

_ACTION_NOISE = 0.1  # of their range, as in TD3, so that no narrow peak of Q is exploited
_STAND_IN_BATCH_SIZE = 128
_LARGEST_LOG_WEIGHT = 3
_TINY = 1e-12


class ContinuousGuide(QLearning):
    """Q of a small stand-in for the transformer, which is steered in the same way.

    IQL's value assumes the best logged action at every later step, and not the policy's. Steered
    by it, Hopper and Walker2d fall far more often.
    """

    lowest: Tensor
    highest: Tensor

    def build(self) -> None:
        super().build()
        self.stand_in = self.perceptron(self.observation_size, self.action_size)
        # Q knows nothing past the log's range. That is not ±1 with a parent's scaling, or tanh's.
        actions = self.data.episodes.actions
        limits = self.data.tensor(np.stack([actions.min(0), actions.max(0)]))
        lowest, highest = self.data.scaling.scale_actions(limits, 1)
        self.register_buffer("lowest", lowest, persistent=False)
        self.register_buffer("highest", highest, persistent=False)

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        with torch.no_grad():
            following = self.stand_in(batch.next_observations)
            noise = _ACTION_NOISE * (self.highest - self.lowest) * torch.randn_like(following)
            following = (following + noise).clamp(self.lowest, self.highest)
            next_values = self.target_critics(batch.next_observations, following).amin(0)
        values = self.critics(batch.observations, batch.actions)
        return {"critic": bellman_error(values, self.backup(batch, next_values))}

    def stand_in_loss(self, batch: Batch) -> Tensor:
        """On the transformer's batch, so that the two favour the same episodes."""
        drawn = batch.mask.flatten().float().multinomial(_STAND_IN_BATCH_SIZE, replacement=True)
        batch = Batch(*(part.flatten(0, 1)[None, drawn] for part in batch))
        return self.action_losses(self.stand_in(batch.observations), batch).mean()

    def action_losses(self, predicted: Tensor, batch: Batch) -> Tensor:
        """Against the logged actions, moved the way that Q rises from the predicted ones.

        Their gradient is that of the squared error minus w Q. The mean move is `guidance` times
        the policy's own error, so it is large where the log tried many actions.
        """
        chosen = predicted.detach()
        inside = chosen.clamp(self.lowest, self.highest).requires_grad_()
        worth = self.target_critics(batch.observations, inside).amin(0)
        (slopes,) = torch.autograd.grad(worth.sum(), inside)
        steepness = slopes[batch.mask].square().mean(-1).sqrt().mean()
        error = (chosen - batch.actions)[batch.mask].square().mean().sqrt()
        moves = self.config.guidance * error / (steepness + _TINY) * slopes
        outward = moves * (chosen - inside.detach()) > 0
        return step_losses(predicted, batch.actions + moves.masked_fill(outward, 0), choices=[])


class DiscreteGuide(ImplicitCritic):
    """Choices have no slope, so it weighs the logged ones. None that the log lacks can gain."""

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        return super().losses(batch._replace(actions=self._one_hot(batch.actions, 1)), step)

    def action_losses(self, predicted: Tensor, batch: Batch) -> Tensor:
        losses = step_losses(predicted, batch.actions, self.data.scaling.choices)
        return self._weights(batch) * losses

    @torch.no_grad()
    def _weights(self, batch: Batch) -> Tensor:
        advantages = self.advantages(batch.observations, self._one_hot(batch.actions, 2))
        real = advantages[batch.mask]
        standardized = (advantages - real.mean()) / (real.std(correction=0) + _TINY)
        weights = (2 * self.config.guidance * standardized).clamp(max=_LARGEST_LOG_WEIGHT).exp()
        return weights / weights[batch.mask].mean()

    def _one_hot(self, actions: Tensor, leading: int) -> Tensor:
        taken = actions.reshape(*actions.shape[:leading], -1).unbind(-1)
        pairs = zip(taken, self.data.scaling.choices, strict=True)
        return torch.cat([F.one_hot(*pair) for pair in pairs], -1).float()
