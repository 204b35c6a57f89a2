"""Compares the start of logged episodes with an environment's, to detect a shifted log.

A shifted log holds the observation after the action in each row, so its episodes start one step
after a reset. So do those of an aligned log that lacks its first rows, and replaying the logged
actions distinguishes the two.
"""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from loopdt.envs.task import Task
from loopdt.specs.arrays import Array

_RESET_COUNT = 32
_MAX_EPISODES = 16
_MAX_REPLAY_STEPS = 16
_MAX_OUTSIDE_FRACTION = 0.25
_SUPPORT_MARGIN = 3.0
_MIN_ERROR_RATIO = 4.0
_MIN_VOTES = 12
_MIN_VOTE_RATIO = 8


def detect_post_action_starts(
    task: Task, observations: Array, actions: Array, offsets: Array
) -> bool:
    """Whether the episodes start one step after `reset`, and that step is their first action.

    Args:
        observations: One row per step, in `task.layout`. Tasks with images are not checked.
        actions: One row per step, in `task.action_space`.
        offsets: Episode i is rows `offsets[i]` to `offsets[i + 1]`.
    """
    if task.game or task.layout.images:
        return False
    episode_count = len(offsets) - 1
    indices = np.linspace(0, episode_count - 1, min(episode_count, _MAX_EPISODES), dtype=int)
    starts = offsets[indices]
    ends = np.minimum(offsets[indices + 1], starts + _MAX_REPLAY_STEPS)
    observations = observations.reshape(len(observations), -1)
    first_observations = observations[starts]
    # Consecutive seeds would not cover a task that derives its initial state from the seed.
    seeds = np.random.default_rng(0).integers(2**31, size=_RESET_COUNT).tolist()

    with task.make_one() as env:
        replay = partial(_replay, task, env)
        resets = np.stack([replay(seed, actions[:0])[0] for seed in seeds])
        if _find_outside_support(first_observations, resets).mean(0).max() < _MAX_OUTSIDE_FRACTION:
            return False
        first_actions = actions[np.resize(starts, _RESET_COUNT), None]
        successors = np.stack(list(map(replay, seeds, first_actions, strict=True)))[:, 1]
        is_outside = _find_outside_support(first_observations, successors)
        if is_outside.any(1).mean() > _MAX_OUTSIDE_FRACTION:
            return False

        scale = _compute_scale(np.concatenate([resets, successors]))
        changes = []
        for start, end in zip(starts, ends, strict=True):
            seed = seeds[np.square((resets - observations[start]) / scale).sum(1).argmin()]
            # If the log is aligned and lacks a row, the missing action resembles the first one.
            delayed_actions = actions[np.r_[start, start : end - 1]]
            trajectories = (
                observations[start:end],
                replay(seed, actions[start:end])[1:],
                replay(seed, delayed_actions)[1:],
            )
            length = min(map(len, trajectories))
            differences = np.diff([trajectory[:length] for trajectory in trajectories], axis=1)
            # Where both replays take the same action, their errors only repeat an earlier step's.
            is_different = (actions[start:end] != delayed_actions).reshape(end - start, -1).any(1)
            changes.append(differences[:, is_different[1:length]])
    return _favors_shifted_replay(*np.concatenate(changes, 1))


def _replay(task: Task, env: gymnasium.Env[Any, Any], seed: int, actions: Array) -> Array:
    """The flattened observations from `reset` and from each action, until the episode ends."""
    if isinstance(space := task.action_space, Box):
        actions = actions.clip(space.low, space.high)
    observations = [task.layout.flatten(env.reset(seed=seed)[0])]
    for action in actions.astype(env.action_space.dtype):
        observation, _, terminated, truncated, _ = env.step(action)
        observations.append(task.layout.flatten(observation))
        if terminated or truncated:
            break
    return np.array(observations, np.float64).reshape(len(observations), -1)


def _find_outside_support(values: Array, samples: Array) -> Array:
    """(rows, features) true where a value is farther from all samples than they are apart."""
    gaps = np.diff(np.sort(samples, axis=0), axis=0, prepend=-np.inf, append=np.inf)
    neighbor_distances = np.minimum(gaps[:-1], gaps[1:])
    tolerance = _SUPPORT_MARGIN * neighbor_distances.max(0) + 1e-3 * _compute_scale(samples)
    return abs(values[:, None] - samples).min(1) > tolerance


def _compute_scale(samples: Array) -> Array:
    """Each feature's standard deviation, or 1 if it is constant."""
    return np.where(np.ptp(samples, axis=0) > 0, samples.std(0), 1)


def _favors_shifted_replay(logged: Array, shifted: Array, aligned: Array) -> bool:
    """Each row is one step's change of observation, and votes for a replay that is much closer."""
    if len(logged) < _MIN_VOTES:
        return False
    scale = _compute_scale(np.concatenate([shifted, aligned]))
    shifted_errors, aligned_errors = (
        np.square((replay - logged) / scale).sum(1) for replay in (shifted, aligned)
    )
    shifted_votes = np.sum(aligned_errors > _MIN_ERROR_RATIO * shifted_errors)
    aligned_votes = np.sum(shifted_errors > _MIN_ERROR_RATIO * aligned_errors)
    return bool(shifted_votes >= max(_MIN_VOTES, _MIN_VOTE_RATIO * aligned_votes))
