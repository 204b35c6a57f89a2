"""The methods, and the settings that the plain transformer does not read."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from pydantic.dataclasses import dataclass

from loopdt.specs.settings import CHECKED

MethodName = Literal[
    "dt", "guided", "bc", "percent-bc", "rvs", "cql", "bear", "brac-v", "awr", "iql"
]


@dataclass(frozen=True, config=CHECKED)
class MethodConfig:
    """Which method trains the policy. Each reads only some of the other fields."""

    method: MethodName = "dt"
    """The Decision Transformer, the same guided by a critic, or a baseline."""
    hidden_width: Annotated[int, Field(ge=1, le=8192)] = 256
    """Units in each hidden layer of a critic or a baseline."""
    hidden_layers: Annotated[int, Field(ge=1, le=64)] = 2
    """Hidden layers of a critic or a baseline."""
    top_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Share of the steps that percent-bc keeps, from the best episodes."""
    discount: Annotated[float, Field(ge=0, le=1)] = 0.99
    """What a critic multiplies a reward by for each step of delay."""
    critic_learning_rate: Annotated[float, Field(gt=0, le=1e30)] = 3e-4
    """Adam's constant rate for everything but the policy."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.005
    """How far a target network moves toward its critic at each step."""
    penalty_weight: NonNegativeFloat = 5.0
    """Of CQL's penalty on unseen actions, or BRAC-v's on leaving the logged policy."""
    cloning_steps: NonNegativeInt = 0
    """Steps for which the policy only imitates, before it follows its critic."""
    kernel: Literal["laplacian", "gaussian"] = "laplacian"
    """The kernel of BEAR's MMD. The Gaussian holds the policy less tightly."""
    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The expectile of Q that IQL's value learns."""
    inverse_temperature: PositiveFloat = 10.0
    """What IQL and AWR multiply an advantage by, before exp makes it a weight."""
    guidance: Annotated[float, Field(ge=0, le=10)] = 0.8
    """How far the critic moves a logged action, as a share of the policy's error on it."""
    critic_updates: Annotated[int, Field(ge=1, le=1000)] = 4
    """Steps of the guiding critic for each of the transformer's."""
    backup_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    """Logged rewards that the guiding critic adds up, before it trusts its own value."""


_NETWORK = ("hidden_width", "hidden_layers")
_VALUE = (*_NETWORK, "discount", "critic_learning_rate")
_ACTOR_CRITIC = (*_VALUE, "target_rate", "cloning_steps")

OWN_SETTINGS: dict[str, tuple[str, ...]] = {
    "dt": (),
    "guided": (*_VALUE, "target_rate", "expectile", "guidance", "critic_updates", "backup_steps"),
    "bc": _NETWORK,
    "percent-bc": (*_NETWORK, "top_fraction"),
    "rvs": _NETWORK,
    "cql": (*_ACTOR_CRITIC, "penalty_weight"),
    "bear": (*_ACTOR_CRITIC, "kernel"),
    "brac-v": (*_ACTOR_CRITIC, "penalty_weight"),
    "awr": (*_VALUE, "inverse_temperature"),
    "iql": (*_VALUE, "target_rate", "expectile", "inverse_temperature"),
}
"""The fields that each method reads."""
