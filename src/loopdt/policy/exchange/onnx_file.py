"""Writes one decision of a policy, with its history, as an ONNX graph."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from loopdt.files import atomic
from loopdt.policy.actor import AUTO, gumbel
from loopdt.policy.policy import Policy
from loopdt.policy.scaling import Scaling
from loopdt.policy.sight import earlier_shapes, encode_newest
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.errors import InputError, LoopdtError
from loopdt.specs.observations import Layout
from loopdt.specs.seeds import uniform
from loopdt.specs.spaces import space_to_json

_FORMAT, _VERSION = "loopdt ONNX policy", 2
_OPSET = 18
_MAX_BYTES = 2**31  # protobuf's limit for one file
_MAX_BLOCK_COPIES = 512
_INSIDE_THE_UNIT = 1e-30, 1 - 2**-24  # a draw of exactly 0 or 1 would give infinite noise
_COUNTERS = 3  # the timestep, the rewards so far, and that sum's rounding error


class _Decision(nn.Module):
    """`memory` holds counters, a window of steps and recent frames. A new episode's is all zeros.

    The window fills from the left, and slides once it is full. Attention is causal, so the rows
    that are still empty reach no decision. Where the output `valid` is false, `memory` is returned
    unchanged.
    """

    observation_offset: Tensor | None

    def __init__(self, policy: Policy, loops: int, automatic: bool) -> None:
        super().__init__()
        self.policy, self.loops, self.automatic = copy.deepcopy(policy), loops, automatic
        self.register_buffer("observation_offset", _extract_offset(self.policy.scaling))
        self.length = policy.network.config.context_length
        scaling, encoder = policy.scaling, policy.network.encoder
        self.sizes = [1, len(scaling.observation_mean), len(scaling.action_low)]
        self.frames = earlier_shapes(scaling.pixels, encoder) if scaling.pixels and encoder else []
        self.sections = [_COUNTERS, self.length * sum(self.sizes), *map(math.prod, self.frames)]
        self.memory_size = sum(self.sections)

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        scaling, info = self.policy.scaling, self.policy.info
        counters, window, *frames = inputs["memory"].split(self.sections, 1)
        observation, frames = self._observe(inputs, frames)
        timestep, earned, error = counters.unbind(1)
        reward = inputs["reward"].clamp(-1, 1) if info.clipped_rewards else inputs["reward"]
        valid = self._validate_observation(observation)
        if not (info.delayed_reward or self.automatic):
            valid &= (timestep == 0) | _is_finite(inputs["reward"])
            # Kahan's sum keeps up with the actor's float64, which not every runtime has.
            addend = torch.where(timestep > 0, reward, 0) - error
            total = earned + addend
            earned, error = total, (total - earned) - addend
        remaining = (inputs["target_return"] - earned) + error

        window = window.unflatten(1, (self.length, -1))
        slid = torch.cat([window[:, 1:], window[:, :1]], 1)
        window = torch.where(timestep[:, None, None] >= self.length, slid, window)
        first = (timestep - (self.length - 1)).clamp(min=0)
        timesteps = first[:, None] + torch.arange(self.length)
        newest = (timesteps == timestep[:, None])[..., None]
        returns_to_go, observations, actions = window.split(self.sizes, 2)
        observations = torch.where(newest, observation[:, None], observations)

        past = actions
        if scaling.choices:  # an empty row's 0 need not be an action
            past = actions.long().clamp(scaling.action_low, scaling.action_high)
        steps = returns_to_go[..., 0], observations, past, timesteps.long()
        batch = scaling(Batch(*steps, mask=newest[..., 0]))
        if self.automatic:
            remaining = self._best_plausible_return(batch)
        returns_to_go = torch.where(newest, remaining[:, None, None], returns_to_go)
        asked = returns_to_go[..., 0] / scaling.return_scale
        outputs = self.policy.network(asked, *batch[1:4], loops=self.loops)
        outputs = torch.where(newest, outputs, 0).sum(1)
        if info.sample:
            valid &= _is_finite(inputs["noise"]).all(1)
            outputs = outputs + gumbel(inputs["noise"].clamp(*_INSIDE_THE_UNIT))
        valid &= _is_finite(outputs).all(1)
        action = scaling.to_actions(outputs)

        actions = torch.where(newest, action.reshape(-1, 1, self.sizes[2]).float(), actions)
        window = torch.cat([returns_to_go, observations, actions], 2)
        counters = torch.stack([timestep + 1, earned, error], 1)
        memory = torch.cat([counters, window.flatten(1), *frames], 1)
        return action, torch.where(valid[:, None], memory, inputs["memory"]), valid

    def _validate_observation(self, observation: Tensor) -> Tensor:
        """Returns (episodes,) true where all values are finite and all categories are known."""
        scaling, valid = self.policy.scaling, _is_finite(observation).all(1)
        if not scaling.has_categories:
            return valid
        matches = observation[:, scaling.feature_sources] == scaling.feature_values
        category_count = sum(part.count > 0 for part in self.policy.layout.parts)
        return valid & ((matches & scaling.feature_is_category).sum(1) == category_count)

    def _observe(
        self, inputs: dict[str, Tensor], frames: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The flat observation with its images encoded, and the frames to remember."""
        pixels, encoder = self.policy.scaling.pixels, self.policy.network.encoder
        parts = [inputs[name].flatten(1) for name in _observation_inputs(self.policy.layout)]
        if self.observation_offset is not None:
            return (parts[0] - self.observation_offset).float(), frames
        if not (pixels and encoder):
            return parts[0], frames
        numbers, images = parts[: -len(frames)], parts[-len(frames) :]
        earlier = [
            each.reshape(each.shape[0], *shape)
            for each, shape in zip(frames, self.frames, strict=True)
        ]
        vectors, later = encode_newest(pixels, encoder, images, earlier)
        return torch.cat([*numbers, vectors], 1), [each.flatten(1) for each in later]

    def _best_plausible_return(self, batch: Batch) -> Tensor:
        network = self.policy.transformer("The target auto")
        assert network.return_head
        states = torch.where(batch.mask[..., None], network.states(None, *batch[1:4]), 0).sum(1)
        return network.return_head.best_plausible(states) * self.policy.scaling.return_scale


def _is_finite(values: Tensor) -> Tensor:
    return values.abs() < torch.inf  # false for NaN too, in fewer nodes than `isfinite`


def _extract_offset(scaling: Scaling) -> Tensor | None:
    """Removes a float64 mean from `scaling` and returns it, so that `memory` can be float32."""
    if scaling.observation_dtype is not np.float64:
        return None
    offset = scaling.observation_mean.clone()
    offset[scaling.feature_sources[scaling.feature_is_category]] = 0  # categories are not centered
    scaling.observation_mean = (scaling.observation_mean - offset).float()
    return offset


def _observation_inputs(layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the type under each name. An image in a dict or a tuple is an input apart."""
    inputs = {"observation": (layout.numbers.shape, torch.float32)} if layout.numbers.parts else {}
    for part in layout.images:
        inputs[f"image/{part.name}" if part.path else "observation"] = part.shape, torch.uint8
    return inputs


def write_onnx(policy: Policy, path: Path, loops: int | None, automatic: bool) -> None:
    """Nothing is written unless onnxruntime acts as the policy does."""
    # onnxruntime uploads telemetry unless this is set before it is imported, here or by torch.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    if automatic:  # this refuses a policy with no return head, and ignores one with no target
        automatic = math.isnan(policy.choose_target("auto"))
    decision = _Decision(policy, policy.actor_options(loops).loops, automatic).eval()
    config = policy.network.config
    copies = (decision.loops + automatic * config.loops) * config.blocks
    if 4 * policy.parameter_count >= _MAX_BYTES or copies > _MAX_BLOCK_COPIES:
        raise InputError(
            f"An ONNX file can hold 2 GB of weights, and {_MAX_BLOCK_COPIES} blocks x loops."
        )
    examples = {
        name: torch.zeros(2, *shape, dtype=dtype)
        for name, (shape, dtype) in _observation_inputs(policy.layout).items()
    }
    if decision.observation_offset is not None:
        examples["observation"] = examples["observation"].double()
    shapes = {"reward": (), "target_return": (), "memory": (decision.memory_size,)}
    if policy.info.sample:
        shapes["noise"] = (sum(policy.scaling.choices),)
    examples |= {name: torch.zeros(2, *shape) for name, shape in shapes.items()}
    episodes = torch.export.Dim("episodes")
    with _quiet():
        program = torch.onnx.export(
            decision,
            kwargs={"inputs": examples},
            input_names=list(examples),
            output_names=["action", "next_memory", "valid"],
            dynamic_shapes={"inputs": {name: {0: episodes} for name in examples}},
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter stamps a later IR version than the opset needs, which older runtimes refuse.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    # The exporter notes each node's source file, which would ship this machine's paths.
    graph = model.graph
    for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del entry.metadata_props[:]
    model.metadata_props.add(key="loopdt", value=json.dumps(_describe(decision)))
    content = model.SerializeToString()
    _check(content, decision, policy)
    with atomic(path) as partial:
        partial.write_bytes(content)


def _describe(decision: _Decision) -> dict[str, object]:
    policy = decision.policy
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "memory_size": decision.memory_size,
        "target_return": "auto" if decision.automatic else policy.info.target_return,
        "return_range": policy.info.return_range,
        "observation": [{"name": part.name, "shape": part.shape} for part in policy.layout.parts],
        "actions": space_to_json(policy.action_space),
        "action_names": policy.action_names,
        "context_length": decision.length,
        "loops": decision.loops,
    }


def _check(content: bytes, decision: _Decision, policy: Policy) -> None:
    """Plays made-up observations, until the window has slid, in the file and in the policy."""
    import onnxruntime  # only after `write_onnx` has disabled its telemetry

    scaling, random = policy.scaling, np.random.default_rng(0)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    scale = scaling.return_scale.item()
    running, target = np.zeros(1, int), np.full(1, scale, np.float32)
    asked = AUTO if decision.automatic else target
    actor = policy.batch_actor(asked, running, policy.actor_options(decision.loops))
    memory = np.zeros((1, decision.memory_size), np.float32)
    tolerance = 0 if policy.discrete else 1e-3 * scaling.action_radius.numpy()
    for step in range(min(decision.length, 64) + 3):
        parts = _made_up(policy, random)
        reward = np.full(1, random.normal() * scale / 100, np.float32)
        inputs = dict(zip(_observation_inputs(policy.layout), parts, strict=True))
        inputs |= {"reward": reward, "target_return": target, "memory": memory}
        if policy.info.sample:
            inputs["noise"] = uniform(running, step, sum(scaling.choices)).astype(np.float32)
        action, memory, _ = session.run(None, inputs)
        stored = parts[0]
        if policy.layout.images:
            stored = np.concatenate([part.reshape(1, -1).view(np.uint8) for part in parts], 1)
        expected = actor.act(running, stored, reward)
        if not np.allclose(action.ravel(), expected.ravel(), rtol=1e-5, atol=tolerance):
            raise LoopdtError(
                f"At step {step} the ONNX file acted {action[0]} and the policy {expected[0]}, so "
                "nothing was written. Please report this, with your torch and onnx versions."
            )


def _made_up(policy: Policy, random: np.random.Generator) -> list[Array]:
    """An observation like the data's, as the file's inputs."""
    layout, scaling, parts = policy.layout, policy.scaling, []
    if layout.numbers.parts:
        size = math.prod(layout.numbers.shape)
        moments = scaling.observation_mean[:size], scaling.observation_deviation[:size]
        numbers = random.normal(*(each.numpy() for each in moments))[None]
        numbers = numbers.astype(scaling.observation_dtype)
        for part, place, _ in layout.numbers.strays(numbers):
            numbers[0, place] = part.start + random.integers(part.count)
        parts.append(numbers.reshape(1, *layout.numbers.shape))
    return parts + [random.integers(256, size=(1, *p.shape), dtype=np.uint8) for p in layout.images]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on torchvision and on its own internals."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript")]
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
