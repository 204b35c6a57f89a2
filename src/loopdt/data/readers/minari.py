"""Minari data sets.

They are read here and not by Minari's loader, which can import the module that a data set names.
"""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import polars as pl
from gymnasium.envs.registration import EnvSpec
from minari.serialization import deserialize_space

from loopdt.data.readers import archives, columnar, frames, trees
from loopdt.data.readers.declared import Declared
from loopdt.data.readers.limits import Budget
from loopdt.data.readers.options import ReadOptions
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.streams import Source
from loopdt.data.readers.vocabulary import natural_order
from loopdt.files import check_format
from loopdt.specs import atari
from loopdt.specs.arrays import Array
from loopdt.specs.environment import BUILT_IN_PACKAGES, Environment, get_package
from loopdt.specs.errors import InputError
from loopdt.specs.observations import Layout
from loopdt.specs.requirements import describe_unmet_requirements

ID = re.compile(r"[\w-]+(/[\w-]+)*-v\d+")
FORMAT, VERSION = "loopdt Minari entry", 1
"""Of the entry that loopdt adds to the metadata of the data sets that it writes."""

_METADATA, _HDF5 = "metadata.json", "main_data.hdf5"
# Wrappers that change neither what an agent sees nor what it earns.
_PASSIVE = ("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection")


def root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def data_folder(path: Path) -> Path | None:
    """Where the files are, given a data set's folder, its `data` folder or its HDF5 file."""
    for folder in (path / "data", path.parent if path.name == _HDF5 else path):
        if (folder / _HDF5).is_file() or (
            (folder / _METADATA).is_file() and (folder / "0").is_dir()
        ):
            return folder
    return None


def read(folder: Path, options: ReadOptions) -> tuple[Rows, Declared]:
    stored = folder / _METADATA
    metadata = json.loads(stored.read_bytes()) if stored.exists() else {}
    if (folder / _HDF5).exists():
        with archives.open_hdf5(Source(folder / _HDF5)) as (tree, attributes):
            metadata = {**attributes, **metadata}  # early releases kept it in the HDF5 file
            rows, declared = _read_episodes(tree, metadata, options)
    else:
        tree = {f"episode_{each.name}": _read_arrow(each) for each in folder.glob("[0-9]*")}
        rows, declared = _read_episodes(tree, metadata, options)
    assert rows.groups is not None
    count = len(rows.groups) - 1
    expected = metadata.get("total_episodes", count)
    # Episodes with no steps are left out, so only missing steps show a loss.
    if count < expected and len(rows) != metadata.get("total_steps"):
        raise ValueError(f"it has {count:,} of its {expected:,} episodes")
    if own := metadata.get("loopdt"):
        check_format(own, FORMAT, VERSION, folder)
        declared.action_names = tuple(own["action_names"])
        declared.action_space_inferred = own["action_space_inferred"]
        declared.origin = own.get("origin")
        declared.rewards_clipped = own.get("rewards_clipped", False)
        if (rules := own.get("atari")) is not None:
            declared.environment = Environment(own["env"], rules)
        elif declared.environment:
            kwargs = own.get("env_kwargs", declared.environment.kwargs)
            declared.environment = replace(declared.environment, id=own["env"], kwargs=kwargs)
    if declared.environment:
        requirements = _read_requirements(metadata)
        declared.environment = replace(declared.environment, requirements=requirements)
        if unmet := describe_unmet_requirements(requirements):
            rows.notes.append(f"its environment requires {unmet}")
    return rows, declared


def _read_episodes(
    tree: dict[str, Any], metadata: Mapping[str, Any], options: ReadOptions
) -> tuple[Rows, Declared]:
    observations, actions = (
        deserialize_space(metadata[name]) if name in metadata else None
        for name in ("observation_space", "action_space")
    )
    notes: list[str] = []
    environment = _environment(metadata, notes)
    images = Layout.of_space(observations).images if observations else ()
    shrunk = None
    if environment and environment.game:
        shrunk = environment.rules.frame_shape
        observations = gymnasium.spaces.Box(0, 255, shrunk, np.uint8)
        notes.append(f"each screen is made grey, and shrunk to {shrunk[0]} x {shrunk[1]}")
    budget = Budget()

    def load_frames(stored: Any, shape: tuple[int, ...]) -> Array:
        stored = trees.load(stored)
        budget.spend(len(stored) * math.prod(shrunk or shape))
        decoded = frames.decode(stored, shape)
        decoded = frames.shrink(decoded, shrunk) if shrunk else decoded
        return np.fromiter(decoded, np.dtype((np.uint8, shrunk or shape)), len(stored))

    for episode in tree.values() if images else ():
        paths = trees.find_paths([episode])
        for part in images:
            *groups, key = paths[f"observations/{part.name}".rstrip("/")]
            group = trees.fetch(episode, tuple(groups))
            group[key] = trees.Stored(partial(load_frames, group[key], part.shape))
    rows = trees.read_tree(tree, options)
    rows.notes += notes
    return rows, Declared(observations, actions, environment)


def _read_arrow(folder: Path) -> dict[str, Any]:
    files = sorted(folder.glob("part-*"), key=lambda each: natural_order(each.name))
    if not files:
        raise InputError(f"Its episode {folder.name} has no steps. Restore it from a copy.")
    frame = pl.concat([columnar.scan(Source(file)) for file in files]).collect()
    # All but the observations are padded to the same number of rows.
    steps = json.loads((folder / _METADATA).read_bytes())["total_steps"]
    return {
        cells.name: cells.to_numpy()[: None if cells.name.startswith("observations") else steps]
        for cells in frame
    }


def _environment(metadata: Mapping[str, Any], notes: list[str]) -> Environment | None:
    """The environment for evaluation, which the reference scores describe."""
    text = metadata.get("eval_env_spec") or metadata.get("env_spec")
    if not text:
        return None
    spec = json.loads(text)
    wrappers = [wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()]
    if active := [name for name in wrappers if not name.startswith(_PASSIVE)]:
        notes.append(
            f"its environment, {spec['id']!r}, is not used, since it had wrappers: {active}"
        )
        return None
    name, kwargs = spec["id"], dict(spec.get("kwargs") or {})
    kwargs.pop("render_mode", None)
    limit = spec.get("max_episode_steps")
    # Only built-in registrations are consulted. Any other depends on what the program imported.
    package = get_package(spec.get("entry_point") or "")
    if Environment(name, kwargs).game:
        if (rules := _atari_rules(kwargs, limit)) is None:
            notes.append(f"its environment, {name!r}, is not used, since it had options: {kwargs}")
            return None
        kwargs, limit = asdict(rules), None
    elif package not in ("", "__main__", *BUILT_IN_PACKAGES):
        name = f"{package}:{name}"
    elif (known := _find_built_in_spec(name)) is not None:
        kwargs = {
            key: value for key, value in kwargs.items() if known.kwargs.get(key, ...) != value
        }
        limit = None if limit == known.max_episode_steps else limit
    if limit:
        kwargs["max_episode_steps"] = limit
    references = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    known_scores = None not in references and references[0] != references[1]
    return Environment(name, kwargs, references if known_scores else None)  # type: ignore[arg-type]


def _find_built_in_spec(name: str) -> EnvSpec | None:
    spec = gymnasium.registry.get(name)
    return spec if spec and get_package(spec.entry_point) in BUILT_IN_PACKAGES else None


def _read_requirements(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """Accepts a JSON list, an HDF5 attribute's array, or a single string."""
    declared = metadata.get("requirements")
    return () if declared is None else tuple(map(str, np.ravel(declared)))


def _atari_rules(kwargs: Mapping[str, Any], step_limit: int | None) -> atari.Rules | None:
    """Those of `gymnasium.make`'s game, which shows the last screen of each step as it is."""
    stated = {k: v for k, v in kwargs.items() if v is not None and k not in ("game", "obs_type")}
    random_skip = not isinstance(stated.get("frameskip", 4), int)
    if random_skip or stated.keys() - atari.Rules.__annotations__.keys():
        return None
    rules = atari.Rules(**stated, maxpool=False)
    most = min(rules.max_num_frames_per_episode, (step_limit or math.inf) * rules.frameskip)
    return replace(rules, max_num_frames_per_episode=int(most))
