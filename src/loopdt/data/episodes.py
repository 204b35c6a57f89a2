"""Logged episodes, as flat arrays and the offsets that divide them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from loopdt.data import columns, completeness, outliers, store
from loopdt.data.columns import Kind, Locate
from loopdt.data.completeness import EndFlags
from loopdt.data.outliers import Range
from loopdt.data.reading import Reading
from loopdt.files import StrPath, digest
from loopdt.specs.arrays import Array, runs_of_rows
from loopdt.specs.environment import Environment
from loopdt.specs.errors import InputError
from loopdt.specs.observations import Layout, leaves
from loopdt.specs.settings import checked
from loopdt.specs.spaces import (
    ActionSpace,
    bounds_of,
    describe_actions,
    space_to_json,
    supported_action_space,
    unordered_names,
)

Observations = ArrayLike | Mapping[str, Any] | tuple[Any, ...]
"""An array with one row per step, or a dict or a tuple of such arrays."""

ObservationTiming = Literal["before-action", "after-action"]
"""Which observation a log's row holds: the one that its action was chosen from, or led to."""

REGENERATED = "regenerated with SAC"

_OPTIONAL_EPISODE_ARRAYS = "final_observations", "partial_starts", "reported_successes"
_INITIAL_STATES = 1000  # enough to show the distribution of initial states
_TIE_TOLERANCE = 1e-5  # of the return range: float32 rewards sum with rounding error


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Episode i is rows `offsets[i]` to `offsets[i + 1]`. Build one with `from_arrays`.

    Row t holds the observation before action t and the reward after it. An episode that is neither
    terminated nor truncated is unfinished: the log stopped before it did.
    """

    observations: Array  # (steps, *layout.shape) of layout.dtype, or float64 if that is needed
    actions: Array  # (steps, *action_space.shape) int64 if discrete, else float32
    rewards: Array  # (steps,) float32
    offsets: Array  # (episodes + 1,) int64
    terminated: Array  # (episodes,) bool
    truncated: Array  # (episodes,) bool
    layout: Layout
    action_space: ActionSpace
    action_space_inferred: bool = False
    action_names: tuple[str, ...] = ()  # of actions 0, 1, ..., where the log named them
    timeouts_marked: bool = True
    final_observations: Array | None = None  # (episodes, *layout.shape)
    environment: Environment | None = None
    origin: str | None = None  # REGENERATED, or D4RL's name for the data
    rewards_clipped: bool = False  # to [-1, 1], so they are not the environment's
    end_flags: EndFlags = "separate"
    partial_starts: Array | None = None  # (episodes,) bool: the log lacks the first steps
    reported_successes: Array | None = None  # (episodes,) bool, from the environment
    logged_timing: ObservationTiming | None = None  # if known; the rows here are always aligned
    step_limit: int | None = None  # the environment's; not saved
    reading: Reading | None = None  # not saved

    @classmethod
    def from_arrays(
        cls,
        observations: Observations,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        *,
        next_observations: Observations | None = None,
        step_limit: int | None = None,
        observation_space: Space[Any] | Kind | None = None,
        action_space: Space[Any] | Kind | None = None,
        env: str | Environment | None = None,
        observation_timing: ObservationTiming | None = None,
    ) -> Self:
        """Check arrays that have one row per step, and divide them into episodes.

        Args:
            observations: One array, or a dict or a tuple with an array for each part. An image
                is uint8, with one frame a step.
            terminals: True on the last row of an episode that the task ended.
            timeouts: True on the last row of an episode that was cut off. A row with both flags
                is a termination.
            next_observations: Only each episode's last row is kept.
            step_limit: Also cut episodes after this many steps.
            observation_space: A Gymnasium space, or "discrete". If not given, observations are
                quantities.
            action_space: A Gymnasium space, or "discrete" or "continuous". If not given, integer
                actions are discrete and floating-point ones continuous.
            env: The Gymnasium id of the environment that the data came from.
            observation_timing: As for `load_episodes`. If it is not given, `train` checks it.
        """
        steps = len(columns.column("rewards", rewards))
        joined, layout = _join("observations", _untangle(observations, steps))
        rows = len(joined)
        if terminals is None and timeouts is None and step_limit is None:
            raise InputError("Nothing ends an episode. Give terminals, timeouts or step_limit.")
        terminal = columns.flags("terminals", terminals, rows)
        timeout = columns.flags("timeouts", timeouts, rows)
        if step_limit is not None:
            timeout |= _at_limit(offsets_of(terminal | timeout), step_limit)
        offsets = offsets_of(terminal | timeout)
        last_rows = offsets[1:] - 1

        final_observations = None
        if next_observations is not None:
            following, _ = _join("next_observations", _untangle(next_observations, steps), rows)
            if following.shape != joined.shape:
                raise InputError(
                    f"next_observations has shape {following.shape}, but observations has "
                    f"{joined.shape}."
                )
            final_observations = following[last_rows]
            columns.observations(
                "next_observations",
                final_observations,
                layout,
                lambda name, end, place: _locate(offsets, name, last_rows[end], place),
            )
        return (
            cls.checked(
                joined,
                columns.column("actions", actions, rows),
                columns.scalars("rewards", columns.column("rewards", rewards, rows)),
                action_space,
                partial(_locate, offsets),
                offsets=offsets,
                terminated=terminal[last_rows],
                truncated=timeout[last_rows] & ~terminal[last_rows],
                layout=layout,
                timeouts_marked=timeouts is not None or step_limit is not None,
                end_flags="combined" if timeouts is None and step_limit is None else "separate",
                final_observations=final_observations,
                environment=Environment(env) if isinstance(env, str) else env,
            )
            .with_observation_space(observation_space)
            .with_observation_timing(observation_timing)
        )

    @classmethod
    def checked(
        cls,
        observations: Array,
        actions: Array,
        rewards: Array,
        action_space: Space[Any] | Kind | None,
        locate: Locate,
        layout: Layout,
        offsets: Array,
        final_observations: Array | None = None,
        **others: Any,
    ) -> Self:
        """Cast steps that are already divided, and refuse a value that cannot be trained on."""
        observations = columns.observations("observations", observations, layout, locate)
        if final_observations is not None:
            final_observations = np.ascontiguousarray(final_observations, observations.dtype)
        actions, space = columns.read_actions(actions, action_space, locate, offsets)
        return cls(
            observations,
            actions,
            columns.finite("rewards", rewards, locate),
            offsets,
            layout=layout,
            final_observations=final_observations,
            action_space=space,
            action_space_inferred=not isinstance(action_space, Space),
            **others,
        )

    def save(self, path: StrPath) -> None:
        """Write a new folder that `load_episodes` reads."""
        with store.new_folder(Path(path)) as folder:
            store.write(folder, vars(self))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"Episodes({len(self):,} episodes, {self.steps:,} steps)"

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def returns(self) -> Array:
        return np.add.reduceat(self.rewards.astype(np.float64), self.offsets[:-1])

    @property
    def unfinished(self) -> Array:
        return ~(self.terminated | self.truncated)

    @property
    def fragments(self) -> Array:
        return completeness.find_fragments(self.lengths, self.terminated)

    @cached_property
    def is_partial(self) -> Array:
        """(episodes,) true where the log lacks an episode's first or last steps."""
        is_partial = self.unfinished | self.fragments
        is_partial |= completeness.find_short_episodes(
            self.lengths, self.terminated, self.truncated, self.end_flags, self.step_limit
        )
        if self.partial_starts is not None:
            is_partial |= self.partial_starts
        # A log that starts during an episode starts far from every other initial state.
        initial = self.layout.numbers_of(self.observations[self.offsets[:-1][:_INITIAL_STATES]])
        is_partial[0] |= outliers.find_observation_range(initial).excludes(initial[0]).any()
        return is_partial

    @cached_property
    def observation_range(self) -> Range:
        """The inlier range of each number in an observation, images aside."""
        numbers = self.layout.numbers_of(self.observations)
        low, high = outliers.find_observation_range(numbers, self.offsets)
        for part, where in zip(self.layout.numbers.parts, self.layout.numbers.slices, strict=True):
            if part.count:  # a category's index is not a magnitude
                low[where], high[where] = part.start, part.start + part.count - 1
        return Range(low, high)

    @cached_property
    def action_range(self) -> Range:
        """The inlier range of each dimension of a continuous action, within the space's bounds."""
        low, high = (bound.ravel() for bound in bounds_of(self.action_space))
        actions = self.actions.reshape(self.steps, -1).clip(low, high)
        return outliers.find_action_range(actions, self.offsets)

    @cached_property
    def reward_range(self) -> Range:
        return outliers.find_reward_range(self.rewards)

    @cached_property
    def has_outlier_return(self) -> Array:
        """(episodes,) true where an episode's return, or one of its rewards, is an outlier."""
        is_outlier = np.logical_or.reduceat(
            self.reward_range.excludes(self.rewards), self.offsets[:-1]
        )
        if (candidates := ~(self.is_partial | is_outlier)).any():
            return_range = outliers.find_return_range(self.returns[candidates])
            is_outlier |= candidates & return_range.excludes(self.returns)
        return is_outlier

    @cached_property
    def is_representative(self) -> Array:
        """(episodes,) true where a return describes the task: it is complete, and no outlier.

        Only these episodes set the return range, the target and the sampling weights. If there are
        none, all episodes do.
        """
        mask = ~(self.is_partial | self.has_outlier_return)
        return mask if mask.any() else np.ones_like(mask)

    @property
    def return_range(self) -> tuple[float, float]:
        """The worst and the best return of a representative episode."""
        returns = self.returns[self.is_representative]
        return float(returns.min()), float(returns.max())

    @cached_property
    def success_threshold(self) -> float | None:
        """The midpoint of two-valued returns, or None if returns do not define success.

        The lower value must be a loss or no reward, and the higher one a gain or no loss: returns
        of 5 and 6 do not make 5 a failure.
        """
        worst, best = self.return_range
        returns, tolerance = self.returns[self.is_representative], _TIE_TOLERANCE * (best - worst)
        is_two_valued = (np.minimum(returns - worst, best - returns) < tolerance).all()
        return (worst + best) / 2 if is_two_valued and worst <= 0 <= best else None

    @property
    def defines_success(self) -> bool:
        return self.reported_successes is not None or self.success_threshold is not None

    @property
    def successes(self) -> Array:
        """(episodes,) true where a representative episode succeeded. See `defines_success`."""
        if self.reported_successes is not None:
            return self.is_representative & self.reported_successes
        if self.success_threshold is None:
            return np.zeros(len(self), bool)
        return self.is_representative & (self.returns > self.success_threshold)

    def count_successes(self, indices: Array | slice = slice(None)) -> int | None:
        """Returns the successes among these episodes, or None if the data defines no success."""
        return int(self.successes[indices].sum()) if self.defines_success else None

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the steps, episode ends, final observations and spaces."""
        names = ("observations", "actions", "rewards", "offsets", "terminated", "truncated")
        arrays = {name: getattr(self, name) for name in names}
        if self.final_observations is not None:
            arrays["final_observations"] = self.final_observations
        counts = [part.count for part in self.layout.parts if part.count]
        return digest(arrays, [space_to_json(self.action_space), counts])

    def rows_of(self, chosen: Array) -> Array:
        """The rows of these episodes, one episode after another."""
        return runs_of_rows(self.offsets[chosen], self.lengths[chosen])

    def returns_to_go(self) -> Array:
        """(steps,) the undiscounted sum of an episode's rewards from each step on, its own too."""
        returns_to_go = np.empty(self.steps, np.float32)
        # Episodes of one length sum as one matrix. A running sum over all rows would let one
        # episode's rounding into the next.
        order = np.argsort(self.lengths)
        changes: Array = np.diff(self.lengths[order])  # nested, these calls take mypy a minute
        firsts: Array = np.flatnonzero(changes) + 1
        for group in np.split(order, firsts):
            backwards = self.offsets[group + 1, None] - 1 - np.arange(self.lengths[group[0]])
            returns_to_go[backwards] = self.rewards[backwards].cumsum(1, dtype=np.float64)
        return returns_to_go

    def get_return_to_go_range(self) -> tuple[float, float]:
        """Returns the lowest and the highest return-to-go in the representative episodes."""
        values = self.returns_to_go()[self.is_representative.repeat(self.lengths)]
        return float(values.min()), float(values.max())

    def largest_return_to_go(self) -> float:
        """In absolute value, as a unit for returns. It is 1 if there are no rewards."""
        return max(map(abs, self.get_return_to_go_range())) or 1.0

    def _get_episode_arrays(self) -> dict[str, Any]:
        """Returns the fields that have one entry per episode, without those that are None."""
        names = "terminated", "truncated", *_OPTIONAL_EPISODE_ARRAYS
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def first(self, count: int | None) -> Self:
        """The first `count` episodes, or all if there are no more."""
        if count is None or count >= len(self):
            return self
        steps = self.offsets[count]
        return replace(
            self,
            **{
                name: getattr(self, name)[:steps] for name in ("observations", "actions", "rewards")
            },
            offsets=self.offsets[: count + 1],
            **{name: array[:count] for name, array in self._get_episode_arrays().items()},
        )

    def with_delayed_reward(self) -> Self:
        """The same episodes, with each return paid at the last step."""
        rewards = np.zeros(self.steps, np.float32)
        rewards[self.offsets[1:] - 1] = self.returns
        return replace(self, rewards=rewards)

    def with_clipped_rewards(self) -> Self:
        return replace(self, rewards=self.rewards.clip(-1, 1), rewards_clipped=True)

    def with_step_limit(self, step_limit: int) -> Self:
        """Cut episodes after this many steps, unless the data marked its own time-outs."""
        if self.timeouts_marked or self.lengths.max() < step_limit:
            return self
        return self.cut(step_limit)

    def cut(self, step_limit: int) -> Self:
        """Cut episodes after this many steps, whatever the data marked."""
        ends, terminal, timeout = np.zeros((3, self.steps), bool)
        last_rows = self.offsets[1:] - 1
        ends[last_rows] = True
        terminal[last_rows], timeout[last_rows] = self.terminated, self.truncated
        timeout |= _at_limit(self.offsets, step_limit)
        offsets = offsets_of(ends | timeout)
        last_rows = offsets[1:] - 1
        optional: dict[str, Any] = {}
        if len(last_rows) > len(self):
            optional = dict.fromkeys(_OPTIONAL_EPISODE_ARRAYS)
            if self.partial_starts is not None:
                partial_rows = self.offsets[:-1][self.partial_starts]
                optional["partial_starts"] = np.isin(offsets[:-1], partial_rows)
        return replace(
            self,
            offsets=offsets,
            terminated=terminal[last_rows],
            truncated=timeout[last_rows] & ~terminal[last_rows],
            timeouts_marked=True,
            **optional,
        )

    def with_observation_timing(self, timing: ObservationTiming | None) -> Self:
        """Returns aligned episodes, given which observation each logged row holds.

        With "after-action", each action is paired with the previous row's observation. An episode
        loses its first step, whose observation was not logged, and a one-step episode is dropped.
        """
        timing = checked(ObservationTiming | None, timing, "observation_timing")
        if timing is None or timing == self.logged_timing:
            return self
        if self.logged_timing is not None:
            raise InputError(
                f"observation_timing={timing!r} conflicts with the dataset, which records "
                f"{self.logged_timing!r} and is already aligned. Leave the option out."
            )
        if timing == "before-action":
            return replace(self, logged_timing=timing)
        if not (keep_mask := self.lengths > 1).any():
            raise InputError(
                "`--observation-timing after-action` drops each episode's first step, and no "
                "episode has a second one."
            )
        first_rows, last_rows = self.offsets[:-1], self.offsets[1:] - 1
        arrays = self._get_episode_arrays() | {"final_observations": self.observations[last_rows]}
        return replace(
            self,
            observations=np.delete(self.observations, last_rows, axis=0),
            actions=np.delete(self.actions, first_rows, axis=0),
            rewards=np.delete(self.rewards, first_rows),
            offsets=np.append(0, np.cumsum(self.lengths[keep_mask] - 1)),
            logged_timing=timing,
            **{name: array[keep_mask] for name, array in arrays.items()},
        )

    def relabel_timeouts(self, step_limit: int) -> Self:
        """Returns the episodes with each combined end flag at `step_limit` read as a truncation."""
        is_timeout = self.terminated & (self.lengths == step_limit) & (self.end_flags == "combined")
        return replace(
            self,
            terminated=self.terminated & ~is_timeout,
            truncated=self.truncated | is_timeout,
            step_limit=step_limit,
        )

    def with_observation_space(self, space: Space[Any] | Layout | Kind | None) -> Self:
        """The same episodes, with their observations in the order and of the kinds of `space`."""
        if isinstance(space, str) and columns.checked_kind("observation", space) == "discrete":
            layout = columns.discrete_layout(self.observations, self.layout)
            places: Array | None = np.arange(self.observations[0].size)
        elif space is None or isinstance(space, str):
            return self
        else:
            layout = space if isinstance(space, Layout) else Layout.of_space(space)
            places = self.layout.columns_in(layout)
        if places is None:
            raise InputError(f"The data's observations are {self.layout}, not {layout}.")
        order = places.argsort()

        def arrange(observations: Array) -> Array:
            if (np.diff(order) < 0).any():
                observations = observations.take(order, axis=1)
            return observations.reshape(-1, *layout.shape)

        observations, finals = arrange(self.observations), self.final_observations
        columns.check_categories(observations, layout, partial(_locate, self.offsets))
        finals = None if finals is None else arrange(finals)
        return replace(self, observations=observations, final_observations=finals, layout=layout)

    def with_action_space(self, space: Space[Any] | Kind) -> Self:
        """Replace an inferred action space, or check that a declared one is the same."""
        locate = partial(_locate, self.offsets)
        actions, read = columns.read_actions(self.actions, space, locate, self.offsets)
        if self.action_space_inferred:
            if self.action_names and space != "discrete":
                raise unordered_names(self.action_names)
            inferred = not isinstance(space, Space)
            return replace(self, actions=actions, action_space=read, action_space_inferred=inferred)
        if isinstance(space, Space):
            same = supported_action_space(space) == self.action_space
        else:
            same = isinstance(read, Box) == isinstance(self.action_space, Box)
        if not same:
            raise InputError(
                f"The data's action space is {describe_actions(self.action_space)}, "
                f"not {describe_actions(read)}."
            )
        return self


def offsets_of(ends: Array) -> Array:
    """The offsets of episodes that end on each true row, and on the last."""
    starts: Array = np.flatnonzero(ends[:-1]) + 1
    return np.concatenate([[0], starts, [len(ends)]], dtype=np.int64)


def _at_limit(offsets: Array, step_limit: int) -> Array:
    """(steps,) true on each row that completes `step_limit` more steps of its episode."""
    if step_limit < 1:
        raise InputError(f"The step limit must be at least 1, not {step_limit}.")
    lengths: Array = np.diff(offsets)
    timesteps = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    return (timesteps + 1) % min(step_limit, len(timesteps) + 1) == 0


def _untangle(observations: Observations, steps: int) -> Observations:
    """A tuple holds an array for each part, or else a row for each step, as `zip(*log)` gives."""
    if not isinstance(observations, tuple) or len(observations) != steps:
        return observations
    shapes = (columns.column("observations", [part]).shape for _, part in leaves(observations))
    if all(shape[1:2] == (steps,) for shape in shapes):
        raise InputError(
            f"A tuple of {steps} arrays of {steps} rows could hold steps or parts. Give steps as a "
            "list, or parts as a dict."
        )
    return list(observations)


def _join(name: str, observations: Observations, rows: int | None = None) -> tuple[Array, Layout]:
    parts = {path: columns.column(name, part, rows) for path, part in leaves(observations)}
    if not parts:
        raise InputError(f"The data is empty: {name} has no parts.")
    return columns.join_parts(parts)


def _locate(offsets: Array, name: str, row: int, place: int) -> str:
    episode = np.searchsorted(offsets, row, side="right") - 1
    return f"episode {episode}, step {row - offsets[episode]} (row {row})"
