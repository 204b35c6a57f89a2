"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np

from loopdt.specs.arrays import Array


class Stream(IntEnum):
    """What a random number is for. Separate streams keep evaluation off the collected starts."""

    COLLECTION = 0
    EVALUATION = 1
    ROLLOUTS = 2
    SPLIT = 3
    WEIGHTS = 4
    WINDOWS = 5
    EPOCHS = 6
    DROPOUT = 7
    LOOPS = 8
    EXPLORATION = 9
    CRITIC = 10


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """The `index`th generator of a stream. Keyed by step, it leaves no state to checkpoint."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))


def draw_seeds(seed: int, stream: Stream, count: int, index: int = 0) -> Array:
    """`count` seeds, of which the first do not depend on `count`. They fit any environment's."""
    return generator(seed, stream, index).integers(2**31, size=count)


def uniform(seeds: Array, timestep: int, count: int) -> Array:
    """(episodes, count) numbers in (0, 1) that depend only on each episode's seed and the timestep.

    This is SplitMix64's output function on a counter: unlike a generator per episode, it serves
    a whole batch in one pass.
    """
    counters = np.arange(timestep * count + 1, (timestep + 1) * count + 1, dtype=np.uint64)
    bits = (seeds.astype(np.uint64)[:, None] << 32 ^ counters) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return (((bits ^ bits >> 31) >> 12) + 0.5) / 2**52
