"""Many episodes of one environment, stepped together."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, SupportsFloat

import gymnasium
import numpy as np

from loopdt.specs.arrays import Array
from loopdt.specs.observations import Layout


class Step(NamedTuple):
    """One row for each episode that was stepped."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    successes: Array  # if the episode ended now: 1 or 0, or NaN where the task does not say


class EnvironmentBatch(Protocol):
    """Unlike a Gymnasium vector environment, it spends nothing on episodes that have ended."""

    def reset(self, seeds: Array) -> Array:
        """Start one episode per seed and return their first observations."""

    def step(self, running: Array, actions: Array) -> Step:
        """Advance the episodes whose positions among the seeds are `running`."""

    def close(self) -> None: ...


class BatchActor(Protocol):
    """Lives for one batch of episodes, and is asked once per step."""

    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        """One action for each episode whose position in the batch is in `running`."""


class GymnasiumBatch:
    """Any Gymnasium environment, with one instance per episode."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], layout: Layout) -> None:
        self._make, self._layout = make, layout
        self.instances: list[gymnasium.Env[Any, Any]] = []

    def reset(self, seeds: Array) -> Array:
        self._goal_reached: dict[int, bool] = {}
        observations = self._reset_instances(seeds)
        self._observation_dtype = observations.dtype  # float64 where the environment's is
        return observations

    def _reset_instances(self, seeds: Array) -> Array:
        starts = map(self._start, self._first(len(seeds)), seeds.tolist(), strict=True)
        return np.array(list(starts))

    def _first(self, count: int) -> Iterator[gymnasium.Env[Any, Any]]:
        """This many instances, each made when it is first asked for."""
        for place in range(count):
            if place == len(self.instances):
                self.instances.append(self._make())
            yield self.instances[place]

    def _start(self, env: gymnasium.Env[Any, Any], seed: int) -> Array:
        # Flattening copies the observation at once, since some environments reuse one array.
        return self._layout.flatten(env.reset(seed=seed)[0])

    def step(self, running: Array, actions: Array) -> Step:
        observations = np.empty((len(running), *self._layout.shape), self._observation_dtype)
        actions = _cast_actions(actions, self.instances[0].action_space)
        outcomes: list[float] = []
        for row, (episode, action) in enumerate(zip(running.tolist(), actions, strict=True)):
            observation, reward, terminated, truncated, info = self.instances[episode].step(action)
            observations[row] = self._layout.flatten(observation)
            reward = reward if isinstance(reward, float) else np.asarray(reward).item()
            outcomes += reward, terminated, truncated, self._update_success(episode, info)
        rewards, terminations, truncations, successes = np.array(outcomes, float).reshape(-1, 4).T
        return Step(observations, rewards, terminations > 0, truncations > 0, successes)

    def _update_success(self, episode: int, info: dict[str, Any]) -> float:
        """Returns `is_success` of this step, or else whether `success` was true at any step.

        Fetch reports `is_success`, and must hold its goal until the end. The mazes and Adroit
        report `success` only while at the goal, which a maze may move as soon as it is reached.
        """
        if "success" in info and (reached := _parse_flag(info["success"])) is not None:
            self._goal_reached[episode] = reached or self._goal_reached.get(episode, False)
        if "is_success" in info and (succeeded := _parse_flag(info["is_success"])) is not None:
            return succeeded
        return self._goal_reached.get(episode, np.nan)

    def close(self) -> None:
        for env in self.instances:
            env.close()


def _cast_actions(actions: Array, space: gymnasium.Space[Any]) -> Array:
    """Returns `actions` in the space's dtype. One on a bound in float32 is on it in float64 too."""
    cast = actions.astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Box) and space.dtype == np.float64:
        clipped = cast.clip(space.low, space.high)
        return np.where(clipped.astype(np.float32) == actions, clipped, cast)
    return cast


def _parse_flag(value: object) -> bool | None:
    """Returns None for anything but one boolean or number, since `info` can hold any value."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, SupportsFloat):
        return None
    try:
        number = float(value)
    except TypeError, ValueError, RuntimeError:  # an array or a tensor with several elements
        return None
    return None if math.isnan(number) else number > 0
