"""Optional places to send metrics."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from loopdt.specs.errors import InputError
from loopdt.training.config import Tracker

Log = Callable[[Mapping[str, Any]], None]


@contextmanager
def open_trackers(
    names: tuple[Tracker, ...], folder: Path, run_id: str, settings: Mapping[str, Any], step: int
) -> Iterator[list[Log]]:
    """A log for each tracker. A run that resumes from `step` continues its curves."""
    with ExitStack() as stack:
        logs = []
        if "tensorboard" in names:
            logs.append(stack.enter_context(_tensorboard(folder, step)))
        if "wandb" in names:
            logs.append(stack.enter_context(_wandb(folder, run_id, settings)))
        yield logs


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(line: Mapping[str, Any]) -> None:
        for name, value in line.items():
            if name != "step":
                writer.add_scalar(name, value, line["step"])

    with SummaryWriter(folder / "tensorboard", purge_step=step + 1) as writer:
        yield log


@contextmanager
def _wandb(folder: Path, run_id: str, settings: Mapping[str, Any]) -> Iterator[Log]:
    # The user asked to send metrics, not error reports. W&B's system metadata probe also queries
    # cloud metadata addresses. Each stays off unless its variable is set.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    privacy_settings = {} if "WANDB_X_DISABLE_META" in os.environ else {"x_disable_meta": True}

    import wandb

    try:
        run = wandb.init(
            dir=folder,
            id=run_id,
            name=folder.name,
            config=dict(settings),
            resume="allow",
            settings=privacy_settings,
        )
    except wandb.errors.Error as error:
        raise InputError(f"Weights & Biases did not start: {error}") from error
    with run:
        # W&B's own step cannot go back to a checkpoint, so ours is the x axis.
        run.define_metric("*", step_metric="step")
        yield lambda line: run.log(dict(line))
