"""The recent steps of episodes in play, as the windows that a network reads."""

from collections.abc import Iterator

import numpy as np
import torch

from loopdt.models.encoder import ImageEncoder
from loopdt.policy.info import PolicyInfo
from loopdt.policy.scaling import Scaling
from loopdt.policy.sight import Sight
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.spaces import bounds_of

# Steps per pass through the network. More would spill a CPU's cache and gain nothing.
_STEPS_PER_PASS = 2048


class History:
    """For episodes that began together, so their windows need no padding.

    Each step is `observe`, then `windows`, then `record`. `places` picks the policy's inputs from
    each flattened observation. Only `record` advances the episode, so a step that fails before it
    can be repeated.
    """

    def __init__(
        self,
        scaling: Scaling,
        encoder: ImageEncoder | None,
        info: PolicyInfo,
        context_length: int,
        targets: Array,
        places: Array | slice,
    ) -> None:
        self.scaling, self.context_length = scaling, context_length
        self.info, self.places, self.timestep = info, places, 0
        pixels = scaling.pixels
        self.sight = Sight(pixels, encoder, len(targets)) if pixels and encoder else None
        # In float64, like the sums that gave training its returns-to-go.
        self.remaining = targets.astype(np.float64)
        # Rings: step t is kept at t % context_length.
        ring = len(targets), context_length
        self.returns_to_go = np.zeros(ring, np.float32)
        self._newest_remaining = self.remaining
        feature_count = len(scaling.observation_mean)
        self.observations = np.zeros((*ring, feature_count), scaling.observation_dtype)
        low, _ = bounds_of(scaling.action_space)
        self.actions = np.full((*ring, *low.shape), low if scaling.choices else 0, low.dtype)

    def observe(self, running: Array, observations: Array, rewards: Array) -> None:
        """`rewards` came with these observations, and are not read at the first step."""
        remaining = self._newest_remaining = self.remaining[running]
        if self.timestep and not self.info.delayed_reward:
            remaining -= rewards.clip(-1, 1) if self.info.clipped_rewards else rewards
        newest = self.timestep % self.context_length
        self.returns_to_go[running, newest] = remaining
        flat = observations.reshape(len(running), -1)[:, self.places]
        self.observations[running, newest] = self.sight.see(running, flat) if self.sight else flat

    def windows(self, running: Array) -> Iterator[tuple[Array, Batch]]:
        """The running episodes in order, a few at a time, with their scaled windows."""
        recent = np.arange(max(self.timestep + 1 - self.context_length, 0), self.timestep + 1)
        size = max(_STEPS_PER_PASS // len(recent), 1)
        for first in range(0, len(running), size):
            episodes = running[first : first + size]
            slots = episodes[:, None], recent % self.context_length
            steps = (ring[slots] for ring in (self.returns_to_go, self.observations, self.actions))
            timesteps = np.tile(recent, (len(episodes), 1))
            mask = np.ones_like(timesteps, bool)
            window = Batch(*map(torch.from_numpy, (*steps, timesteps, mask)))
            yield episodes, self.scaling(window.to(self.scaling.return_scale.device))

    def ask(self, episodes: Array, returns_to_go: Array) -> None:
        """Replace the newest return-to-go of these episodes."""
        self.returns_to_go[episodes, self.timestep % self.context_length] = returns_to_go

    def record(self, running: Array, actions: Array) -> None:
        self.actions[running, self.timestep % self.context_length] = actions
        self.remaining[running] = self._newest_remaining
        if self.sight:
            self.sight.commit_frames()
        self.timestep += 1
