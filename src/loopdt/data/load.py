"""Chooses the reader from what a path holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from loopdt.data import store
from loopdt.data.alignment import check_action_alignment
from loopdt.data.columns import Kind
from loopdt.data.download import DownloadError, OnDownload, cache_folder, fetch
from loopdt.data.episodes import Episodes, ObservationTiming
from loopdt.data.readers import (
    archives,
    columnar,
    d4rl,
    delimited,
    dqn_replay,
    json_logs,
    minari,
    pickles,
    trees,
)
from loopdt.data.readers.declared import Declared
from loopdt.data.readers.options import ActionKind, ExtraRows, ReadOptions
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.segmentation.build_episodes import build_episodes
from loopdt.data.readers.streams import Source
from loopdt.data.readers.vocabulary import Role
from loopdt.files import StrPath, reading
from loopdt.specs.d4rl import STEP_LIMIT
from loopdt.specs.errors import InputError, naming
from loopdt.specs.settings import checked

_HDF5 = b"\x89HDF\r\n\x1a\n"
_GIT_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# The binary protocols, then how the two oldest begin a list, a dict or a call.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\([ld]p\d+\n|[\]}]q[\x00\x01]|c[\w.]+\n[\w.]+\n[p(q]")


def load_episodes(
    path: StrPath,
    *,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    actions: ActionKind | None = None,
    observations: Kind | None = None,
    action_names: Sequence[str] = (),
    step_limit: int | None = None,
    env_step_limit: int | None = None,
    num_envs: int | None = None,
    extra_rows: ExtraRows | None = None,
    observation_timing: ObservationTiming | None = None,
    decimal: Literal["point", "comma"] | None = None,
    sample_share: float | None = None,
    on_download: OnDownload | None = None,
) -> Episodes:
    """Read a log, a Minari data set or a folder that loopdt wrote. `docs/logs.md` has the rules.

    Args:
        path: A file, a folder, the id of a local Minari data set, or a D4RL name, such as
            hopper-medium-replay-v2, which is downloaded unless it is cached.
        columns: Columns by role, such as `{"observation": ["x", "y"], "reward": "score"}`, where
            their names do not tell. None leaves a role out. A `cost` column is negated.
        actions: "discrete" or "continuous", where the file's numbers mislead. "multi-binary"
            keeps actions that look one-hot as independent bits.
        observations: "discrete" if their numbers are categories and not quantities.
        action_names: What the log calls actions 0, 1, and so on.
        step_limit: Cut episodes after this many steps.
        env_step_limit: The step limit of the environment to train in. Unmarked timeouts at this
            length are accepted, since training cuts the episodes there.
        num_envs: The number of environments whose rows alternate in the file.
        extra_rows: Which row of each episode is not a step: "none", "initial", "final",
            "late-reward" or "autoreset".
        observation_timing: "after-action" if each row holds the observation that its action led
            to, or "before-action". If it is not given, a log that shows the former is refused.
        decimal: The decimal mark of a CSV file, where a comma could be read in two ways.
        sample_share: How much of a copy of DQN Replay to take. By default, the paper's 0.01.
        on_download: Called with the bytes so far and their total, if it is known.
    """
    given = {
        "columns": columns or {},
        "action_names": action_names,
        "decimal": decimal,
        "step_limit": checked(int | None, step_limit, "step limit"),
        "env_step_limit": env_step_limit,
        "num_envs": num_envs,
        "extra_rows": extra_rows,
    }
    options: ReadOptions = checked(ReadOptions, given, "option")
    kind = "discrete" if actions == "multi-binary" else actions
    name = None if Path(path).exists() else d4rl.parse_name(str(path))
    found = _cached(name, on_download) if name else _find(Path(path))
    logs = dqn_replay.find_logs(found)
    if sample_share is not None and not logs:
        raise InputError(f"A sample is taken only of DQN Replay, and {path} is no copy of that.")
    if logs or (found / store.INDEX).exists():
        if step_limit is not None or columns or action_names or decimal or num_envs or extra_rows:
            raise InputError(f"{path} is already divided into episodes. Leave out how to read it.")
        episodes = _sample(logs, sample_share) if logs else Episodes(**store.read(found))
        episodes = episodes.with_observation_space(observations)
        episodes = episodes.with_observation_timing(observation_timing)
        return episodes.with_action_space(kind) if kind else episodes

    folder = minari.data_folder(found)
    if found.is_dir() and folder is None:
        raise InputError(
            f"{path} is not a data set of loopdt's or Minari's, or a game of DQN Replay. Name a "
            "file in it."
        )
    remedy = "Remove it, to download it again." if name else "Restore it from a copy."
    with reading(found, remedy), naming(found):
        if folder:
            file_format, (rows, declared) = "Minari", minari.read(folder, options)
        else:
            (file_format, rows), declared = _read_file(Source(found), options), Declared()
            if kind != "discrete" and (known := d4rl.recognize(found.name, rows)):
                declared = known
                if step_limit is None and Role.TRUNCATED not in rows.arrays and rows.groups is None:
                    options = replace(options, step_limit=STEP_LIMIT)
    with naming(found):
        # The declared spaces describe the usual columns.
        by_hand = rows.assignment.by_hand
        space = None if Role.ACTION in by_hand else declared.action_space
        episodes = build_episodes(rows, file_format, actions if space is None else space, options)
        if space is not None and not action_names:
            inferred = declared.action_space_inferred
            names = declared.action_names
            episodes = replace(episodes, action_space_inferred=inferred, action_names=names)
        if Role.OBSERVATION not in by_hand:
            episodes = episodes.with_observation_space(declared.observation_space)
        origin = f"D4RL {name}" if name else declared.origin
        clipped = declared.rewards_clipped
        episodes = replace(
            episodes, environment=declared.environment, origin=origin, rewards_clipped=clipped
        )
        episodes = episodes.with_observation_space(observations)
        if kind and space is not None:
            episodes = episodes.with_action_space(kind)
        return _align_observations(episodes, observation_timing, env_step_limit)


def _align_observations(
    episodes: Episodes, timing: ObservationTiming | None, env_step_limit: int | None
) -> Episodes:
    if timing == "after-action" and env_step_limit:  # the shift must not cross a reset
        episodes = episodes.with_step_limit(env_step_limit)
    aligned = episodes.with_observation_timing(timing)
    check_action_alignment(aligned)
    if aligned.reading and (dropped_count := episodes.steps - aligned.steps):
        note = f"observations are shifted down one row, which drops {dropped_count:,} first steps"
        reading = replace(aligned.reading, notes=[*aligned.reading.notes, note])
        return replace(aligned, reading=reading)
    return aligned


def _sample(logs: Path, share: float | None) -> Episodes:
    share = checked(Annotated[float, Field(gt=0, le=1)] | None, share, "sample share")
    with naming(logs):
        return dqn_replay.read(logs, share or dqn_replay.PAPERS_SHARE)


def _cached(name: d4rl.Name, on_download: OnDownload | None) -> Path:
    def check(download: Path) -> None:
        # No checksums are published, so the whole file is read.
        with reading(download, ""):
            is_hdf5 = Source(download).head.startswith(_HDF5)
        if not (is_hdf5 and load_episodes(download).environment):
            raise InputError(f"it is not {name.body.name}'s data in HDF5")

    file = cache_folder() / name.file
    if not file.exists():
        try:
            fetch(file, check, on_download)
        except DownloadError as error:
            raise InputError(
                f"{name} is not in {file.parent}. {error} Give the path of a copy instead, or "
                "regenerate medium-replay data, which will not be D4RL's own: `loopdt collect "
                f"{name.body.env} --policy sac --out DATA`."
            ) from None
    return file


def _find(path: Path) -> Path:
    if path.exists():
        return path
    if not minari.ID.fullmatch(path.as_posix()):
        raise InputError(f"{path} does not exist. Check the path to the data.")
    if not (minari.root() / path).exists():
        raise InputError(
            f"{path} does not exist, here or in {minari.root()}. If it is a Minari id, fetch it "
            f"with `minari download {path}`."
        )
    return minari.root() / path


def _read_file(source: Source, options: ReadOptions) -> tuple[str, Rows]:
    head = source.head
    if head.startswith(_GIT_LFS_POINTER):
        raise InputError("It is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")
    if _HDF5 in (head[:8], head[512:520]):  # MATLAB puts a block of its own first
        with archives.open_hdf5(source) as (tree, attributes):
            return "HDF5", trees.read_tree(tree, options, attributes=attributes)
    if head.startswith(b"PK"):
        with archives.open_npz(source) as tree:
            return "NPZ", trees.read_tree(tree, options)
    if head.startswith(b"\x93NUMPY"):
        return "NPY", trees.read_tree(archives.read_npy(source), options)
    if head.startswith(columnar.MAGIC):
        return "Parquet" if head.startswith(b"PAR1") else "Arrow", columnar.read(source, options)
    if _PICKLE.match(head):
        return "pickle", trees.read_tree(pickles.load(source.read()), options)
    if json_logs.holds_json(source):
        return "JSON", json_logs.read(source, options)
    return "CSV", delimited.read(source, options)
