"""Cuts batches of windows out of episodes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loopdt.data.balancing import compute_episode_weights
from loopdt.data.config import DataConfig
from loopdt.data.episodes import Episodes
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, generator

_VALIDATION_STEPS, _STEPS_PER_PASS = 20_000, 1024


class Windows:
    """Gathers windows of up to `context_length` steps. None crosses an episode's end."""

    def __init__(self, episodes: Episodes, context_length: int, frame_stack: int = 1) -> None:
        self.episodes, self.frame_stack = episodes, frame_stack
        self.length = min(context_length, int(episodes.lengths.max()))
        self.returns_to_go = episodes.returns_to_go()
        self._tables: list[Any] = [self.returns_to_go, episodes.observations, episodes.actions]

    def move_to(self, device: torch.device) -> None:
        """Keep a copy of the steps there, so that only their indices travel."""
        try:
            self._tables = [torch.tensor(each, device=device) for each in self._tables]
        except torch.OutOfMemoryError:
            raise InputError(
                f"The data does not fit on {device}. Turn data_on_device off."
            ) from None

    def gather(self, chosen: Array, starts: Array) -> Batch:
        """For each i, the window of episode `chosen[i]` that begins at its step `starts[i]`."""
        episodes, earlier = self.episodes, self.frame_stack - 1
        lengths = episodes.lengths[chosen, None]
        wanted = starts[:, None] + np.arange(-earlier, self.length)
        timesteps = np.maximum(np.minimum(wanted, lengths - 1), 0)
        rows = episodes.offsets[chosen, None] + timesteps
        own = rows[:, earlier:]
        steps = (table[at] for table, at in zip(self._tables, (own, rows, own), strict=True))
        mask = wanted[:, earlier:] < lengths
        return Batch(*map(torch.as_tensor, (*steps, timesteps[:, earlier:], mask)))

    def cover(self, chosen: Array) -> Iterator[Batch]:
        """Batches that hold each step of the episodes once, thinned evenly if there are many."""
        counts = -(-self.episodes.lengths[chosen] // self.length)
        ends = counts.cumsum()
        total = int(counts.sum())
        kept = min(total, math.ceil(_VALIDATION_STEPS / self.length))
        windows = np.arange(kept) * total // max(kept, 1)
        size = math.ceil(_STEPS_PER_PASS / self.length)
        for first in range(0, kept, size):
            batch = windows[first : first + size]
            owners = np.searchsorted(ends, batch, side="right")
            yield self.gather(chosen[owners], (batch - (ends - counts)[owners]) * self.length)


class Sampler:
    """Training batches. Each depends only on the seed and the step, so a resumed run repeats it."""

    def __init__(self, windows: Windows, chosen: Array, config: DataConfig, seed: int) -> None:
        self.windows, self.chosen, self.config, self.seed = windows, chosen, config, seed
        lengths = windows.episodes.lengths[chosen]
        weights = compute_episode_weights(windows.episodes, chosen, config)
        high = windows.episodes.successes[chosen]
        self.cumulative_weights = weights.cumsum()
        self.success_oversampling = 1.0
        """How many times as often a step of a success is drawn as another step."""
        if high.any() and weights[~high].any():
            shares = [weights[each].sum() / lengths[each].sum() for each in (high, ~high)]
            self.success_oversampling = float(shares[0] / shares[1])

    def sample(self, step: int, share: Callable[[int], slice] = slice) -> Batch:
        """The batch for a step, counted from 0. `share` picks a part of it, given its size."""
        random = generator(self.seed, Stream.WINDOWS, step)
        size, length = self.config.batch_size, self.windows.length
        if self.config.windows == "epochs":
            epoch, position = divmod(step, steps_per_epoch(len(self.chosen), size))
            order = generator(self.seed, Stream.EPOCHS, epoch).permutation(self.chosen)
            chosen = order[position * size : (position + 1) * size]
        else:
            draws = random.uniform(0, self.cumulative_weights[-1], size)
            chosen = self.chosen[np.searchsorted(self.cumulative_weights, draws)]

        lengths = self.windows.episodes.lengths[chosen]
        starts = random.integers(lengths)
        if self.config.windows != "forward":
            # Windows that only start at a random step rarely hold an episode's first steps.
            starts -= random.integers(length, size=len(chosen))
            starts = starts.clip(0, np.maximum(lengths - length, 0))
        own = share(len(chosen))
        return self.windows.gather(chosen[own], starts[own])


def steps_per_epoch(episodes: int, batch_size: int) -> int:
    return math.ceil(episodes / batch_size)
