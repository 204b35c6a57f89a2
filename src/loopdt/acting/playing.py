"""Plays a trained policy on every core."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box

from loopdt.acting.rollout import Played, Record, rollout
from loopdt.data.spool import Spool
from loopdt.envs.task import Task
from loopdt.models.kernels import fast_products
from loopdt.policy.actor import ActorOptions, PolicyActor
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.spaces import bounds_of, describe_actions, exceeds_bounds, unordered_names

# With fewer, a thread spends its time in Python, where only one can run.
_EPISODES_PER_THREAD = 16


class Play(NamedTuple):
    played: Played
    # For each episode: the loops of all its decisions, and of its deepest.
    loops_total: Array
    loops_peak: Array


def play_policy(
    policy: Policy,
    task: Task,
    seeds: Array,
    targets: Array | float,
    options: ActorOptions,
    *,
    record: Record = False,
) -> Play:
    """One episode for each seed, with its own target or a common one."""
    places = check_spaces(policy, task)
    per_episode = np.broadcast_to(targets, len(seeds))
    cores = torch.get_num_threads()
    threads = max(min(cores, len(seeds) // _EPISODES_PER_THREAD), 1)
    if policy.device.type != "cpu" or not task.thread_safe or isinstance(record, Spool):
        threads = 1

    counters: list[tuple[Array, Array, Array]] = []

    def make_actor(episodes: Array) -> PolicyActor:
        if threads > 1:
            torch.set_num_threads(cores // threads)  # for the calling thread
        actor = policy.batch_actor(per_episode[episodes], seeds[episodes], options, places)
        counters.append((episodes, actor.loops_total, actor.loops_peak))
        return actor

    try:
        # The switch is process-wide, so one thread would turn it off for the others. Holding it is
        # safe only here: a thread-safe task runs no user code.
        with fast_products() if threads > 1 else nullcontext():
            played = rollout(task, make_actor, seeds, record=record, threads=threads)
    finally:
        if threads > 1:
            torch.set_num_threads(cores)
    episodes, total, peak = map(np.concatenate, zip(*counters, strict=True))
    order = episodes.argsort()
    return Play(played, total[order], peak[order])


def check_spaces(policy: Policy, task: Task) -> Array:
    """Refuse a task that the policy cannot play. Returns where it keeps the policy's inputs."""
    places = task.match_observations(policy.layout, "the policy")
    ours, theirs, info = policy.action_space, task.action_space, policy.info
    if info.action_space_inferred and info.action_names:
        raise unordered_names(info.action_names)
    fits = isinstance(ours, Box) == isinstance(theirs, Box) and ours.shape == theirs.shape
    if info.action_space_inferred:
        # A space inferred from data covers only the actions that were logged.
        fits = fits and not exceeds_bounds(np.stack(bounds_of(ours)), theirs).any()
    elif not info.ignores_action_bounds:
        fits = ours == theirs
    if not fits:
        raise InputError(
            f"The actions of {task.environment} are {describe_actions(theirs)}, but the policy's "
            f"are {describe_actions(ours)}. Name the environment that the data came from, and "
            "give it to train as well."
        )
    return places
