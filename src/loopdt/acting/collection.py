"""Records episodes from random, scripted or trained play, or from a user's agent."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loopdt.acting.memory_estimates import check_recording_memory
from loopdt.acting.own_agent import Agent, is_agent, play_agent
from loopdt.acting.random_actor import RandomActor
from loopdt.acting.rollout import Played, Record, join, rollout
from loopdt.data.columns import needs_float64, single
from loopdt.data.episodes import Episodes
from loopdt.data.spool import Spool
from loopdt.envs.task import Task
from loopdt.files import StrPath
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, draw_seeds

if TYPE_CHECKING:
    from loopdt.policy.policy import Policy

_FIRST_ROUND = 4
_SMALLER = "Ask for fewer steps or episodes, or choose a folder on another disk."


def play_episodes(
    task: Task,
    policy: StrPath | Policy | Agent,
    count: int,
    steps: int | None,
    success_rate: float | None,
    seed: int,
    spool: Spool | None = None,
) -> Episodes:
    """`count` episodes, or if `steps` is given, the fewest that hold that many.

    Their observations stream to `spool`, if there is one.
    """
    play = _player(task, policy, True if spool is None else spool)
    solve = None if success_rate is None else _player(task, "scripted", True)
    if spool is not None:
        spool.require_room(steps or count, _SMALLER)
    min_episodes, min_steps = (1, steps) if steps else (count, count * task.min_episode_length)
    check_recording_memory(task, min_episodes, min_steps, spooled=spool is not None)
    if steps is not None:
        played = play_steps(play, steps, seed, _FIRST_ROUND)
    elif spool is None or count <= _FIRST_ROUND:
        played = play(draw_seeds(seed, Stream.COLLECTION, count))
    else:  # only playing tells how long episodes are
        first, rest = np.split(draw_seeds(seed, Stream.COLLECTION, count), [_FIRST_ROUND])
        played = play(first)
        spool.require_room(int(played.lengths.mean() * len(rest)), _SMALLER)
        played = join([played, play(rest)])
    if solve and success_rate is not None:
        played = _mix_in_successes(played, solve, success_rate, seed)
    if spool is not None:
        spool.cut(len(played.rewards))
        played = played._replace(observations=spool.rows())
    return as_episodes(played, task)


def as_episodes(played: Played, task: Task) -> Episodes:
    observations = played.observations
    if not (task.layout.images or needs_float64(observations)):
        observations = single(observations)
    is_reported = not np.isnan(played.successes).all()
    return Episodes(
        observations=observations,
        actions=played.actions,
        rewards=played.rewards.astype(np.float32),
        offsets=np.concatenate([[0], played.lengths.cumsum()]),
        terminated=played.terminated,
        truncated=~played.terminated,
        layout=task.layout,
        action_space=task.action_space,
        final_observations=played.final_observations.astype(observations.dtype, copy=False),
        reported_successes=played.successes > 0 if is_reported else None,
        environment=task.environment,
        logged_timing="before-action",
    )


def play_randomly(task: Task, seeds: Array, record: Record = True) -> Played:
    space = task.action_space
    return rollout(task, lambda each: RandomActor(space, seeds[each]), seeds, record=record)


def _player(task: Task, policy: Any, record: Record) -> Callable[[Array], Played]:
    if policy == "random":
        return partial(play_randomly, task, record=record)
    if policy == "scripted":
        if (solver := task.solver) is None:
            raise InputError(
                f"{task.environment} has no scripted solver. Key-to-Door and Key-Chain have one."
            )
        return lambda seeds: rollout(task, lambda each: solver(len(each)), seeds, record=record)
    if is_agent(policy):
        return partial(play_agent, policy, task, record)
    if isinstance(policy, str) and not Path(policy).exists():
        raise InputError(
            f"Unknown policy {policy!r}. Give random, scripted, sac, a run's folder or "
            "module:callable."
        )

    # Only now, so that random and scripted play need not wait for torch.
    from loopdt.acting.playing import play_policy
    from loopdt.policy.policy import Policy

    trained = policy if isinstance(policy, Policy) else Policy.load(policy)
    target, options = trained.choose_target(None), trained.actor_options()
    return lambda seeds: play_policy(trained, task, seeds, target, options, record=record).played


def play_steps(play: Callable[[Array], Played], steps: int, seed: int, first_round: int) -> Played:
    """The fewest episodes that hold `steps` steps. Each round is sized from the lengths so far."""
    rounds: list[Played] = []
    episodes, total, more = 0, 0, first_round
    while total < steps:
        rounds.append(play(draw_seeds(seed, Stream.COLLECTION, episodes + more)[episodes:]))
        episodes, total = episodes + more, total + int(rounds[-1].lengths.sum())
        more = min(math.ceil((steps - total) * episodes / total), 8 * episodes)
    played = join(rounds)
    return played.select(np.arange(np.searchsorted(played.lengths.cumsum(), steps) + 1))


def _mix_in_successes(
    played: Played, solve: Callable[[Array], Played], success_rate: float, seed: int
) -> Played:
    count = len(played.returns)
    failed = np.flatnonzero(played.successes == 0)
    missing = round(success_rate * count) - (count - len(failed))
    if missing < 0:
        raise InputError(
            f"{1 - len(failed) / count:.2%} of the episodes succeed without help, and scripted "
            f"ones cannot lower that to {success_rate:.2%}. Ask for a higher success rate."
        )
    if missing == 0:
        return played
    # Spread out, so that any slice of the data has about the same rate.
    replaced = failed[np.arange(missing) * len(failed) // missing]
    order = np.arange(count)
    order[replaced] = count + np.arange(missing)
    solved = solve(draw_seeds(seed, Stream.COLLECTION, count)[replaced])
    return join([played, solved]).select(order)
