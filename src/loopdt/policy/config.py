"""The settings for scaling a network's inputs."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from loopdt.specs.settings import CHECKED


@dataclass(frozen=True, config=CHECKED)
class ScalingConfig:
    normalize_observations: bool = True
    """Give each coordinate of the observation mean 0 and deviation 1 over the training episodes."""
    clip_outliers: bool = True
    """Keep outlier observations, actions and rewards out of the scaling and the loss."""
    return_scale: Annotated[float, Field(ge=1e-38, le=3.4e38)] = 1.0
    """What returns-to-go are divided by."""
