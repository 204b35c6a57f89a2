"""Acting: asks the network for each episode's next action."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pydantic.dataclasses import dataclass

from loopdt.models.cache import Cache, RollingCache
from loopdt.models.graphs import Graphs
from loopdt.models.halting import settle
from loopdt.models.kernels import fast_products
from loopdt.models.perceptron import FeedForwardNetwork
from loopdt.models.threads import adapt_spin_waiting
from loopdt.models.transformer import DecisionTransformer
from loopdt.policy.history import History
from loopdt.policy.info import PolicyInfo
from loopdt.policy.scaling import Scaling
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.errors import InputError
from loopdt.specs.observations import Layout
from loopdt.specs.seeds import Stream, draw_seeds, uniform
from loopdt.specs.settings import CHECKED, Loops

AUTO = math.nan
"""The target "auto", as an array of targets holds it."""


@dataclass(frozen=True, config=CHECKED)
class ActorOptions:
    loops: Loops
    stop_early: bool
    """Stop once the action stops changing, so that `loops` is only the most."""
    sample: bool
    cuda_graphs: bool = False


def gumbel(uniform: torch.Tensor) -> torch.Tensor:
    """The largest logit after adding this noise is a draw from the softmax."""
    return -(-uniform.log()).log()


class PolicyActor:
    """Acts in a batch of episodes that began together.

    `places` picks the policy's inputs from each flattened observation.
    """

    def __init__(
        self,
        network: DecisionTransformer | FeedForwardNetwork,
        scaling: Scaling,
        info: PolicyInfo,
        targets: Array | float,
        seeds: Array,
        options: ActorOptions,
        places: Array | slice,
    ) -> None:
        self.network, self.scaling, self.seeds, self.options = network, scaling, seeds, options
        config = network.config
        self.cache = self.forecast_cache = Cache(config.attention_span)
        # More loops than in training would reach back past the context, where a window stops.
        exact = options.loops <= config.loops and not options.stop_early
        self.graphs = Graphs(self._read_windows) if options.cuda_graphs else None
        if config.attention_span and exact and not self.graphs:
            self.cache = RollingCache(len(seeds), config.attention_span)
            self.forecast_cache = RollingCache(len(seeds), config.attention_span)
        steps = 2 if isinstance(self.cache, RollingCache) else config.context_length
        targets = np.broadcast_to(targets, len(seeds))
        self.automatic = np.isnan(targets)
        self.history = History(scaling, network.encoder, info, steps, targets, places)
        # For each episode: the loops of all its decisions, and of its deepest.
        self.loops_total, self.loops_peak = np.zeros((2, len(seeds)), int)

    @property
    def timestep(self) -> int:
        return self.history.timestep

    @torch.inference_mode()
    @fast_products()
    def act(self, running: Array, observations: Array, rewards: Array) -> Array:
        """One action for each running episode, given the rewards of their previous actions."""
        adapt_spin_waiting()
        if self.network.training:
            self.network.eval()
        self.history.observe(running, observations, rewards)
        if self.automatic.any():
            for episodes, window in self.history.windows(running[self.automatic[running]]):
                self.history.ask(episodes, self._best_plausible_returns(episodes, window))
        actions = np.concatenate([self._decide(*each) for each in self.history.windows(running)])
        self.history.record(running, actions)
        return actions

    def _decide(self, episodes: Array, window: Batch) -> Array:
        outputs, loops = self._predict(episodes, window)
        if not outputs.isfinite().all():
            raise InputError(
                f"The policy's output at step {self.timestep} is not finite. Its observations or "
                "target are far outside anything in the data."
            )
        self.loops_total[episodes] += loops
        self.loops_peak[episodes] = np.maximum(self.loops_peak[episodes], loops)
        if self.options.sample:
            noise = uniform(self.seeds[episodes], self.timestep, outputs.shape[1])
            outputs = outputs + gumbel(torch.from_numpy(noise)).to(outputs)
        return self.scaling.to_actions(outputs).numpy(force=True)

    def _predict(self, episodes: Array, window: Batch) -> tuple[torch.Tensor, Array | int]:
        """The network's outputs, and the loops that they took."""
        network, loops = self.network, self.options.loops
        if self.graphs and self.timestep + 1 >= network.config.context_length:
            # A power of two, so that few graphs serve as the episodes end.
            count = len(episodes)
            rows = torch.arange(1 << (count - 1).bit_length()) % count
            return self.graphs([part[rows] for part in window[:4]])[:count], loops
        if isinstance(network, FeedForwardNetwork):
            return self._read_windows(window[:4]), loops
        if self.options.stop_early:
            outputs, used = settle(network, network.embed(*window[:4]), loops, self.cache)
            return outputs, used.numpy(force=True)
        states = self._newest_states(episodes, window.returns_to_go, window, loops, self.cache)
        return network.read(states), loops

    def _read_windows(self, steps: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.network(*steps, loops=self.options.loops, output="newest-step")

    def _best_plausible_returns(self, episodes: Array, window: Batch) -> Array:
        network = self.network
        assert isinstance(network, DecisionTransformer)
        assert network.return_head
        # At the depth that the head was trained to read.
        loops = network.config.loops
        states = self._newest_states(episodes, None, window, loops, self.forecast_cache)
        best = network.return_head.best_plausible(states)
        return (best * self.scaling.return_scale).numpy(force=True)

    def _newest_states(
        self,
        episodes: Array,
        returns_to_go: torch.Tensor | None,
        window: Batch,
        loops: int,
        cache: Cache,
    ) -> torch.Tensor:
        network = self.network
        assert isinstance(network, DecisionTransformer)
        steps = returns_to_go, window.observations, window.actions, window.timesteps
        if not isinstance(cache, RollingCache):
            return network.states(*steps, loops=loops, output="newest-step", cache=cache)
        embedded = network.embed(*steps)
        new = cache.begin(torch.tensor(episodes, device=embedded.device), self.timestep)
        return network.advance(embedded[:, -new:], cache, loops)


class Actor:
    """Keeps the history of one episode. `Policy.actor` makes one."""

    def __init__(self, start: Callable[[Array], PolicyActor], layout: Layout, seed: int) -> None:
        self._start, self._layout, self._seed = start, layout, seed
        self._episodes = 0
        self.reset()

    @property
    def loops_used(self) -> int:
        """By all of this episode's decisions so far."""
        return int(self._batch.loops_total[0])

    def reset(self) -> None:
        """Forget the episode so far, and ask for the whole target again."""
        self._batch = self._start(draw_seeds(self._seed, Stream.EVALUATION, 1, self._episodes))
        self._episodes += 1

    def act(self, observation: Any, reward: float = 0.0) -> Array | int:
        """The next action. `reward` came with this observation, and is not read on the first.

        A call that raises changes no state, so it can be repeated with corrected arguments.
        """
        observation = self._layout.flatten(observation)[None]
        numbers = self._layout.numbers_of(observation)
        for part, place, stray in self._layout.strays(observation):
            if stray[0]:
                raise InputError(f"The observation holds {numbers[0, place]:g} for {part}.")
        if not (np.isfinite(numbers).all() and np.isfinite(np.float64(reward))):
            raise InputError(
                f"The observation or reward at step {self._batch.timestep} is NaN or infinite."
            )
        action = self._batch.act(np.zeros(1, int), observation, np.reshape(reward, 1))[0]
        return int(action) if isinstance(action, np.integer) else np.asarray(action)
