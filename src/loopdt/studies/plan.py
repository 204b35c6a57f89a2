"""A study as its TOML file describes it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from loopdt.files import StrPath
from loopdt.models.config import ModelConfig
from loopdt.policy.info import TRANSFORMER_METHODS
from loopdt.runs.config import check_names, method_reads, read_toml
from loopdt.specs.environment import is_same_environment
from loopdt.specs.errors import InputError, naming, unknown
from loopdt.specs.settings import (
    CHECKED,
    Depth,
    EpisodeCount,
    EvaluationEpisodeCount,
    Loops,
    Seed,
    Target,
    checked,
)

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}

_MAX_RUNS, _MAX_FOLDER_NAME = 10_000, 32
_SET_BY_THE_STUDY = {"seed": "List seeds at the top of the file.", "device": "Use --device."}

Seeds = Annotated[tuple[Seed, ...], Field(min_length=1)]
Table = dict[str, JsonValue]


@dataclass(frozen=True, config=CHECKED)
class Source:
    """A data set: a log at `path`, or else episodes that `collect` plays in `env`."""

    path: str | None = None
    reading: Table = field(default_factory=dict)
    env: str | None = None
    env_kwargs: Table | None = None
    episodes: EpisodeCount | None = None
    steps: PositiveInt | None = None
    policy: str | None = None
    policy_kwargs: Table | None = None
    success_rate: float | None = None
    seed: Seed | Literal["run"] | None = None
    seeds: Seeds | None = None
    published_successes: NonNegativeInt | None = None
    published_scores: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path is None and self.env is None:
            raise ValueError("give the path of a log, or an env to collect from")
        if self.path is None and self.reading:
            raise ValueError("reading is for a log, so give its path")
        if self.path is not None and self.collection:
            raise ValueError(f"{', '.join(self.collection)} is for collecting, not for a path")

    @property
    def collection(self) -> dict[str, Any]:
        names = ("episodes", "steps", "policy", "policy_kwargs", "success_rate", "seed")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, config=CHECKED)
class Arm:
    """One way to train. `data` and `seeds` limit it to some of the study's.

    `seeds` and any setting can also be a table, with a value for each data set that it names.
    """

    settings: Table
    preset: str | None = None
    data: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    seeds: Seeds | dict[str, Seeds] | None = None

    @property
    def named_data(self) -> list[str]:
        tables = [each for each in (self.seeds, *self.settings.values()) if isinstance(each, dict)]
        return list(chain(self.data or (), *tables))

    def seeds_on(self, data: str) -> tuple[int, ...] | None:
        return self.seeds.get(data) if isinstance(self.seeds, dict) else self.seeds

    def settings_on(self, data: str) -> Table:
        return {
            name: value[data] if isinstance(value, dict) else value
            for name, value in self.settings.items()
            if not isinstance(value, dict) or data in value
        }


@dataclass(frozen=True, config=CHECKED)
class Trial:
    """One way to evaluate every run: as trained, and if it is looped, at each of `loops` too."""

    env: str | None = None
    env_kwargs: Table | None = None
    episodes: EvaluationEpisodeCount | None = None
    target_return: Target | None = None
    sweep: bool = False
    sample: bool | None = None
    seed: Seed = 0
    loops: tuple[Depth, ...] = ()
    max_loops: Loops | None = None

    def __post_init__(self) -> None:
        if self.max_loops and "auto" not in self.loops:
            raise ValueError('max_loops limits automatic depth, so list "auto" in loops')
        if self.sweep and (self.target_return is not None or self.loops):
            raise ValueError("a sweep takes no target_return and no loops")

    def inherit_environment(self, source: Source) -> Self:
        """Fills in the `env` and `env_kwargs` of `source`, unless this names another `env`."""
        if source.env is None or not is_same_environment(self.env or source.env, source.env):
            return self
        env_kwargs = (source.env_kwargs or {}) | (self.env_kwargs or {})
        return replace(self, env=self.env or source.env, env_kwargs=env_kwargs)


@dataclass(frozen=True, config=CHECKED)
class _File:
    data: Annotated[dict[str, Table], Field(min_length=1)]
    arms: Annotated[dict[str, Table], Field(min_length=1)]
    title: str = "Study"
    description: str = ""
    seeds: Seeds = (0, 1, 2)
    baseline: str | None = None
    settings: Table = field(default_factory=dict)
    evaluations: dict[str, Table] = field(default_factory=dict)


class Cell(NamedTuple):
    """One run of a study."""

    data: str
    arm: str
    seed: int

    def __str__(self) -> str:
        return f"{self.data} / {self.arm} / seed {self.seed}"

    @property
    def parts(self) -> tuple[str, str, str]:
        """Its names, as they can stand in a path."""
        return folder_name(self.data), folder_name(self.arm), f"seed-{self.seed}"


class Plan:
    """`table` is the file as it was read, and the rest is what it means."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        file = _section(_File, table, "study")
        self.table, self.title, self.description = dict(table), file.title, file.description
        self.seeds = file.seeds
        self.data = {
            name: _section(Source, each, f"data set {name!r}") for name, each in file.data.items()
        }
        self.arms = {name: _arm(name, file.settings, each) for name, each in file.arms.items()}
        self.evaluations = {
            name: _section(Trial, each, f"evaluation {name!r}")
            for name, each in (file.evaluations or {"default": {}}).items()
        }
        self.baseline = next(iter(self.arms)) if file.baseline is None else file.baseline
        self._check_references()

    @classmethod
    def read(cls, path: Path) -> Self:
        table = read_toml(path)
        with naming(path):
            try:
                json.dumps(table, allow_nan=False)
            except TypeError, ValueError:
                raise InputError("A study cannot hold inf, nan or an unquoted date.") from None
            return cls({"title": path.stem, **table})

    def with_logs(self, paths: Mapping[str, str]) -> Self:
        """The same study on other data: a log for each data set that `paths` names."""
        data = dict(self.table["data"])
        for name, path in paths.items():
            if name not in data:
                raise unknown("data set", name, data)
            kept = {
                key: data[name][key] for key in ("env", "env_kwargs", "seeds") if key in data[name]
            }
            data[name] = {**kept, "path": path}
        return type(self)({**self.table, "data": data})

    def seeds_on(self, data: str) -> tuple[int, ...]:
        return self.data[data].seeds or self.seeds

    def cells(self) -> Iterator[Cell]:
        for data in self.data:
            for name, arm in self.arms.items():
                if arm.data is None or data in arm.data:
                    for seed in self.seeds_on(data):
                        if seed in (arm.seeds_on(data) or [seed]):
                            yield Cell(data, name, seed)

    def settings(self, cell: Cell) -> Table:
        """What the file says of one run. The recipe or the preset adds the rest."""
        return {**self.arms[cell.arm].settings_on(cell.data), "seed": cell.seed}

    def confounds(self, data: str, settings: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """A caution for each setting that a recipe, and not the file, varies between these arms."""
        # Methods are meant to differ, each with its own recipe.
        cautions = []
        for method in TRANSFORMER_METHODS:
            alike = {arm: own for arm, own in settings.items() if own.get("method", "dt") == method}
            cautions += self._confounds(data, alike)
        return cautions

    def _confounds(self, data: str, settings: Mapping[str, Mapping[str, Any]]) -> list[str]:
        arms = [self.arms[name] for name in settings]
        if len({arm.preset for arm in arms}) != 1:
            return []
        stated = {"seed"}.union(*(arm.settings_on(data) for arm in arms))
        cautions = [
            f"The arms also differ in {name}, which the recipe chose. To compare like with like, "
            "give it under [settings]."
            for name, value in next(iter(settings.values())).items()
            if name not in stated and any(own[name] != value for own in settings.values())
        ]
        model_names = ModelConfig.__annotations__.keys()
        receptive_fields = {
            arm: ModelConfig(
                **{name: own[name] for name in model_names & own.keys()}
            ).receptive_field
            for arm, own in settings.items()
        }
        is_intended = not stated.isdisjoint({"context_length", "local_attention"})
        if len(set(receptive_fields.values())) > 1 and not is_intended:
            listing = ", ".join(f"{arm}: {steps}" for arm, steps in receptive_fields.items())
            cautions.append(
                f"The arms also differ in their receptive field ({listing} steps), since local "
                "attention divides context_length by blocks x loops. To compare like with like, "
                "set local_attention = false under [settings]."
            )
        return cautions

    def _check_references(self) -> None:
        published = [name for source in self.data.values() for name in source.published_scores]
        for name in (self.baseline, *published):
            if name not in self.arms:
                raise unknown("arm", name, self.arms)
        for name in (name for arm in self.arms.values() for name in arm.named_data):
            if name not in self.data:
                raise unknown("data set", name, self.data)
        lists = list(map(self.seeds_on, self.data))
        if (runs := sum(map(len, lists)) * len(self.arms)) > _MAX_RUNS:
            raise InputError(f"A study can hold {_MAX_RUNS:,} runs, and this has {runs:,}.")
        for seeds in lists:
            if len(set(seeds)) < len(seeds):
                raise InputError(f"The seeds {list(seeds)} repeat, so one run would count twice.")
        for name, arm in self.arms.items():
            own = {seed for data in self.data for seed in arm.seeds_on(data) or ()}
            if stray := own.difference(*lists):
                raise InputError(f"Arm {name!r} has the seed {min(stray)}, which the study lacks.")
        for name in self.arms.keys() - {cell.arm for cell in self.cells()}:
            raise InputError(f"Arm {name!r} has no run: none of its data sets has its seeds.")
        for names in (self.data, self.arms, self.evaluations):
            _require_distinct(names)


def find_study(name: StrPath) -> Path:
    """A built-in study's file, or the path as given."""
    if isinstance(name, str) and name in BUILT_IN:
        return BUILT_IN[name]
    if Path(name).suffix or Path(name).is_file():
        return Path(name)
    raise unknown("study", str(name), BUILT_IN)


def folder_name(name: str) -> str:
    """Letters and digits only, so that no name can leave the study's folder."""
    return "-".join(re.findall(r"[^\W_]+", name.casefold()))[:_MAX_FOLDER_NAME] or "unnamed"


def _require_distinct(names: Iterable[str]) -> None:
    folders = Counter(map(folder_name, names))
    if alike := [repr(name) for name in names if folders[folder_name(name)] > 1]:
        raise InputError(
            f"{' and '.join(alike)} would share a file name. Let them differ in a letter or a "
            f"digit, within the first {_MAX_FOLDER_NAME}."
        )


def _arm(name: str, shared: Table, table: Table) -> Arm:
    """An arm takes only those shared settings that its method reads."""
    method = str((shared | table).get("method", "dt"))
    table = {
        key: value
        for key, value in shared.items()
        if (method in TRANSFORMER_METHODS if key == "preset" else method_reads(method, key))
    } | table
    own: Table = {key: value for key, value in table.items() if key in ("preset", "data", "seeds")}
    settings = {key: value for key, value in table.items() if key not in own}
    with naming(f"arm {name!r}"):
        check_names(settings)
        for key, remedy in _SET_BY_THE_STUDY.items():
            if key in settings:
                raise InputError(f"The study sets each run's {key}. {remedy}")
    return _section(Arm, {**own, "settings": settings}, f"arm {name!r}")


def _section[Section](kind: type[Section], table: Mapping[str, Any], what: str) -> Section:
    known = kind.__annotations__
    for key in table:
        if key not in known:
            with naming(what):
                raise unknown("key", key, known)
    return checked(kind, table, what)
