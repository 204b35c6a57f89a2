"""The training loop, for any method that can supply an update."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from torch import Tensor

from loopdt.specs.errors import DivergenceError
from loopdt.training.config import SessionConfig


class Learner(Protocol):
    def update(self, step: int) -> dict[str, float]:
        """Take one step, whose randomness depends on `step` alone. Returns at least "loss"."""

    def validate(self) -> dict[str, float]: ...

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to continue exactly."""

    def restore(self, tensors: dict[str, Tensor]) -> None: ...


@dataclass
class Progress:
    step: int = 0
    train_seconds: float = 0.0  # in updates only


def fit(
    learner: Learner,
    progress: Progress,
    steps: int,
    config: SessionConfig,
    *,
    log: Callable[[Mapping[str, Any]], None],
    save: Callable[[Progress], None],
    play: Callable[[], Mapping[str, float]] | None,
    on_step: Callable[[int, Mapping[str, float]], None],
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Advance `progress` to `steps`, or until `until` holds.

    Whatever stops it early leaves the last checkpoint alone.
    """
    saved = progress.step
    updates: list[dict[str, float]] = []
    while progress.step < steps and not until():
        started = time.perf_counter()
        updates.append(learner.update(progress.step))
        progress.train_seconds += time.perf_counter() - started
        step = progress.step = progress.step + 1
        _require_finite(updates[-1], step, saved)

        playing = step * config.rollouts // steps > (step - 1) * config.rollouts // steps
        saving = step == steps or step % config.checkpoint_every == 0 or bool(play and playing)
        metrics = {}
        if saving or step % config.log_every == 0:
            metrics = {name: fmean(update[name] for update in updates) for name in updates[0]}
            updates.clear()
        if saving:
            metrics |= learner.validate()
            # The loss was measured before the update, so it does not vouch for these weights.
            largest = sum(tensor.abs().max().item() for tensor in learner.state().values())
            _require_finite({**metrics, "weight": largest}, step, saved)
        try:
            if play and playing:
                metrics |= play()
        finally:  # an environment that fails must not cost any training
            if metrics:
                log({"step": step, **metrics, "train_seconds": progress.train_seconds})
            if saving:
                save(progress)
                saved = step
        on_step(step, metrics)


def _require_finite(metrics: Mapping[str, float], step: int, saved: int) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            kept = (
                f"The checkpoint of step {saved} is kept" if saved else "It had no checkpoint yet"
            )
            raise DivergenceError(
                f"Training stopped at step {step}: the {name.replace('_', ' ')} is not finite "
                f"({value}). {kept}. Start a new run with a lower learning rate."
            )
