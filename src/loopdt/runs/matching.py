"""Fits a data set to the environment that it will act in, and to a policy that it will tune."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from loopdt.data.alignment import TIMING_HINT, check_action_alignment
from loopdt.data.clipping import Outliers
from loopdt.data.episodes import Episodes
from loopdt.envs.initial_states import detect_post_action_starts
from loopdt.envs.task import Task, choose_environment
from loopdt.policy.policy import Policy
from loopdt.specs.environment import Environment
from loopdt.specs.errors import InputError, LoopdtWarning
from loopdt.specs.spaces import exceeds_bounds


def match_environment(
    episodes: Episodes, env: str | None, env_kwargs: Mapping[str, Any] | None
) -> tuple[Episodes, Environment | None, Task | None]:
    """The environment to act in, if any is known, and the episodes in its spaces."""
    if env is None and env_kwargs is None and episodes.environment is None:
        return episodes, None, None
    environment = episodes.environment
    try:
        environment = choose_environment(env, env_kwargs, environment)
        task = Task(environment)
        task.match_observations(episodes.layout, "the data")
        try:
            episodes = episodes.with_observation_space(task.layout).with_action_space(
                task.action_space
            )
        except InputError as error:
            raise InputError(f"{environment} does not fit the data. {error}") from None
    except InputError as error:
        if env is not None or env_kwargs is not None:
            raise
        # The user did not ask for this environment, and training needs none.
        _warn(f"Training without rollouts. {error}")
        return episodes, environment, None
    if task.step_limit:
        count, episodes = len(episodes), episodes.with_step_limit(task.step_limit)
        lost_step_count = episodes.logged_timing == "after-action"
        episodes = episodes.relabel_timeouts(task.step_limit - lost_step_count)
        if len(episodes) > count:
            _warn(
                f"The data marks no time-outs, so its episodes are cut at the {task.step_limit:,} "
                f"steps that {environment} allows."
            )
    return episodes, environment, task


def check_observation_timing(episodes: Episodes, task: Task | None) -> None:
    """Raises `InputError` if the data or `task` shows that observations follow their actions."""
    check_action_alignment(episodes)
    if task is None or episodes.logged_timing is not None:
        return
    steps = episodes.observations, episodes.actions, episodes.offsets
    is_shifted = False
    with suppress(Exception):  # a failing environment shows nothing; the rollouts report its error
        is_shifted = detect_post_action_starts(task, *steps)
    if is_shifted:
        raise InputError(
            f"The episodes start one step after a reset of {task.environment}, so the observations "
            f"appear to be logged after the action. {TIMING_HINT}"
        )


def match_policy(episodes: Episodes, policy: Policy) -> Episodes:
    """The episodes in the spaces of a policy whose weights they are to train further."""
    names, space = policy.action_names, policy.action_space
    ours, theirs = ([name.casefold() for name in each] for each in (episodes.action_names, names))
    if ours and ours != theirs and (theirs or episodes.action_space_inferred):
        listing = f" {' '.join(names)}" if names else ", in the order of its numbers"
        raise InputError(f"Number the log's actions as the policy does: --action-names{listing}.")
    # A range that was only seen in data may widen, unless tanh is scaled to it.
    widens = policy.info.action_space_inferred and not policy.network.config.squash_actions
    logged = episodes.action_space
    if (
        widens
        and isinstance(space, Box)
        and isinstance(logged, Box)
        and space.shape == logged.shape
    ):
        space = Box(np.minimum(space.low, logged.low), np.maximum(space.high, logged.high))
    try:
        free = replace(episodes, action_space_inferred=True, action_names=())
        fitted = free.with_observation_space(policy.layout).with_action_space(space)
    except InputError as error:
        raise InputError(f"The policy to start from does not fit the data. {error}") from None
    confirmed = not episodes.action_space_inferred and logged == space
    inferred = policy.info.action_space_inferred and not confirmed
    names = names or episodes.action_names
    return replace(fitted, action_space_inferred=inferred, action_names=names)


def warn_of_clipping(episodes: Episodes) -> None:
    space = episodes.action_space
    if isinstance(space, Box):
        outside = exceeds_bounds(episodes.actions, space).mean()
        if outside:
            _warn(
                f"{outside:.1%} of the logged action values are outside the bounds of the action "
                "space, and are clipped to them."
            )


def warn_of_outliers(summary: Mapping[str, Any]) -> None:
    """Warns of each entry under "outliers" in a record from `summarize`."""
    for fields in summary["outliers"]:
        _warn(str(Outliers(**fields)))


def _warn(message: str) -> None:
    warnings.warn(message, LoopdtWarning, stacklevel=5)
