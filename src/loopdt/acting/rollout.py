"""Plays one episode per seed, many at a time."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from threading import Event
from typing import NamedTuple

import numpy as np

from loopdt.acting.memory_estimates import check_recording_memory
from loopdt.data.spool import Spool
from loopdt.envs.batch import BatchActor, EnvironmentBatch
from loopdt.envs.task import Task
from loopdt.specs.arrays import Array, runs_of_rows
from loopdt.specs.errors import InputError
from loopdt.specs.observations import Layout

Record = bool | Spool
"""Whether to keep every step, or where their observations go in place of memory."""

_MIN_EPISODES_FOR_ESTIMATE = 16


class Played(NamedTuple):
    """Episodes in the order of their seeds."""

    returns: Array
    lengths: Array
    terminated: Array
    successes: Array  # 1 or 0, or NaN where the task does not say
    final_observations: Array
    # One row per step if they were recorded, and otherwise empty.
    observations: Array
    actions: Array
    rewards: Array

    @property
    def starts(self) -> Array:
        """The first row of each recorded episode."""
        return self.lengths.cumsum() - self.lengths

    def select(self, episodes: Array) -> Played:
        """The recorded episodes at these positions, in this order."""
        rows = runs_of_rows(self.starts[episodes], self.lengths[episodes])
        return Played(*(part[episodes] for part in self[:5]), *(part[rows] for part in self[5:]))

    def cut(self, steps: int) -> Played:
        """The first `steps` recorded steps, of which the last is in the last episode."""
        if steps == len(self.rewards):
            return self
        returns, lengths, terminated, successes, final_observations = map(np.copy, self[:5])
        returns[-1] -= self.rewards[steps:].sum()
        lengths[-1] -= len(self.rewards) - steps
        terminated[-1], successes[-1] = False, np.nan
        final_observations[-1] = self.observations[steps]
        rows = (part[:steps] for part in self[5:])
        return Played(returns, lengths, terminated, successes, final_observations, *rows)


def join(parts: list[Played]) -> Played:
    return Played(*map(np.concatenate, zip(*parts, strict=True)))


def join_within_memory(
    batches: Iterable[Played], task: Task, episode_count: int, record: Record
) -> Played:
    """Joins batches that are rolled out lazily, unless `episode_count` episodes would not fit.

    Most environments reveal their episode length only in a rollout, so the estimate is
    extrapolated from the first batches.
    """
    if record is False:
        return join(list(batches))
    parts: list[Played] = []
    finished_count = step_count = 0
    for batch in batches:
        parts.append(batch)
        if finished_count < _MIN_EPISODES_FOR_ESTIMATE:
            finished_count += len(batch.lengths)
            step_count += int(batch.lengths.sum())
            if _MIN_EPISODES_FOR_ESTIMATE <= finished_count < episode_count:
                expected_steps = episode_count * step_count / finished_count
                spooled = isinstance(record, Spool)
                check_recording_memory(task, episode_count, expected_steps, spooled=spooled)
    return join(parts)


def rollout(
    task: Task,
    make_actor: Callable[[Array], BatchActor],
    seeds: Array,
    *,
    record: Record = False,
    threads: int = 1,
) -> Played:
    """`make_actor` gets the positions among `seeds` of the episodes that it is to play.

    Each thread plays its own share from start to end. Simulators and torch release the GIL, so
    threads use the cores without the start-up and the pickling that processes need. A spool takes
    its episodes in order, and so from one thread.
    """
    stop = Event()

    def play_share(share: Array) -> Played:
        with closing(task.make_batch()) as environments:
            batches = np.array_split(share, math.ceil(len(share) / task.batch_limit))
            played = (
                play_batch(environments, task.layout, make_actor(each), seeds[each], record, stop)
                for each in batches
            )
            return join_within_memory(played, task, len(seeds), record)

    shares = np.array_split(np.arange(len(seeds)), threads)
    if threads == 1:
        return play_share(shares[0])
    with ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(play_share, share) for share in shares]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stop.set()  # after an error or Ctrl-C, the other threads end within a step
        return join([future.result() for future in futures])


class _StoppedError(Exception):
    pass


def play_batch(
    environments: EnvironmentBatch,
    layout: Layout,
    actor: BatchActor,
    seeds: Array,
    record: Record,
    stop: Event | None = None,
) -> Played:
    """All of these episodes at once."""
    if not isinstance(record, Spool):
        return _play(environments, layout, actor, seeds, np.asarray if record else None, stop)
    # Steps come with their episodes interleaved. They wait on disk, and their rows stand for them.
    with Spool.temporary(record.shape, record.folder) as waiting:
        played = _play(environments, layout, actor, seeds, waiting.append, stop)
        record.append_from(waiting.rows(), played.observations)
    return played


def _play(
    environments: EnvironmentBatch,
    layout: Layout,
    actor: BatchActor,
    seeds: Array,
    keep: Callable[[Array], Array] | None,
    stop: Event | None,
) -> Played:
    count = len(seeds)
    running, observations, rewards = np.arange(count), environments.reset(seeds), np.zeros(count)
    returns, lengths, terminated = np.zeros(count), np.zeros(count, int), np.zeros(count, bool)
    successes, final_observations = np.empty(count), np.empty_like(observations)
    history = []
    while len(running):
        if stop and stop.is_set():
            raise _StoppedError
        actions = actor.act(running, observations, rewards)
        step = environments.step(running, actions)
        numbers = layout.numbers_of(step.observations)
        if not (np.isfinite(numbers).all() and np.isfinite(step.rewards).all()):
            raise InputError(
                "The environment gave a NaN or infinite observation or reward at step "
                f"{lengths[running[0]]}."
            )
        if keep:
            history.append((running, keep(observations), actions, step.rewards))
        returns[running] += step.rewards
        lengths[running] += 1
        observations, rewards = step.observations, step.rewards
        if (over := step.terminated | step.truncated).any():
            ended = running[over]
            terminated[ended], successes[ended] = step.terminated[over], step.successes[over]
            final_observations[ended] = observations[over]
            running, observations, rewards = running[~over], observations[~over], rewards[~over]

    steps = [np.empty(0)] * 3
    if keep:
        owners, *steps = map(np.concatenate, zip(*history, strict=True))
        by_episode = np.argsort(owners, kind="stable")
        steps = [part[by_episode] for part in steps]
    return Played(returns, lengths, terminated, successes, final_observations, *steps)
