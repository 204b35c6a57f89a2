"""The network's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from loopdt.specs.settings import CHECKED, Fraction, Loops


@dataclass(frozen=True, config=CHECKED)
class ModelConfig:
    """The shape of a Decision Transformer, stacked or looped."""

    blocks: Annotated[int, Field(ge=1, le=256)] = 3
    """Distinct transformer blocks."""
    loops: Loops = 1
    """Times that the blocks are applied."""
    input_injection: bool = True
    """Add the embedded input again at the start of every loop."""
    loop_norm: bool = False
    """Apply a LayerNorm to the hidden states between loops."""
    width: Annotated[int, Field(ge=1, le=8192)] = 128
    """Size of a token's vector."""
    feed_forward_width: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """Size of the feed-forward layer, if not four times the width."""
    heads: Annotated[int, Field(ge=1)] = 1
    """Attention heads. They must divide the width."""
    context_length: Annotated[int, Field(ge=1, le=4096)] = 10
    """Steps that one decision can see, its own included."""
    local_attention: bool = False
    """Let each block see only its share of the context, so that acting can cache exactly."""
    max_timesteps: Annotated[int, Field(ge=1, le=1_000_000)] = 1000
    """Rows of the timestep embedding. Later steps share the last row."""
    timestep_stride: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    """Consecutive steps that share a row of the timestep embedding."""
    frame_stack: Annotated[int, Field(ge=1, le=16)] = 1
    """Frames of each image that the encoder sees at once: the newest and those just before."""
    architecture: Literal["gym", "atari"] = "gym"
    """Which of the paper's networks. atari squashes tokens, and marks their place in the window."""
    dropout: Fraction = 0.1
    """Dropout on the embeddings, the attention weights and each residual branch."""
    activation: Literal["gelu", "gelu-tanh", "relu", "silu"] = "gelu"
    """Activation of the feed-forward layer."""
    modality_embedding: bool = False
    """Add a learned vector for each kind of token: return, state and action."""
    squash_actions: bool = False
    """End continuous actions with tanh, scaled to the bounds. Otherwise they are clipped."""
    initialization: Literal["small-embeddings", "torch", "gpt2"] = "small-embeddings"
    """What starts at deviation 0.02: timestep and modality tables, nothing, or the blocks."""
    return_head: bool = False
    """Also predict the distribution of the return still to come, for the target auto."""
    next_state_head: bool = False
    """Also predict the next observation, from the state token and the action."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.local_attention and self.context_length <= self.blocks * self.loops:
            raise ValueError("local_attention needs a context_length over blocks x loops")
        if self.local_attention and self.architecture == "atari":
            raise ValueError("local_attention needs tokens that do not move with the window")
        if self.next_state_head and self.context_length < 2:
            raise ValueError("next_state_head needs a context_length of 2 or more")

    @property
    def attention_span(self) -> int | None:
        """The steps that one block attends to, with `local_attention`."""
        depth = self.blocks * self.loops
        return (self.context_length - 1) // depth + 1 if self.local_attention else None

    @property
    def receptive_field(self) -> int:
        """The steps that one decision can depend on, its own included."""
        if self.attention_span is None:
            return self.context_length
        return self.blocks * self.loops * (self.attention_span - 1) + 1


@dataclass(frozen=True, config=CHECKED)
class FeedForwardConfig:
    """The shape of a baseline's network, which has no memory and no loops."""

    context_length: ClassVar[int] = 1
    blocks: ClassVar[int] = 0
    loops: ClassVar[int] = 1
    attention_span: ClassVar[None] = None

    width: Annotated[int, Field(ge=1, le=8192)]
    layers: Annotated[int, Field(ge=1, le=64)]
    squash_actions: bool = False
    frame_stack: Annotated[int, Field(ge=1, le=16)] = 1
    horizon: Annotated[int, Field(ge=1)] | None = None
    """If set, the network also reads the return-to-go, and the timestep as a share of this."""
