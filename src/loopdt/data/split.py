"""Holds out whole episodes."""

from typing import NamedTuple

import numpy as np

from loopdt.data.balancing import find_high_return_episodes
from loopdt.data.config import DataConfig
from loopdt.data.episodes import Episodes
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, generator

# A group this large can spare an episode, so even rare successes are seen in validation.
_SPARES_ONE = 5


class Split(NamedTuple):
    """Episode indices, in order. `validation` is empty when there are too few to spare any."""

    training: Array
    validation: Array

    def describe(self, episodes: Episodes) -> dict[str, dict[str, int | None]]:
        return {
            name: {
                "episodes": len(chosen),
                "steps": int(episodes.lengths[chosen].sum()),
                "successes": episodes.count_successes(chosen),
            }
            for name, chosen in self._asdict().items()
        }


def split_episodes(episodes: Episodes, config: DataConfig, seed: int) -> Split:
    usable = ~episodes.unfinished | config.keep_unfinished
    if not usable.any():
        raise InputError("No episode in the data is finished. Turn keep_unfinished on.")
    groups = [usable]
    if config.stratify:
        candidates, is_high = (
            usable & episodes.is_representative,
            find_high_return_episodes(episodes),
        )
        groups = [candidates & is_high, candidates & ~is_high]

    random = generator(seed, Stream.SPLIT)
    held_out = np.zeros(len(episodes), bool)
    for group in groups:
        members = random.permutation(np.flatnonzero(group))
        count = round(config.validation_fraction * len(members))
        if config.validation_fraction and len(members) >= _SPARES_ONE:
            count = max(count, 1)
        if config.stratify and len(members):
            # The default target is the best return, so training must see an episode that has it.
            members = np.roll(members, -1 - episodes.returns[members].argmax())
        held_out[members[:-1][:count]] = True
    return Split(np.flatnonzero(usable & ~held_out), np.flatnonzero(held_out))
