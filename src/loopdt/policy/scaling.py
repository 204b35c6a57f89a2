"""Converts between the environment's units and the network's."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from loopdt.data.episodes import Episodes
from loopdt.data.outliers import Range
from loopdt.policy.config import ScalingConfig
from loopdt.policy.pixels import Pixels
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.observations import Layout, Part
from loopdt.specs.spaces import ActionSpace, bounds_of, choice_counts

_CHUNK_ROWS = 65_536
_EPSILON = 1e-6
_UNBOUNDED = float(np.finfo(np.float32).max)  # finite, since a checkpoint must be


class Scaling(nn.Module):
    """Its buffers are saved with the weights, so a policy cannot lose them.

    It takes observations whose images have been encoded, into `encoded_size` numbers at their end.
    Those pass unchanged. `pixels` scales the frames for the encoder.
    """

    observation_mean: Tensor  # float64 if the data's observations are
    observation_deviation: Tensor
    observation_bounds: Tensor | None  # (2, features) in standardized units; None if unbounded
    return_scale: Tensor
    action_center: Tensor
    action_radius: Tensor
    action_low: Tensor
    action_high: Tensor
    feature_sources: Tensor
    feature_values: Tensor
    feature_is_category: Tensor

    def __init__(self, layout: Layout, action_space: ActionSpace, encoded_size: int) -> None:
        super().__init__()
        self.pixels = Pixels(layout) if layout.images else None
        if layout.images:
            layout = Layout((*layout.numbers.parts, Part(("images",), (encoded_size,))))
        self.action_space = action_space
        self.choices = choice_counts(action_space)
        self.register_buffer("observation_mean", torch.zeros(math.prod(layout.shape)))
        self.register_buffer("observation_deviation", torch.ones(math.prod(layout.shape)))
        self.register_buffer("observation_bounds", None)
        self.register_buffer("return_scale", torch.ones(()))
        low, high = (torch.tensor(bound).flatten() for bound in bounds_of(action_space))
        if not self.choices:
            self.register_buffer("action_center", torch.zeros(len(low)))
            self.register_buffer("action_radius", torch.ones(len(low)))
        sources, values, is_category = map(torch.from_numpy, _features(layout))
        self.has_categories = bool(is_category.any())
        # These follow from the spaces, which are stored beside the tensors.
        derived = {
            "action_low": low,
            "action_high": high,
            "feature_sources": sources,
            "feature_values": values,
            "feature_is_category": is_category,
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)

    def fit(self, episodes: Episodes, chosen: Array, config: ScalingConfig, squash: bool) -> None:
        """Take the statistics from the chosen episodes. `squash`: the network ends with tanh."""
        self.return_scale.fill_(config.return_scale)
        if config.normalize_observations:
            rows = episodes.rows_of(chosen)
            numbers = episodes.layout.numbers_of(episodes.observations)
            inliers = episodes.observation_range if config.clip_outliers else None
            mean, deviation = _compute_moments(numbers, rows, inliers or _get_full_range(numbers))
            # A feature that varies only by rounding is constant, and must not be magnified.
            precision = np.finfo(numbers.dtype).eps * abs(mean) + np.finfo(np.float32).tiny
            deviation = np.where(deviation > precision, deviation, 1)
            if numbers.dtype == np.float64:
                self.observation_mean = self.observation_mean.double()
            self.observation_mean[: len(mean)] = torch.from_numpy(mean)
            self.observation_deviation[: len(mean)] = torch.from_numpy(deviation)
            if self.pixels:
                self.pixels.fit(episodes.observations, rows)
        self.fit_observation_bounds(episodes, config)
        if isinstance(self.action_space, Box):
            # Bounds can be open, or far wider than any action taken, so the data sets the scale.
            # Only tanh needs the bounds themselves, to be able to reach them.
            low, high = self.action_low, self.action_high
            actions = episodes.actions.reshape(episodes.steps, -1)
            extremes = episodes.action_range if config.clip_outliers else _get_full_range(actions)
            seen = torch.from_numpy(np.stack(extremes)).clamp(low, high)
            bounds = torch.stack([low, high])
            if squash:
                seen = torch.where(bounds.abs() < torch.finfo().max, bounds, seen)
            low, high = seen / 2
            self.action_center.copy_(high + low)
            self.action_radius.copy_(torch.where(high > low, high - low, _EPSILON))

    def fit_observation_bounds(self, episodes: Episodes, config: ScalingConfig) -> None:
        """Bounds the features that could otherwise reach the network with a huge magnitude.

        Those have an outlier, or a deviation so small that it may be rounding noise. A bound lies
        one range width beyond the inliers, so a clamped value still differs from them.
        """
        self.observation_bounds = None
        if not (config.clip_outliers and config.normalize_observations):
            return
        low, high = episodes.observation_range
        minimum, maximum = _get_full_range(episodes.layout.numbers_of(episodes.observations))
        mean = self.observation_mean[: len(low)].numpy()
        deviation = self.observation_deviation[: len(low)].numpy()
        is_bounded = (minimum < low) | (maximum > high) | (deviation < _EPSILON)
        if is_bounded.any():
            bounds = np.tile([[-_UNBOUNDED], [_UNBOUNDED]], len(self.observation_mean))
            standardized = (np.stack([low - (high - low), high + (high - low)]) - mean) / deviation
            bounds[:, np.flatnonzero(is_bounded)] = standardized[:, is_bounded]
            self.observation_bounds = torch.from_numpy(bounds).float()

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """The stored tensors decide the mean's dtype, and whether there are bounds."""
        mean = self.observation_mean
        self.observation_mean = mean.to(state_dict.get(f"{prefix}observation_mean", mean).dtype)
        has_bounds = f"{prefix}observation_bounds" in state_dict
        deviation = self.observation_deviation
        self.observation_bounds = deviation.new_empty(2, len(deviation)) if has_bounds else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def observation_dtype(self) -> type[np.floating]:
        """The precision in which observations must reach `scale_observations`."""
        return np.float64 if self.observation_mean.dtype == torch.float64 else np.float32

    @property
    def normalized(self) -> bool:
        """Whether statistics were taken from data."""
        shifted = self.observation_mean.any() or (self.pixels and self.pixels.mean.any())
        return bool(shifted or (self.observation_deviation != 1).any())

    def forward(self, batch: Batch) -> Batch:
        """The batch in the network's units: flat, with each discrete observation as a one-hot."""
        return batch._replace(
            returns_to_go=batch.returns_to_go / self.return_scale,
            observations=self.scale_observations(batch.observations, 2),
            actions=self.scale_actions(batch.actions, 2),
        )

    def scale_observations(self, observations: Tensor, leading: int) -> Tensor:
        """The first `leading` dimensions are kept."""
        given = observations.reshape(*observations.shape[:leading], -1)
        # Centering precedes the cast to float32, which would erase a small change in a large value.
        mean, deviation = self.observation_mean, self.observation_deviation
        scaled = (given.to(mean.dtype) - mean).to(deviation.dtype) / deviation
        if self.observation_bounds is not None:
            scaled = scaled.clamp(self.observation_bounds[0], self.observation_bounds[1])
        if not self.has_categories:
            return scaled
        one_hot = (given[..., self.feature_sources] == self.feature_values).to(scaled.dtype)
        return one_hot.where(self.feature_is_category, scaled[..., self.feature_sources])

    def scale_actions(self, actions: Tensor, leading: int) -> Tensor:
        actions = actions.reshape(*actions.shape[:leading], -1)
        if self.choices:
            actions = actions - self.action_low
            return actions[..., 0] if len(self.choices) == 1 else actions
        # Logs can hold actions from before the environment clipped them.
        actions = actions.clamp(self.action_low, self.action_high)
        return (actions - self.action_center) / self.action_radius

    def likeliest(self, logits: Tensor) -> Tensor:
        """(..., choices) the best option of each discrete choice, counted from 0."""
        return torch.stack([each.argmax(-1) for each in logits.split(self.choices, -1)], -1)

    def to_actions(self, outputs: Tensor) -> Tensor:
        """(episodes, action_size) outputs as actions: the likeliest, or clipped to the bounds."""
        if self.choices:
            actions = self.likeliest(outputs) + self.action_low
        else:
            actions = outputs * self.action_radius + self.action_center
            actions = actions.clamp(self.action_low, self.action_high)
        return actions.view(-1, *self.action_space.shape or ())


def _features(layout: Layout) -> tuple[Array, Array, Array]:
    """For each input of the network: the number it reads, a value, and if it tests for that."""
    sources, values, is_category = [], [], []
    for part, where in zip(layout.parts, layout.slices, strict=True):
        size = part.count or part.size
        sources.append(np.resize(np.arange(where.start, where.stop), size))
        values.append(np.arange(part.start, part.start + size, dtype=np.float32))
        is_category.append(np.full(size, part.count > 0))
    return np.concatenate(sources), np.concatenate(values), np.concatenate(is_category)


def _get_full_range(values: Array) -> Range:
    return Range(values.min(0), values.max(0))


def _compute_moments(values: Array, rows: Array, inlier_range: Range) -> tuple[Array, Array]:
    """Returns each column's mean and standard deviation over its inliers among `rows`, in float64.

    It reads a chunk at a time, so the data is never copied whole.
    """
    # Sums relative to an inlier lose no precision to a large offset, and are 0 for a constant.
    origin = values[rows[0]].clip(*inlier_range).astype(np.float64)
    count, total, squares = np.zeros((3, len(origin)))
    for indices in np.array_split(rows, math.ceil(len(rows) / _CHUNK_ROWS)):
        chunk = values[indices]
        is_inlier = ~inlier_range.excludes(chunk)
        differences = (chunk - origin) * is_inlier
        count += is_inlier.sum(0)
        total += differences.sum(0)
        squares += np.square(differences).sum(0)
    shift, mean_square = total / count.clip(1), squares / count.clip(1)
    return origin + shift, np.sqrt((mean_square - shift**2).clip(0))
