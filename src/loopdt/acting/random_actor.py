"""Random play."""

import numpy as np
from gymnasium.spaces import Box

from loopdt.specs.arrays import Array
from loopdt.specs.seeds import uniform
from loopdt.specs.spaces import ActionSpace, bounds_of


class RandomActor:
    """Uniform actions. Along an open bound they are standard normal, or its magnitude."""

    def __init__(self, space: ActionSpace, seeds: Array) -> None:
        self.space, self.seeds, self.timestep = space, seeds, -1

    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        self.timestep += 1
        space, seeds = self.space, self.seeds[running]
        low, high = bounds_of(space)
        draws = uniform(seeds, self.timestep, low.size).reshape(-1, *low.shape)
        if not isinstance(space, Box):
            return low + (draws * (high - low + 1)).astype(np.int64)
        below, above = space.bounded_below, space.bounded_above
        low, high = np.where(below, low, 0), np.where(above, high, 0)
        actions = low * (1 - draws) + high * draws
        if not space.is_bounded():
            from scipy.special import ndtri

            normal = ndtri(draws)
            choices = [actions, low + abs(normal), high - abs(normal)]
            actions = np.select([below & above, below, above], choices, normal)
        return actions.astype(np.float32)
