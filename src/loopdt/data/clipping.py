"""Reports a dataset's outliers, and clips them for training."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from loopdt.data.episodes import Episodes
from loopdt.data.outliers import Range
from loopdt.specs.arrays import Array
from loopdt.specs.spaces import exceeds_bounds, make_float32_box

Field = Literal["observation", "action", "reward", "return"]

_TREATMENTS: dict[Field, str] = {
    "observation": "Normalization ignores them, and the policy clamps them.",
    "action": "They set neither the action scale nor inferred bounds, and training clips them.",
    "reward": "Their episodes set no target or sampling weight, and training replaces them.",
    "return": "Their episodes set no target or sampling weight.",
}


class Outliers(NamedTuple):
    """The outliers of one field, described by the first of them."""

    field: Field
    row_count: int
    row: int  # among all steps, counted from 0
    episode: int
    step: int
    column: int
    value: float
    low: float  # the inlier range of `column`
    high: float

    def __str__(self) -> str:
        unit = "episode" if self.field == "return" else "row"
        column = f", column {self.column}" if self.field in ("observation", "action") else ""
        return (
            f"The {self.field}s have outliers in {self.row_count:,} {unit}(s), first "
            f"{self.value:.6g} at row {self.row} (episode {self.episode}, step {self.step}{column})"
            f", where the others run from {self.low:.6g} to {self.high:.6g}. "
            f"{_TREATMENTS[self.field]}"
        )


def find_outliers(episodes: Episodes) -> list[Outliers]:
    """Returns an entry for each field that has outliers."""
    found: list[Outliers] = []

    def add(field: Field, values: Array, is_outlier: Array, inlier_range: Range) -> None:
        if not len(indices := np.flatnonzero(is_outlier.any(1))):
            return
        index, column = int(indices[0]), int(is_outlier[indices[0]].argmax())
        row = int(episodes.offsets[index]) if field == "return" else index
        episode = int(np.searchsorted(episodes.offsets, row, side="right")) - 1
        step = row - int(episodes.offsets[episode])
        value, low, high = (float(array[column]) for array in (values[index], *inlier_range))
        found.append(Outliers(field, len(indices), row, episode, step, column, value, low, high))

    numbers, inlier_range = (
        episodes.layout.numbers_of(episodes.observations),
        episodes.observation_range,
    )
    add("observation", numbers, inlier_range.excludes(numbers), inlier_range)
    if isinstance(space := episodes.action_space, Box):
        actions = episodes.actions.reshape(episodes.steps, -1)
        if not episodes.action_space_inferred:  # the environment clipped these itself
            actions = actions.clip(space.low.ravel(), space.high.ravel())
        is_outlier = exceeds_bounds(actions, make_float32_box(*episodes.action_range))
        add("action", actions, is_outlier, episodes.action_range)
    rewards = episodes.rewards[:, None]
    is_outlier = episodes.reward_range.excludes(rewards)
    add("reward", rewards, is_outlier, episodes.reward_range)
    is_explained = np.logical_or.reduceat(is_outlier, episodes.offsets[:-1])
    return_range = Range(*np.reshape(episodes.return_range, (2, 1)))
    is_outlier = episodes.has_outlier_return[:, None] & ~is_explained
    add("return", episodes.returns[:, None], is_outlier, return_range)
    return found


def clip_outliers(episodes: Episodes) -> Episodes:
    """Returns the episodes to train on. Observations are left to the policy, which clamps them.

    An outlier action is clipped to the inlier range. An outlier reward becomes the median reward,
    since clipping it could turn a failure into a success. If only one episode has an outlier
    return, its rewards are clipped to the others' range. Several may show a real penalty.
    """
    actions, rewards = episodes.actions, episodes.rewards
    if isinstance(episodes.action_space, Box):
        low, high = (bound.reshape(actions.shape[1:]) for bound in episodes.action_range)
        if (actions.min(0) < low).any() or (actions.max(0) > high).any():
            actions = actions.clip(low, high)
    if (is_outlier := episodes.reward_range.excludes(rewards)).any():
        rewards = np.where(is_outlier, np.median(rewards), rewards)
    if episodes.has_outlier_return.sum() == 1 < len(episodes):
        others = rewards[~episodes.has_outlier_return.repeat(episodes.lengths)]
        rewards = rewards.clip(others.min(), others.max())
    if actions is episodes.actions and rewards is episodes.rewards:
        return episodes
    return replace(episodes, actions=actions, rewards=rewards)
