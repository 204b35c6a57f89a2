"""From an environment to a data set."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from loopdt.acting.collection import play_episodes
from loopdt.acting.own_agent import Agent, resolve_policy
from loopdt.data import store
from loopdt.data.episodes import Episodes
from loopdt.data.spool import Spool
from loopdt.envs.task import Task, choose_environment
from loopdt.files import StrPath
from loopdt.specs.errors import InputError
from loopdt.specs.settings import EpisodeCount, Seed, checked

if TYPE_CHECKING:
    from loopdt.policy.policy import Policy

BUILT_IN_POLICIES = ("random", "scripted", "sac")

_DEFAULT_EPISODES = 1000
_MAX_STEPS = 100_000_000


def collect(
    env: str,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    # Quoted, or `inspect.signature` would look for names that only type checkers import.
    policy: "StrPath | Policy | Agent" = "random",  # noqa: UP037
    policy_kwargs: Mapping[str, Any] | None = None,
    success_rate: float | None = None,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    out: StrPath | None = None,
    checkpoint: StrPath | None = None,
    on_round: Callable[[Episodes], None] | None = None,
) -> Episodes:
    """Play whole episodes of a Gymnasium environment.

    Args:
        episodes: How many to play. With neither this nor `steps`, 1,000, and SAC plays until its
            mean episode is that of D4RL's medium-replay data.
        steps: Play until there are at least this many steps.
        policy: "random", "scripted", a run's folder or a `Policy`. "sac" learns as it plays.
            Your own agent is a callable, or its name as "module:callable": see `docs/pixels.md`.
        policy_kwargs: For building an agent that is a class.
        success_rate: Let the scripted solver replay failed episodes until this share succeed.
        out: A new folder to save them in. Images stream to it, or else to a temporary file.
        checkpoint: A file that SAC saves to as it goes, and resumes from if it exists.
        on_round: Called with SAC's episodes so far, about every 1,000 steps.
    """
    if episodes is not None and steps is not None:
        raise InputError("Give a number of episodes or of steps, not both.")
    episodes = checked(EpisodeCount | None, episodes, "episodes")
    steps = checked(Annotated[int, Field(ge=1, le=_MAX_STEPS)] | None, steps, "steps")
    success_rate = checked(Annotated[float, Field(ge=0, le=1)] | None, success_rate, "success rate")
    seed = checked(Seed, seed, "seed")
    task = Task(choose_environment(env, env_kwargs, None))
    policy = resolve_policy(policy, policy_kwargs)
    if policy == "sac" and success_rate is not None:
        raise InputError("SAC's data is its whole buffer, so leave the success rate out.")

    def record_episodes(directory: Path | None) -> Episodes:
        if policy == "sac":
            from loopdt.runs.regeneration import regenerate  # only this needs torch

            file = None if checkpoint is None else Path(checkpoint)
            return regenerate(task, episodes, steps, seed, file, on_round)
        with _open_spool(task, directory) as spool:
            count: int = episodes or _DEFAULT_EPISODES
            return play_episodes(task, policy, count, steps, success_rate, seed, spool)

    if out is None:
        return record_episodes(None)
    output_directory = Path(out).resolve()
    with store.new_folder(Path(out)) as directory:
        values = _write_episodes(record_episodes(directory), directory)
    if "observations" not in values:
        path = output_directory / store.OBSERVATIONS
        values["observations"] = np.asarray(np.load(path, mmap_mode="r"))
    return Episodes(**values)


def _open_spool(task: Task, directory: Path | None) -> AbstractContextManager[Spool | None]:
    if not task.layout.images:
        return nullcontext()
    if directory is None:
        return Spool.temporary(task.layout.shape)
    return Spool.at(directory / store.OBSERVATIONS, task.layout.shape)


def _write_episodes(episodes: Episodes, directory: Path) -> dict[str, Any]:
    """Writes the episodes, and returns their fields without any that maps a file in `directory`.

    Windows cannot rename a directory that holds a mapped file. A map closes with its last
    reference, so the caller must keep none to `episodes`.
    """
    values = {field.name: getattr(episodes, field.name) for field in fields(episodes)}
    store.write(directory, values)
    if episodes.layout.images:
        del values["observations"]
    return values


def checkpoint_beside(out: Path) -> Path:
    """Where SAC keeps its progress toward the data set `out`."""
    out = out.resolve()
    return out.with_name(f"{out.name}.checkpoint.safetensors")
