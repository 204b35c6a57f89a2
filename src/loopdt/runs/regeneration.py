"""Regenerates medium-replay data: when SAC stops, and how it resumes."""

import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from gymnasium.spaces import Box

from loopdt.baselines.online import OnlineLearner
from loopdt.data.episodes import Episodes
from loopdt.envs.task import Task
from loopdt.files import reading
from loopdt.policy.tensor_file import read_tensors, write_tensors
from loopdt.specs.errors import InputError, LoopdtWarning
from loopdt.specs.spaces import describe_actions
from loopdt.training.config import SessionConfig
from loopdt.training.loop import Progress, fit

_FORMAT, _VERSION = "loopdt SAC checkpoint", 1
_MAX_STEPS = 1_000_000  # rlkit's buffer, past which it would no longer be whole
_SESSION = SessionConfig(log_every=1, checkpoint_every=5, rollouts=0)


def regenerate(
    task: Task,
    count: int | None,
    steps: int | None,
    seed: int,
    checkpoint: Path | None,
    on_round: Callable[[Episodes], None] | None,
) -> Episodes:
    """SAC's buffer, once it has `count` episodes, or `steps` steps, or else D4RL's mean episode."""
    space = task.action_space
    if not (isinstance(space, Box) and space.is_bounded()):
        raise InputError(
            f"SAC needs continuous actions with bounds, and those of {task.environment} are "
            f"{describe_actions(space)}. Use --policy random, or a trained run."
        )
    if (steps or count or 0) > _MAX_STEPS:
        raise InputError(f"SAC keeps at most {_MAX_STEPS:,} steps. Ask for fewer.")
    enough = _stopping_rule(task, count, steps)

    threads = torch.get_num_threads()
    # The number of threads changes the rounding, and a seed should give one data set.
    torch.set_num_threads(1)
    try:
        episodes = _train(OnlineLearner(task, seed), enough, checkpoint, on_round)
    finally:
        torch.set_num_threads(threads)
    if not enough(episodes):
        message = f"SAC stopped at its limit of {_MAX_STEPS:,} steps, short of what was asked."
        warnings.warn(message, LoopdtWarning, stacklevel=3)
    return episodes.first(int(episodes.offsets.searchsorted(steps)) if steps else count)


def _stopping_rule(task: Task, count: int | None, steps: int | None) -> Callable[[Episodes], bool]:
    if count or steps:
        return lambda episodes: len(episodes) >= (count or 0) and episodes.steps >= (steps or 0)
    body, normalize = task.body, task.normalize
    if body is None or normalize is None:
        raise InputError(
            f"D4RL has no data of {task.environment} for SAC to match. Say when to stop, with "
            "--steps or --episodes."
        )
    return lambda episodes: normalize(episodes.returns.mean()) >= body.medium_replay.mean_score


def _train(
    learner: OnlineLearner,
    enough: Callable[[Episodes], bool],
    checkpoint: Path | None,
    on_round: Callable[[Episodes], None] | None,
) -> Episodes:
    identity = {"environment": str(learner.task.environment), "seed": learner.seed}
    progress = Progress()
    if checkpoint and checkpoint.exists():
        with reading(checkpoint, "Remove it to start again."):
            tensors, record = read_tensors(checkpoint, _FORMAT, _VERSION)
            if record["identity"] != identity:
                raise InputError(
                    "{} holds SAC's progress in {environment} with seed {seed}. Repeat those to "
                    "resume it, or choose another name.".format(checkpoint, **record["identity"])
                )
            learner.restore(tensors)
            progress = Progress(**record["progress"])

    def save(progress: Progress) -> None:
        if checkpoint:
            record = {"format": _FORMAT, "version": _VERSION, "identity": identity}
            write_tensors(checkpoint, learner.state(), {**record, "progress": asdict(progress)})

    fit(
        learner,
        progress,
        _MAX_STEPS,  # more rounds than there can be
        _SESSION,
        log=lambda line: None,
        save=save,
        play=None,
        on_step=lambda step, metrics: on_round(learner.episodes) if on_round else None,
        until=lambda: enough(learner.episodes) or learner.episodes.steps >= _MAX_STEPS,
    )
    return learner.episodes
