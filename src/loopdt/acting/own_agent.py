"""Plays a user's own agent, one episode at a time, so that it may keep state."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from loopdt.acting.rollout import Played, Record, join_within_memory, play_batch
from loopdt.envs.task import Task
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.spaces import bounds_of, describe_actions

Agent = Callable[..., Any]
"""From an observation to an action. It may have `reset` and `raw_frames`."""

_REFERENCE = re.compile(r"[\w.]+:[\w.]+")


def is_agent(policy: object) -> bool:
    """A `Policy` can be called too, as any torch module. Its class is slow to import."""
    return callable(policy) and not hasattr(policy, "batch_actor")


def is_agent_reference(policy: object, directory: Path = Path()) -> bool:
    """Whether `policy` is a `module:callable`, and not a path relative to `directory`."""
    return (
        isinstance(policy, str)
        and _REFERENCE.fullmatch(policy) is not None
        and not (directory / policy).exists()
    )


def resolve_policy(given: Any, kwargs: Mapping[str, Any] | None, directory: Path = Path()) -> Any:
    """The agent that `module:callable` names, or else `given`. A class is built, with `kwargs`.

    The module is installed, or is in `directory` or the working directory. `given` must come from
    the user, and not from a stored file.
    """
    agent = _import_agent(given, directory) if is_agent_reference(given, directory) else given
    if inspect.isclass(agent):
        try:
            inspect.signature(agent).bind(**kwargs or {})
        except TypeError as error:
            raise InputError(f"Cannot build {given}: {error}. Give --policy-kwargs.") from None
        agent = agent(**kwargs or {})
    elif kwargs:
        raise InputError(f"{given} is not a class, so it takes no --policy-kwargs.")
    if agent is not given and not callable(agent):
        raise InputError(f"The policy {given} cannot be called. It should take an observation.")
    if is_agent(agent):
        try:
            inspect.signature(agent).bind(None)
        except TypeError as error:
            raise InputError(f"The policy {given} should take one observation: {error}.") from None
        except ValueError:
            pass  # compiled functions do not state their parameters
    return agent


def _import_agent(name: str, directory: Path) -> Any:
    # Unlike a script, a console command does not have the working directory on `sys.path`.
    entries = [str(directory.absolute()), str(Path.cwd())]
    added_entries = [entry for entry in dict.fromkeys(entries) if entry not in sys.path]
    sys.path.extend(added_entries)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the policy {name}: {error}.") from None
    finally:
        for entry in added_entries:
            sys.path.remove(entry)


def play_agent(agent: Agent, task: Task, record: Record, seeds: Array) -> Played:
    with closing(_Player(agent, task)) as player:
        batch = task.make_gymnasium_batch(lambda: player)
        played = (play_batch(batch, task.layout, player, each, record) for each in seeds[:, None])
        return join_within_memory(played, task, len(seeds), record)


class _Player(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Both the environment and its actor, so that the agent sees observations unflattened."""

    def __init__(self, agent: Agent, task: Task) -> None:
        self.agent, self.space = agent, task.action_space
        self.raw_frames = getattr(agent, "raw_frames", False)
        if self.raw_frames and not task.drawable:
            raise InputError(f"{task.environment} cannot draw itself, so it has no raw frames.")
        super().__init__(task.make_one(**{"render_mode": "rgb_array"} if self.raw_frames else {}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if reset := getattr(self.agent, "reset", None):
            reset(**{"seed": seed} if "seed" in inspect.signature(reset).parameters else {})
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        self.latest = observation
        return observation

    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        given = self.agent(self.render() if self.raw_frames else self.latest)
        low, high = bounds_of(self.space)
        try:
            values = np.asarray(given, np.float64).reshape(low.shape)
            valid = bool(np.isfinite(values).all())
        except TypeError, ValueError:
            valid = False
        if valid and not isinstance(self.space, gymnasium.spaces.Box):
            valid = bool(((values >= low) & (values <= high) & (values % 1 == 0)).all())
        if not valid:
            raise InputError(
                f"The policy returned {given!r:.80}, but the actions are "
                f"{describe_actions(self.space)}."
            )
        return values.astype(low.dtype)[None]
