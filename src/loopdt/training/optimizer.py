"""AdamW by torch's fused kernel. Its optimiser classes would import its compiler, for a second."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_MOMENTS = "step", "exp_avg", "exp_avg_sq"


@dataclass
class Group:
    parameters: dict[str, nn.Parameter]
    rate: Callable[[float], float] = float
    """Its learning rate, given the schedule's."""
    weight_decay: float = 0


class AdamW:
    def __init__(self, groups: list[Group], second_moment_decay: float = 0.999) -> None:
        self.groups, self.second_moment_decay = groups, second_moment_decay
        self.moments: dict[str, list[Tensor]] = {}
        """A parameter that no gradient has reached yet has none."""

    @torch.no_grad()
    def step(self, scheduled_rate: float) -> None:
        """Move the parameters that have a gradient, and clear it."""
        for group in self.groups:
            rows = []
            for name, parameter in group.parameters.items():
                if (gradient := parameter.grad) is not None:
                    if name not in self.moments:
                        self.moments[name] = _zero_moments(parameter)
                    rows.append((parameter, gradient, *self.moments[name]))
                    parameter.grad = None
            if rows:
                parameters, gradients, steps, means, squares = map(list, zip(*rows, strict=True))
                adamw(
                    *(parameters, gradients, means, squares, [], steps),
                    lr=group.rate(scheduled_rate),
                    weight_decay=group.weight_decay,
                    beta1=0.9,
                    beta2=self.second_moment_decay,
                    eps=1e-8,
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                )

    def state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{moment}.{name}": tensor
            for name, tensors in self.moments.items()
            for moment, tensor in zip(_MOMENTS, tensors, strict=True)
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.moments = {
            name: _zero_moments(parameter)
            for group in self.groups
            for name, parameter in group.parameters.items()
            if f"optimizer.step.{name}" in tensors
        }
        for key, tensor in self.state().items():
            tensor.copy_(tensors[key])


def _zero_moments(parameter: Tensor) -> list[Tensor]:
    return [parameter.new_zeros(()), torch.zeros_like(parameter), torch.zeros_like(parameter)]
