"""A run's settings. Users see one flat list; each belongs to the package that reads it."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from pydantic.fields import FieldInfo

from loopdt.baselines.config import OWN_SETTINGS, MethodConfig
from loopdt.data.config import DataConfig
from loopdt.files import StrPath
from loopdt.models.config import ModelConfig
from loopdt.policy.config import ScalingConfig
from loopdt.policy.info import METHODS_WITH_A_TARGET, TRANSFORMER_METHODS
from loopdt.specs.errors import InputError, unknown
from loopdt.specs.settings import checked
from loopdt.training.config import SessionConfig, TrainingConfig

_FOR_TRANSFORMERS = {
    *(ModelConfig.__annotations__.keys() - {"frame_stack"}),
    *("windows", "balance_returns", "balance_level", "loop_loss", "min_loops", "gradient_loops"),
    *("return_weight", "next_state_weight", "weight_decay", "decayed", "gradient_clip"),
    *("second_moment_decay", "data_on_device"),
}


@dataclass(frozen=True)
class RunConfig:
    method: MethodConfig
    model: ModelConfig
    data: DataConfig
    scaling: ScalingConfig
    training: TrainingConfig
    session: SessionConfig

    def __post_init__(self) -> None:
        loops, training = self.model.loops, self.training
        if (training.min_loops or 1) > loops:
            raise InputError(f"min_loops ({training.min_loops}) must not exceed loops ({loops}).")
        if (training.gradient_loops or loops) < loops and not self.model.input_injection:
            raise InputError(
                "With gradient_loops under loops, only input injection lets a gradient reach the "
                "embeddings. Turn input_injection on, or leave gradient_loops out."
            )
        if training.return_weight and not self.model.return_head:
            raise InputError("return_weight is for the return head, so turn return_head on.")
        if training.next_state_weight != 1 and not self.model.next_state_head:
            raise InputError("next_state_weight is for that head, so turn next_state_head on.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        check_names(settings)
        sections: dict[str, Any] = {}
        for section, kind in _SECTIONS.items():
            own = {name: settings[name] for name in kind.__pydantic_fields__ if name in settings}
            sections[section] = checked(kind, own, "setting")
        config = cls(**sections)
        if unread := [name for name in settings if not config.reads(name)]:
            raise InputError(
                f"The method {config.method.method} has no use for {', '.join(unread)}. Leave "
                "that out, or choose another method."
            )
        return config

    @property
    def transformer(self) -> bool:
        return self.method.method in TRANSFORMER_METHODS

    @property
    def takes_target(self) -> bool:
        return self.method.method in METHODS_WITH_A_TARGET

    def reads(self, name: str) -> bool:
        return method_reads(self.method.method, name)

    def settings(self) -> dict[str, Any]:
        """The settings that decide the weights. A run resumes only if none has changed."""
        sections = asdict(self)
        del sections["session"]
        every = {name: value for section in sections.values() for name, value in section.items()}
        return {name: value for name, value in every.items() if self.reads(name)}


_SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(RunConfig)}

SETTINGS: dict[str, FieldInfo] = {
    name: field for kind in _SECTIONS.values() for name, field in kind.__pydantic_fields__.items()
}


def method_reads(method: str, name: str) -> bool:
    if name in MethodConfig.__annotations__:
        return name == "method" or name in OWN_SETTINGS.get(method, ())
    if name == "cuda_graphs":  # the others' losses have sizes that depend on the data
        return method == "dt"
    return method in TRANSFORMER_METHODS or name not in _FOR_TRANSFORMERS


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings lack any that did not exist yet. A new one's default must change nothing."""
    return {**{name: field.default for name, field in SETTINGS.items()}, **settings}


def check_names(settings: Mapping[str, Any]) -> None:
    for name in settings:
        if name not in SETTINGS:
            raise unknown("setting", name, SETTINGS)


def read_toml(path: StrPath) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} nests its TOML values too deeply. Flatten them.") from None
