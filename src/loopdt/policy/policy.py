"""A network with the scaling, spaces and target that it needs to act."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch
from torch import nn

from loopdt.files import StrPath, digest, reading
from loopdt.models.config import FeedForwardConfig, ModelConfig
from loopdt.models.graphs import require_cuda
from loopdt.models.perceptron import FeedForwardNetwork
from loopdt.models.transformer import DecisionTransformer
from loopdt.policy.actor import AUTO, Actor, ActorOptions, PolicyActor
from loopdt.policy.info import METHODS_WITH_A_TARGET, TRANSFORMER_METHODS, PolicyInfo
from loopdt.policy.scaling import Scaling
from loopdt.policy.sight import encode_windows
from loopdt.policy.tensor_file import read_tensors, write_tensors
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.errors import InputError, LoopdtWarning
from loopdt.specs.images import dimensions
from loopdt.specs.observations import Layout
from loopdt.specs.settings import Depth, Loops, Seed, Target, checked
from loopdt.specs.spaces import ActionSpace, space_from_json, space_to_json

POLICY_FILE = "policy.safetensors"
_FORMAT, _VERSION = "loopdt policy", 2

# Asking for a little more than the best episode is usual, and draws no remark.
_TARGET_SLACK = 0.1
_OPTIONAL_HEADS = "network.return_head.", "network.next_state_head."


class Policy(nn.Module):
    """`network` works in scaled units, and `scaling` converts to and from the environment's."""

    def __init__(
        self,
        config: ModelConfig | FeedForwardConfig,
        layout: Layout,
        action_space: ActionSpace,
        info: PolicyInfo,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.layout, self.action_space, self.info = layout, action_space, info
        self.scaling = scaling = Scaling(layout, action_space, config.width)
        sizes = len(scaling.feature_sources), scaling.choices or len(scaling.action_low)
        images = [dimensions(part.shape) for part in layout.images]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network: DecisionTransformer | FeedForwardNetwork = (
                DecisionTransformer(config, *sizes, discrete=self.discrete, images=images)
                if isinstance(config, ModelConfig)
                else FeedForwardNetwork(config, *sizes, discrete=self.discrete, images=images)
            )
        self._network_shapes = _get_shapes(self.network)
        self.eval()

    def check_network(self, purpose: str) -> None:
        """Raises `InputError` if the network's tensors are not those that its config builds.

        A file stores only the config, so a wrapped or replaced module could not be rebuilt.
        """
        expected, actual = self._network_shapes, _get_shapes(self.network)
        mismatches = {
            "missing": [name for name in expected if name not in actual],
            "unexpected": [name for name in actual if name not in expected],
            "resized": [
                name for name in actual if expected.get(name, actual[name]) != actual[name]
            ],
        }
        listing = "; ".join(f"{k} keys: {', '.join(v)}" for k, v in mismatches.items() if v)
        if listing:
            raise InputError(
                f"{purpose} needs policy.network to match its config, but it has {listing}. "
                "Restore the modules that were wrapped or replaced."
            )

    def load_initial_weights(self, source: Policy) -> None:
        """Copies the weights and the scaling of `source`. Only optional heads may differ."""
        source.check_network("Fine-tuning")
        own, weights = self.state_dict(), source.state_dict()
        shared = {k: v for k, v in weights.items() if k in own or not k.startswith(_OPTIONAL_HEADS)}
        self.load_state_dict(
            {k: v for k, v in own.items() if k.startswith(_OPTIONAL_HEADS)} | shared
        )

    def inputs(self, batch: Batch) -> Batch:
        """Windows of data as the network reads them: on its device, encoded and scaled."""
        batch, pixels, encoder = batch.to(self.device), self.scaling.pixels, self.network.encoder
        return self.scaling(encode_windows(pixels, encoder, batch) if pixels and encoder else batch)

    def transformer(self, purpose: str) -> DecisionTransformer:
        """The network, for a purpose that a baseline's cannot serve."""
        if not isinstance(self.network, DecisionTransformer):
            raise InputError(
                f"{purpose} needs a transformer, and this policy was trained by {self.info.method}."
            )
        return self.network

    @property
    def takes_target(self) -> bool:
        return self.info.method in METHODS_WITH_A_TARGET

    @property
    def discrete(self) -> bool:
        return bool(self.scaling.choices)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def action_names(self) -> tuple[str, ...]:
        """What the log called actions 0, 1, ..., if it named them."""
        return self.info.action_names

    @property
    def device(self) -> torch.device:
        return self.scaling.return_scale.device

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def fingerprint(self) -> str:
        """SHA-256 of the weights and the scaling."""
        return digest({name: each.numpy(force=True) for name, each in self.state_dict().items()})

    def actor(
        self,
        target_return: Target | None = None,
        *,
        loops: Depth | None = None,
        max_loops: int | None = None,
        sample: bool | None = None,
        seed: int = 0,
        cuda_graphs: bool = False,
    ) -> Actor:
        """An actor for one episode at a time.

        Args:
            target_return: The return to ask for. By default, the best one in the data. "auto"
                asks at each step for the best that is plausible, and needs no rewards.
            loops: Times to apply the blocks, if not as many as in training. "auto" stops
                each decision once its action stops changing.
            max_loops: The most that "auto" may use, if not as many as in training.
            sample: Draw discrete actions, from `seed`, instead of taking the likeliest. By
                default, only in Atari.
            cuda_graphs: On a GPU, record a decision as a CUDA graph, and replay it.
        """
        target = self.choose_target(target_return)
        options = self.actor_options(loops, max_loops, sample, cuda_graphs)
        return Actor(
            lambda seeds: self.batch_actor(target, seeds, options),
            self.layout,
            checked(Seed, seed, "seed"),
        )

    def batch_actor(
        self,
        targets: Array | float,
        seeds: Array,
        options: ActorOptions,
        places: Array | slice = slice(None),
    ) -> PolicyActor:
        """An actor for one episode per seed, all starting now."""
        return PolicyActor(self.network, self.scaling, self.info, targets, seeds, options, places)

    def actor_options(
        self,
        loops: Depth | None = None,
        max_loops: int | None = None,
        sample: bool | None = None,
        cuda_graphs: bool = False,
    ) -> ActorOptions:
        if cuda_graphs:
            require_cuda(self.device)
            if loops == "auto":
                raise InputError("A CUDA graph has a fixed depth. Give a number of loops.")
        if sample and not self.discrete:
            raise InputError("Only discrete actions can be sampled. This policy's are continuous.")
        if max_loops is not None and loops != "auto":
            raise InputError("max_loops limits automatic depth, so set loops to auto as well.")
        if loops not in (None, 1):
            self.transformer("Looping")
        most = checked(Loops | None, max_loops, "max_loops") if loops == "auto" else loops
        values = {
            "loops": self.network.config.loops if most is None else most,
            "stop_early": loops == "auto",
            "sample": self.info.sample if sample is None else sample,
            "cuda_graphs": cuda_graphs,
        }
        return checked(ActorOptions, values, "setting")

    def choose_target(self, target_return: Target | None) -> float:
        """The target to use, or `AUTO`. Warns of one that is far from anything in the data."""
        if target_return is None:
            if self.info.target_return is None:
                raise InputError("This policy was imported with no target. Give a target return.")
            return self.info.target_return
        if not self.takes_target:
            message = f"A policy trained by {self.info.method} acts the same for every target."
            warnings.warn(message, LoopdtWarning, stacklevel=3)
        if target_return == "auto":
            if not self.takes_target:
                return self.choose_target(None)
            if not self.transformer("The target auto").return_head:
                raise InputError(
                    "The target auto needs a return head, which this policy lacks. Give a number, "
                    "or train with --return-head."
                )
            return AUTO
        target: float = checked(float, target_return, "target return")
        if not abs(target) < torch.finfo().max:
            raise InputError(f"The target return must be a finite number, not {target}.")
        if self.info.return_range is None or not self.takes_target:
            return target
        worst, best = self.info.return_range
        slack = _TARGET_SLACK * (best - worst or abs(best))
        if not worst - slack <= target <= best + slack:
            warnings.warn(
                f"The target return {target:g} is outside the data's range, {worst:g} to {best:g}.",
                LoopdtWarning,
                stacklevel=3,
            )
        return target

    def warn_if_unfinished(self) -> None:
        if (trained := self.info.steps_trained) < (planned := self.info.steps_planned):
            warnings.warn(
                f"This policy has had {trained:,} of its {planned:,} training steps. Repeat the "
                "train command to finish it.",
                LoopdtWarning,
                stacklevel=3,
            )

    def save(self, path: StrPath) -> None:
        """Write the whole policy to one file. A file already at `path` is replaced."""
        self.check_network("Saving")
        record = {
            "format": _FORMAT,
            "version": _VERSION,
            "model": asdict(self.network.config),
            "layout": self.layout.to_json(),
            "action_space": space_to_json(self.action_space),
            "info": asdict(self.info),
        }
        write_tensors(_policy_file(path), self.state_dict(), record)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a run's policy, or a file from `save`, onto the CPU."""
        file = _policy_file(path)
        if not Path(path).exists():
            raise InputError(f"{path} does not exist. Give a run's folder or a policy file.")
        if not file.exists():
            raise InputError(
                f"{path} has no {POLICY_FILE}: it is not a run, or it stopped before its first "
                "checkpoint. Another tool's model needs `loopdt import` first."
            )
        with reading(file, "Restore it, or repeat the run's train command to write it again."):
            tensors, record = read_tensors(file, _FORMAT, _VERSION)
            info = PolicyInfo(**record["info"])
            kind = ModelConfig if info.method in TRANSFORMER_METHODS else FeedForwardConfig
            policy = cls(
                kind(**record["model"]),
                Layout.from_json(record["layout"]),
                space_from_json(record["action_space"]),
                info,
            )
            policy.load_state_dict(tensors)
        return policy


def _get_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def _policy_file(path: StrPath) -> Path:
    return Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)
