"""The rewards that a guiding critic learns from."""

from dataclasses import replace

import numpy as np

from loopdt.data.episodes import Episodes
from loopdt.specs.arrays import Array

_BUILDING_UP = 0.5  # the correlation of a return's size with its episode's length
_EPISODES_PER_WEIGHT = 10


def for_critic(episodes: Episodes, return_scale: float) -> Episodes:
    """With rewards that a critic with no memory can use, of about 1 a step once scaled."""
    rewards, lengths = episodes.rewards, episodes.lengths
    if _paid_in_arrears(episodes):
        # No state tells how much was earned before it.
        rewards = _shared_out(episodes)
    factor = return_scale * int(lengths.max()) / episodes.largest_return_to_go()
    return replace(episodes, rewards=(factor * rewards).astype(np.float32))


def _paid_in_arrears(episodes: Episodes) -> bool:
    """Whether each return comes at the last step, and yet builds up over its episode.

    A prize for reaching a goal does not. Spread out, it would pay the policy to stay away.
    """
    last_rewards = episodes.rewards[episodes.offsets[1:] - 1]
    if np.count_nonzero(episodes.rewards) > np.count_nonzero(last_rewards):
        return False
    mask = episodes.is_representative
    sizes, lengths = abs(last_rewards[mask]), episodes.lengths[mask]
    if len(np.unique(lengths)) < 2:
        return True
    return bool(np.ptp(sizes) and np.corrcoef(sizes, lengths)[0, 1] > _BUILDING_UP)


def _shared_out(episodes: Episodes) -> Array:
    """Each return over its steps, by a linear fit of returns to their episodes' observations.

    What the fit leaves is spread evenly, so each episode keeps its return.
    """
    lengths, starts, mask = episodes.lengths, episodes.offsets[:-1], episodes.is_representative
    observations = episodes.observations.reshape(episodes.steps, -1).clip(
        *episodes.observation_range
    )
    explained = np.zeros(episodes.steps)
    if mask.sum() >= _EPISODES_PER_WEIGHT * (observations.shape[1] + 1):
        sums = np.column_stack([np.add.reduceat(observations, starts, dtype=np.float64), lengths])
        weights = np.linalg.lstsq(sums[mask], episodes.returns[mask], rcond=None)[0]
        explained = np.einsum("so,o->s", observations, weights[:-1])
    left = episodes.returns - np.add.reduceat(explained, starts)
    return explained + np.repeat(left / lengths, lengths)
