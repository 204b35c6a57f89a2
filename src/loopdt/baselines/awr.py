"""Advantage-weighted regression (Peng et al. 2019)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopdt.baselines.core import Method
from loopdt.baselines.transitions import Transition

_LAMBDA = 0.95
_LARGEST_WEIGHT = 20
_ACTION_DEVIATION, _BOUND_WEIGHT = 0.2, 10
_STEPS_PER_ITERATION, _CHUNK_ROWS = 500, 4096


class AdvantageWeightedRegression(Method):
    returns: Tensor
    weights: Tensor

    def build(self) -> None:
        self.value = self.perceptron(self.observation_size, 1)
        self.register_buffer("returns", torch.zeros(len(self.data)))
        self.register_buffer("weights", torch.zeros(len(self.data)))

    def losses(self, batch: Transition, step: int) -> dict[str, Tensor]:
        if step % _STEPS_PER_ITERATION == 0:
            self._reweigh()
        positions = self.data.tensor(batch.positions)
        mean = self.network.body(batch.observations)
        surprise = ((batch.actions - mean) / _ACTION_DEVIATION).square().sum(-1) / 2
        return {
            "value": F.mse_loss(self.value(batch.observations)[:, 0], self.returns[positions]),
            "actor": (self.weights[positions] * surprise).mean(),
            "bound": _BOUND_WEIGHT * (mean.abs() - 1).relu().square().sum(-1).mean() / 2,
        }

    @torch.no_grad()
    def _reweigh(self) -> None:
        """Every step's TD(lambda) return under today's value, and its weight."""
        from scipy.signal import lfilter  # slow to import, and only this method needs it

        data, values, errors = self.data, [], []
        for first in range(0, len(data), _CHUNK_ROWS):
            batch = data.gather(np.arange(first, min(first + _CHUNK_ROWS, len(data))))
            values.append(self.value(batch.observations)[:, 0])
            errors.append(
                self.backup(batch, self.value(batch.next_observations)[:, 0]) - values[-1]
            )

        # A decaying sum over all later rows, less what leaks in from the next episode.
        decay = self.config.discount * _LAMBDA
        sums = lfilter([1], [1, -decay], torch.cat(errors).double().numpy(force=True)[::-1])[::-1]
        remaining = data.episodes.offsets[data.owners + 1] - data.rows
        leaks = decay**remaining * np.append(sums, 0)[np.arange(len(data)) + remaining]
        advantages = data.tensor(sums - leaks).float()

        self.returns.copy_(torch.cat(values) + advantages)
        standardized = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        weights = (self.config.inverse_temperature * standardized).exp()
        self.weights.copy_(weights.clamp(max=_LARGEST_WEIGHT))
