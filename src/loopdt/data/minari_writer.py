"""Writes episodes as a Minari data set."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage

from loopdt.data.episodes import Episodes
from loopdt.data.readers.minari import FORMAT, VERSION, root
from loopdt.files import StrPath, atomic, require_vacant
from loopdt.specs.arrays import Array
from loopdt.specs.environment import split_env_id
from loopdt.specs.errors import InputError, LoopdtWarning
from loopdt.specs.observations import Key, Part


def save_minari(episodes: Episodes, path: StrPath) -> None:
    """Write a new folder in Minari's HDF5 format. Under Minari's root, its path there is its id."""
    folder = Path(path).resolve()
    require_vacant(Path(path))
    dataset_id = _get_dataset_id(Path(path))
    if any("/" in str(key) for part in episodes.layout.parts for key in part.path):
        raise InputError("Minari cannot store an observation that has a / in one of its keys.")
    # What Minari has no place for.
    environment = episodes.environment
    own = {
        "env": environment and environment.id,
        "env_kwargs": environment and environment.kwargs,
        "action_names": episodes.action_names,
        "action_space_inferred": episodes.action_space_inferred,
        "origin": episodes.origin,
        "rewards_clipped": episodes.rewards_clipped,
        "atari": environment.kwargs if environment and environment.game else None,
    }
    metadata: dict[str, Any] = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    metadata["loopdt"] = {"format": FORMAT, "version": VERSION, **own}
    if environment and (references := environment.reference_returns):
        metadata |= {"ref_min_score": references[0], "ref_max_score": references[1]}
    if environment and environment.requirements:
        metadata["requirements"] = list(environment.requirements)
    if episodes.final_observations is None:
        warnings.warn(
            "The data has no final observations, so each episode is written with one fewer than "
            "Minari's usual T + 1.",
            LoopdtWarning,
            stacklevel=2,
        )
    space = _space_of(episodes.layout.parts, episodes.observations.dtype == np.float64)
    with atomic(folder) as partial:
        partial.mkdir()
        storage = MinariStorage.new(
            partial / "data", space, episodes.action_space, _spec(episodes), jpeg_encoding=False
        )
        storage.update_metadata(metadata)
        storage.update_episodes(_buffers(episodes, space))


def _get_dataset_id(path: Path) -> str:
    """Under Minari's root the id is the relative path. Elsewhere it is derived from the name."""
    # Minari follows symbolic links, so a path can be under the root before or after resolution.
    for normalize in (os.path.abspath, os.path.realpath):
        directory, root_directory = Path(normalize(path)), Path(normalize(root()))
        if directory.is_relative_to(root_directory):
            dataset_id = directory.relative_to(root_directory).as_posix()
            _check_listable(dataset_id, root_directory)
            return dataset_id
    name = path.resolve().name
    return name if _is_valid_id(name) else re.sub(r"[^\w-]", "-", name) + "-v0"


def _check_listable(dataset_id: str, root_directory: Path) -> None:
    """One invalid id under the root makes `minari.list_local_datasets` raise for all datasets."""
    prefix = f"{dataset_id!r} is under Minari's root, {root_directory}, but"
    if not _is_valid_id(dataset_id):
        name = PurePosixPath(dataset_id).name
        example = next(filter(_is_valid_id, (f"{dataset_id}-v0", name, f"{name}-v0", "play-v0")))
        raise InputError(
            f"{prefix} is not a valid Minari id. Use (namespace/)name-vN with a namespace of at "
            f"least two characters, such as {example}."
        )
    # Minari takes any directory that contains `data` for a dataset, and does not search below it.
    for namespace in PurePosixPath(dataset_id).parents:
        if namespace.name == "data":
            raise InputError(f"{prefix} Minari reserves the name 'data'. Use another namespace.")
        if namespace.name and (root_directory / namespace / "data").exists():
            raise InputError(f"{prefix} is inside the dataset {namespace}. Use another namespace.")


def _is_valid_id(dataset_id: str) -> bool:
    try:
        parse_dataset_id(dataset_id)
    except TypeError, ValueError:  # an id without a version raises TypeError
        return False
    return True


def _spec(episodes: Episodes) -> EnvSpec | None:
    # Minari would build a game that shows raw screens, and not these frames.
    if episodes.environment is None or episodes.environment.game:
        return None
    module, name = split_env_id(episodes.environment.id)
    kwargs: dict[str, Any] = dict(episodes.environment.kwargs)
    spec = gymnasium.registry.get(name) or EnvSpec(name, module or None)
    entry = spec.entry_point
    if callable(entry):  # Minari can store only a name
        entry = f"{entry.__module__}:{getattr(entry, '__qualname__', '')}"
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    return replace(spec, entry_point=entry, max_episode_steps=limit, kwargs=spec.kwargs | kwargs)


def _space_of(parts: Sequence[Part], is_float64: bool, depth: int = 0) -> Space[Any]:
    first = parts[0]
    if len(first.path) == depth:
        if first.count:
            return spaces.Discrete(first.count, start=first.start)
        if first.image:
            return spaces.Box(0, 255, first.shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, first.shape, np.float64 if is_float64 else np.float32)
    groups: dict[Key, list[Part]] = {}
    for part in parts:
        groups.setdefault(part.path[depth], []).append(part)
    members = [(key, _space_of(group, is_float64, depth + 1)) for key, group in groups.items()]
    if list(groups) == list(range(len(groups))):
        return spaces.Tuple(space for _, space in members)
    return spaces.Dict([(str(key), space) for key, space in members])


def _buffers(episodes: Episodes, space: Space[Any]) -> Iterator[EpisodeBuffer]:
    for index, (first, end) in enumerate(zip(episodes.offsets, episodes.offsets[1:], strict=False)):
        observations = episodes.observations[first:end]
        if episodes.final_observations is not None:
            observations = np.concatenate([observations, episodes.final_observations[index, None]])
        last = np.arange(first, end) == end - 1
        yield EpisodeBuffer(
            id=index,
            observations=_nest(space, iter(episodes.layout.split(observations))),
            actions=episodes.actions[first:end],
            rewards=list(episodes.rewards[first:end]),
            terminations=list(last & episodes.terminated[index]),
            truncations=list(last & episodes.truncated[index]),
        )


def _nest(space: Space[Any], parts: Iterator[Array]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(member, parts) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(member, parts) for member in space)
    return next(parts).reshape(-1, *space.shape or ()).astype(space.dtype)
