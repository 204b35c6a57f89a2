"""The name of an environment, as data sets, runs and policies store it."""

import re
from dataclasses import asdict, field, replace
from typing import Self

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id
from pydantic import JsonValue
from pydantic.dataclasses import dataclass

from loopdt.specs.atari import Rules, game_of, read_rules
from loopdt.specs.settings import CHECKED

BUILT_IN_PACKAGES = ("gymnasium", "loopdt")
"""Their environments are registered whenever loopdt is imported."""

FALLBACK_STEP_LIMIT = 100_000
"""Truncates the episodes of an environment that has no step limit of its own."""


@dataclass(frozen=True, config=CHECKED)
class Environment:
    """What `gymnasium.make` needs to build an environment again."""

    id: str
    kwargs: dict[str, JsonValue] = field(default_factory=dict)
    reference_returns: tuple[float, float] | None = None
    """The returns that score 0 and 100, where the data gave them."""
    requirements: tuple[str, ...] = ()
    """The package versions that the data was recorded with, such as `mujoco==3.2.3`."""

    @property
    def game(self) -> str | None:
        """Of an Atari environment, whose keyword arguments are its `rules`. Memory is no image."""
        return None if self.kwargs.get("obs_type") == "ram" else game_of(self.id)

    @property
    def rules(self) -> Rules:
        return read_rules(self.kwargs)

    def spelled_out(self) -> Self:
        """With all of a game's rules stated, so that what is stored leans on no default."""
        return replace(self, kwargs=asdict(self.rules)) if self.game else self

    def __str__(self) -> str:
        usual = asdict(Rules()) if self.game else {}
        shown = {
            name: value for name, value in self.kwargs.items() if usual.get(name, ...) != value
        }
        return f"{self.id} {shown}" if shown else self.id


def split_env_id(env_id: str) -> tuple[str, str]:
    """Splits `module:Id` into the module, which may be empty, and the registered name."""
    module, _, name = env_id.rpartition(":")
    return module, name


def is_same_environment(first_id: str, second_id: str) -> bool:
    """The module of an id only says where the environment is registered."""
    return split_env_id(first_id)[1] == split_env_id(second_id)[1]


def find_env_spec(name: str) -> EnvSpec | None:
    """Returns the spec that `gymnasium.make(name)` would use, without importing anything."""
    try:
        namespace, base_name, version = parse_env_id(name)
    except gymnasium.error.Error:
        return None
    if version is None and (latest := find_highest_version(namespace, base_name)) is not None:
        name = f"{name}-v{latest}"
    return gymnasium.registry.get(name)


def get_package(entry_point: object) -> str:
    """Returns the top-level package of a callable, or of a name such as `package.module:Class`."""
    name = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return re.split(r"[.:]", name)[0]
