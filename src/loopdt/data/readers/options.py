"""What a user can say about a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import PositiveInt

ActionKind = Literal["discrete", "continuous", "multi-binary"]
ExtraRows = Literal["none", "initial", "final", "late-reward", "autoreset"]


@dataclass(frozen=True)
class ReadOptions:
    """`load_episodes` describes each."""

    columns: Mapping[str, str | Sequence[str] | None] = field(default_factory=dict)
    action_names: Sequence[str] = ()
    decimal: Literal["point", "comma"] | None = None
    step_limit: int | None = None
    env_step_limit: int | None = None
    num_envs: PositiveInt | None = None
    extra_rows: ExtraRows | None = None
