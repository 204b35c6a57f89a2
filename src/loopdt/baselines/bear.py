"""BEAR (Kumar et al. 2019): maximise Q, with the policy held to the logged actions' support.

BEAR acts on the best of its actor's samples under Q. The saved policy learns to give that action.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopdt.baselines.core import Gaussian, QLearning, bellman_error
from loopdt.baselines.transitions import Transition

_TARGET_SAMPLES, _DISCREPANCY_SAMPLES = 10, 4
_PESSIMISM = 0.75
_ALLOWED_DISCREPANCY, _KERNEL_WIDTH = 0.05, 20
_LOG_MULTIPLIERS = -5, 10
_LATENT_CLIP = 0.5


class Bear(QLearning):
    def build(self) -> None:
        super().build()
        self.actor = self.perceptron(self.observation_size, 2 * self.action_size)
        self.latent_size = 2 * self.action_size
        self.encoder = self.perceptron(
            self.observation_size + self.action_size, 2 * self.latent_size
        )
        self.decoder = self.perceptron(self.observation_size + self.latent_size, self.action_size)
        self.log_multiplier = nn.Parameter(torch.zeros(()))

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        observations = batch.observations
        with torch.no_grad():
            next_actions = self._propose(batch.next_observations).sample(_TARGET_SAMPLES).tanh()
            low, high = self.target_critics(batch.next_observations, next_actions).aminmax(dim=0)
            next_values, best = high.lerp(low, _PESSIMISM).max(0)
            best_actions = next_actions.take_along_dim(best[None, :, None], 0)[0]
            shape = _DISCREPANCY_SAMPLES, len(observations), self.latent_size
            latents = torch.randn(shape, device=low.device).clamp(-_LATENT_CLIP, _LATENT_CLIP)
            likely = self._decode(observations, latents)
        values = self.critics(observations, batch.actions)

        raw = self._propose(observations).sample(_DISCREPANCY_SAMPLES)
        excess = mean_discrepancy(raw, likely, self.config.kernel).mean() - _ALLOWED_DISCREPANCY
        multiplier = self.log_multiplier.exp()
        actor = multiplier.detach() * excess
        if step >= self.config.cloning_steps:
            actor = actor - self.critics.judge(observations, raw[0].tanh()).mean()
        return {
            "behavior": self._behavior_loss(batch),
            "critic": bellman_error(values, self.backup(batch, next_values)),
            "actor": actor,
            "multiplier": -multiplier * excess.detach(),
            "policy": F.mse_loss(self.network.body(batch.next_observations).tanh(), best_actions),
        }

    def after_step(self) -> None:
        super().after_step()
        self.log_multiplier.detach().clamp_(*_LOG_MULTIPLIERS)

    def _propose(self, observations: Tensor) -> Gaussian:
        return Gaussian.bounded(*self.actor(observations).chunk(2, -1))

    def _behavior_loss(self, batch: Transition) -> Tensor:
        """A variational autoencoder of the logged actions."""
        encoded = self.encoder(torch.cat([batch.observations, batch.actions], -1))
        posterior = Gaussian.bounded(*encoded.chunk(2, -1))
        prior = Gaussian(*torch.zeros_like(encoded).chunk(2, -1))
        rebuilt = self._decode(batch.observations, posterior.sample()).tanh()
        divergence = posterior.divergence(prior).mean() / self.latent_size
        return F.mse_loss(rebuilt, batch.actions) + divergence / 2

    def _decode(self, observations: Tensor, latents: Tensor) -> Tensor:
        return self.decoder(torch.cat([observations.expand(*latents.shape[:-1], -1), latents], -1))


def mean_discrepancy(first: Tensor, second: Tensor, kernel: str) -> Tensor:
    """(rows,) the MMD of two (samples, rows, size) sets."""

    def similarity(left: Tensor, right: Tensor) -> Tensor:
        gaps = left[:, None] - right[None]
        distances = (gaps.square() if kernel == "gaussian" else gaps.abs()).sum(-1)
        return (distances / (-2 * _KERNEL_WIDTH)).exp().mean((0, 1))

    squared = similarity(first, first) + similarity(second, second) - 2 * similarity(first, second)
    return (squared.clamp(min=0) + 1e-6).sqrt()
