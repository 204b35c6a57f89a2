"""Lets a run of format version 1 resume.

Version 1 computed the data's fingerprint and several default settings by other rules. Its run keeps
the values that it stored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.spaces import Box

from loopdt.data.episodes import Episodes
from loopdt.files import reading
from loopdt.runs.record import RECORD_FILE, has_weights, read_record

_REDERIVED_SETTINGS = (
    *("steps", "warmup_steps", "cloning_steps", "learning_rate", "weight_decay", "dropout"),
    *("return_scale", "max_timesteps", "timestep_stride", "local_attention", "balance_level"),
    *("backup_steps", "top_fraction"),
)


class StoredValues(NamedTuple):
    settings: dict[str, Any]
    """They override the recipe, and the user's settings override them."""
    fingerprint: str
    target_return: float


def read_version_1_values(
    run_directory: Path | None, episodes: Episodes, method: str
) -> StoredValues | None:
    """Returns `get_version_1_values` for the run in `run_directory`, if it has a checkpoint."""
    if run_directory is None or not (run_directory / RECORD_FILE).is_file():
        return None
    with reading(run_directory / RECORD_FILE):
        record = read_record(run_directory)
        return (
            get_version_1_values(record, episodes, method) if has_weights(run_directory) else None
        )


def get_version_1_values(
    record: Mapping[str, Any], episodes: Episodes, method: str
) -> StoredValues | None:
    """Returns the values to keep, or None unless `record` is of version 1, this data and `method`.

    Args:
        record: A run's record, or a study's result.
        episodes: Matched to the environment, with rewards clipped if the run clips them.
    """
    settings, fingerprint = record["settings"], record["data"]["fingerprint"]
    if record["version"] != 1 or settings.get("method", "dt") != method:
        return None
    if all(candidate.fingerprint != fingerprint for candidate in _iterate_version_1_data(episodes)):
        return None
    kept = {name: settings[name] for name in _REDERIVED_SETTINGS if name in settings}
    return StoredValues(kept, fingerprint, record["target_return"])


def _iterate_version_1_data(episodes: Episodes) -> Iterator[Episodes]:
    """Yields the forms in which version 1 may have hashed the same data.

    It left out final observations, cast float64 observations to float32, read `done` at the step
    limit as a termination, and inferred action bounds from the exact minimum and maximum.
    """
    observations = episodes.observations.astype(episodes.layout.dtype, copy=False)
    episodes = replace(episodes, observations=observations, final_observations=None)
    at_limit = episodes.lengths == episodes.step_limit
    terminated, truncated = episodes.terminated | at_limit, episodes.truncated & ~at_limit
    for candidate in episodes, replace(episodes, terminated=terminated, truncated=truncated):
        yield candidate
        if episodes.action_space_inferred and isinstance(episodes.action_space, Box):
            space = Box(episodes.actions.min(0), episodes.actions.max(0))
            yield replace(candidate, action_space=space)
