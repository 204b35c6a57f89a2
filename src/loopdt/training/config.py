"""The settings of the objective, the optimiser and the training loop."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from loopdt.specs.settings import CHECKED, EvaluationEpisodeCount, Loops, Seed

LoopLoss = Literal["last", "rising", "fixed-last"]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Precision = Literal["auto", "float32", "bfloat16"]
Tracker = Literal["tensorboard", "wandb"]


@dataclass(frozen=True, config=CHECKED)
class TrainingConfig:
    """What is optimised, and how."""

    steps: PositiveInt = 1500
    """Optimiser steps to run."""
    seed: Seed = 0
    """Fixes the split, the first weights, the batches and dropout."""
    loop_loss: LoopLoss = "last"
    """Supervise the last loop, every loop with rising weights, or every loop with the last at 1."""
    min_loops: Loops | None = None
    """Draw each step's number of loops uniformly, from this to `loops`."""
    gradient_loops: Loops | None = None
    """Let gradients flow through only this many of the last loops."""
    return_weight: NonNegativeFloat = 0.0
    """Of the return head's loss in the blocks. At 0 only the head learns from it."""
    next_state_weight: PositiveFloat = 1.0
    """Of the next-state head's loss, beside the action loss."""
    learning_rate: Annotated[float, Field(gt=0, le=1e30)] = 2e-3
    """AdamW's peak rate."""
    warmup_steps: NonNegativeInt = 100
    """Steps over which the rate rises to its peak."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """What the rate does after the warm-up."""
    decay_steps: PositiveInt | None = None
    """The step at which the cosine would reach 0, if not the last."""
    rate_floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak rate that the cosine does not fall below."""
    second_moment_decay: Annotated[float, Field(gt=0, lt=1)] = 0.999
    """AdamW's second beta."""
    weight_decay: NonNegativeFloat = 1e-4
    """AdamW's decay."""
    decayed: Literal["all", "matrices"] = "all"
    """What it decays: every parameter, or only the weights of linear layers and convolutions."""
    gradient_clip: PositiveFloat = 1.0
    """Largest norm of the gradient."""
    precision: Precision = "auto"
    """Of the blocks while training. auto is bfloat16 on a CPU that has it, else float32."""


@dataclass(frozen=True, config=CHECKED)
class SessionConfig:
    """Where a run executes and what it reports. These may change when it resumes."""

    device: Device = "auto"
    """auto, cpu, cuda or cuda:N."""
    data_on_device: bool = False
    """Copy the data to the GPU once, and cut batches there."""
    cuda_graphs: bool = False
    """Record each update and each decision as a CUDA graph. For the method dt, on one GPU."""
    log_every: PositiveInt = 50
    """Steps between lines of training loss."""
    checkpoint_every: PositiveInt = 250
    """Steps between checkpoints, each with held-out metrics."""
    rollouts: NonNegativeInt = 2
    """Times to play the policy during training, evenly spaced, when the environment is known."""
    rollout_episodes: EvaluationEpisodeCount | None = None
    """Episodes each time. By default 10, or every layout of a task that lists them."""
    track: tuple[Tracker, ...] = ()
    """Where to send metrics besides metrics.jsonl."""
