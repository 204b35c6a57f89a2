"""Facts about Atari games that need no emulator."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from loopdt.specs.errors import unknown
from loopdt.specs.images import SMALLEST_SIDE
from loopdt.specs.settings import CHECKED, checked

SCREEN = 210, 160, 3

REFERENCE_RETURNS: dict[str | None, tuple[float, float]] = {
    "Breakout": (2, 30),
    "Pong": (-21, 15),
    "Qbert": (164, 13_455),
    "Seaquest": (68, 42_055),
}
"""Of random play and of a professional gamer, from Chen et al. (2021)."""

_ID = re.compile(r"(?:ale_py:)?ALE/(\w+)-v5")
_LEGACY_ID = re.compile(r"(?:ale_py:)?(\w+?)(?:-ram)?(?:Deterministic|NoFrameskip)-v[04]")

Side = Annotated[int, Field(ge=SMALLEST_SIDE, le=1024)]


@dataclass(frozen=True, config=CHECKED)
class Rules:
    """How a game is played and seen, in ale-py's names. The defaults are Machado et al.'s (2018).

    A step repeats its action for `frameskip` frames, and shows the brighter of the last two.
    """

    repeat_action_probability: Annotated[float, Field(ge=0, le=1)] = 0.25
    frameskip: PositiveInt = 4
    maxpool: bool = True
    grayscale: bool = True
    img_height: Side = 84
    img_width: Side = 84
    noop_max: NonNegativeInt = 0
    use_fire_reset: bool = False
    full_action_space: bool = False
    max_num_frames_per_episode: Annotated[int, Field(ge=1, lt=2**31)] = 108_000

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return (self.img_height, self.img_width, 3)[: 2 if self.grayscale else 3]


def game_of(env: str) -> str | None:
    """As in `ALE/Pong-v5`, or None for any other kind of id."""
    match = _ID.fullmatch(env)
    return match[1] if match else None


def suggest_current_id(env_id: str) -> str | None:
    """Returns `ALE/Pong-v5` for a legacy id such as `PongNoFrameskip-v4`, and otherwise None."""
    match = _LEGACY_ID.fullmatch(env_id)
    return f"ALE/{match[1]}-v5" if match else None


def read_rules(given: Mapping[str, Any]) -> Rules:
    for name in given.keys() - Rules.__annotations__.keys():
        raise unknown("Atari option", name, Rules.__annotations__)
    return checked(Rules, given, "Atari option")
