"""Estimates the peak memory of rollouts, so that an oversized request fails before it allocates."""

import math

import numpy as np

from loopdt.envs.task import Task
from loopdt.specs.memory import check_memory

# Recorded steps exist in their batches, in the joined arrays and, if episodes are then selected or
# replaced, in the selection.
_RECORDING_COPIES = 3
_REWARD_AND_INDEX_BYTES = 16
# Seed, return, length and flags, as arrays, and in an evaluation also as Python lists and JSON.
_RECORDED_EPISODE_BYTES, _EVALUATED_EPISODE_BYTES = 40, 300


def check_recording_memory(
    task: Task, episode_count: int, step_count: float, *, spooled: bool
) -> None:
    """Raises `InputError` if the episodes do not fit. `spooled` observations are on disk."""
    observation_bytes = _get_observation_bytes(task)
    action_bytes = 8 * math.prod(task.action_space.shape or ())
    step_bytes = (0 if spooled else observation_bytes) + action_bytes + _REWARD_AND_INDEX_BYTES
    episode_bytes = observation_bytes + _RECORDED_EPISODE_BYTES
    episodes = f" (episodes={episode_count:,})" if episode_count > 1 else ""
    check_memory(
        _RECORDING_COPIES * (step_count * step_bytes + episode_count * episode_bytes),
        f"Recording {step_count:,.0f} steps{episodes} of {task.environment}",
        "Reduce --episodes or --steps, or shorten the episodes with --env-kwargs.",
    )


def check_evaluation_memory(task: Task, episode_count: int, target_count: int) -> None:
    """Raises `InputError` if the results do not fit. An evaluation stores nothing per step."""
    # Final observations exist in their batches and in the joined array.
    episode_bytes = 2 * _get_observation_bytes(task) + _EVALUATED_EPISODE_BYTES
    check_memory(
        episode_count * target_count * episode_bytes,
        f"Evaluating episodes={episode_count:,} at {target_count} target return(s) in "
        f"{task.environment}",
        "Reduce --episodes, or the number of target returns.",
    )


def _get_observation_bytes(task: Task) -> int:
    return math.prod(task.layout.shape) * np.dtype(task.layout.dtype).itemsize
