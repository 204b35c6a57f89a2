"""Finds the runs that a study still needs, and refuses a folder that holds other ones."""

import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from inspect import signature
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from loopdt.acting.memory_estimates import check_evaluation_memory
from loopdt.acting.own_agent import is_agent_reference, resolve_policy
from loopdt.acting.results import SWEEP
from loopdt.data import store
from loopdt.data.episodes import Episodes
from loopdt.data.load import load_episodes
from loopdt.envs.task import Task, find_step_limit
from loopdt.files import digest, reading
from loopdt.policy.policy import Policy
from loopdt.runs.collecting import BUILT_IN_POLICIES, checkpoint_beside, collect
from loopdt.runs.config import RunConfig
from loopdt.runs.matching import match_environment
from loopdt.runs.migration import StoredValues, get_version_1_values, read_version_1_values
from loopdt.runs.recipes import configure
from loopdt.runs.record import differences, has_weights, read_record
from loopdt.specs.errors import InputError, LoopdtWarning, naming, unknown
from loopdt.studies.folder import StudyFolder
from loopdt.studies.job import Job
from loopdt.studies.plan import Cell, Plan, Source, Trial, folder_name

OnRound = Callable[[Episodes], None] | None


def schedule(folder: StudyFolder, base: Path, on_round: OnRound = None) -> list[Job]:
    """Checks every run before any starts. The plan's paths are relative to `base`."""
    sharing: dict[tuple[str, int], list[Cell]] = defaultdict(list)
    for cell in folder.plan.cells():
        seed = folder.plan.data[cell.data].seed
        sharing[cell.data, cell.seed if seed == "run" else seed or 0].append(cell)
    jobs = [
        entry
        for (name, seed), cells in sharing.items()
        for entry in _jobs_on_data(folder, base, name, seed, cells, on_round)
    ]
    # Seed by seed, so that a study stopped early has whole comparisons. Within a seed the long
    # runs go first, so that the workers end together.
    jobs.sort(key=lambda entry: (entry[0].cell.seed, -_cost(entry[1])))
    return [job for job, _ in jobs]


def _jobs_on_data(
    folder: StudyFolder, base: Path, name: str, seed: int, cells: list[Cell], on_round: OnRound
) -> list[tuple[Job, RunConfig]]:
    plan, source = folder.plan, folder.plan.data[name]
    with naming(f"data set {name!r}"):
        stem = folder.path / "data" / folder_name(name)
        episodes, copy = _obtain(source, seed, base, stem, on_round)
        matched, environment, task = match_environment(episodes, source.env, source.env_kwargs)
        if task:
            # The environment has passed the import rule here, so the workers get it as passed.
            source = replace(source, env=task.environment.id, env_kwargs=task.environment.kwargs)
        trials = _playable_trials(plan, source, replace(matched, environment=environment), task)
    jobs, settings, clipped = [], {}, matched.with_clipped_rewards()
    for cell in cells:
        preset, chosen = plan.arms[cell.arm].preset, plan.settings(cell)
        with naming(f"arm {cell.arm!r}"):
            config = configure(matched, preset, chosen)
        trained_on = clipped if config.data.clip_rewards else matched
        if stored := _read_stored_values(folder, cell, trained_on, config):
            config = configure(matched, preset, {**stored.settings, **chosen})
        settings[cell.arm] = config.settings()
        wanted = {
            "data": {"fingerprint": (stored or trained_on).fingerprint},
            "init": None,
            "environment": environment and asdict(environment),
            "settings": settings[cell.arm],
        }
        earlier = _matching_result(folder, cell, trials, json.loads(json.dumps(wanted)))
        with reading(folder.result_file(cell)):
            depths = _missing_depths(earlier, trials, config)
        if earlier is None or depths:
            run = folder.run_folder(cell)
            job = Job(cell, source, preset, chosen, copy, run, trials, depths, earlier)
            jobs.append((job, config))
    for evaluation, trial in trials.items():
        if trial.target_return == "auto" and not any(
            c.get("return_head") for c in settings.values()
        ):
            raise InputError(f"Evaluation {evaluation!r} needs an arm with return_head = true.")
    for caution in plan.confounds(name, settings):
        warnings.warn(caution, LoopdtWarning, stacklevel=1)
    if jobs and not copy.exists():
        episodes.save(copy)
    if source.path is None and copy.exists():
        checkpoint_beside(copy).unlink(missing_ok=True)
    return jobs


def _read_stored_values(
    folder: StudyFolder, cell: Cell, episodes: Episodes, config: RunConfig
) -> StoredValues | None:
    if (result := folder.result(cell)) is None:
        return read_version_1_values(folder.run_folder(cell), episodes, config.method.method)
    with reading(folder.result_file(cell)):
        return get_version_1_values(result, episodes, config.method.method)


def _obtain(
    source: Source, seed: int, base: Path, stem: Path, on_round: OnRound
) -> tuple[Episodes, Path]:
    """The episodes, and where the workers map one shared copy of them from."""

    def copy_for(*origin: object) -> Path:
        return stem.with_name(f"{stem.name}-{digest({}, origin)[:12]}")

    if source.path is not None:
        options = list(signature(load_episodes).parameters)[1:-1]
        for key in source.reading.keys() - options:
            raise unknown("reading option", key, options)
        given: dict[str, Any] = {
            "env_step_limit": find_step_limit(source.env, source.env_kwargs),
            **source.reading,
        }
        episodes = load_episodes(found := locate(source.path, base), **given)
        if episodes.layout.images and not source.reading and Path(found, store.INDEX).exists():
            return episodes, Path(found).absolute()  # frames are too large to keep twice
        return episodes, copy_for(episodes.fingerprint, str(episodes.environment))

    assert source.env is not None
    arguments = {**source.collection, "seed": seed, "env_kwargs": source.env_kwargs}
    origin: list[object] = [source.env, dict(arguments)]
    is_agent = is_agent_reference(source.policy, base)
    if not is_agent and source.policy not in (None, *BUILT_IN_POLICIES):
        arguments["policy"] = Policy.load(base / str(source.policy))
        origin.append(arguments["policy"].fingerprint)
    copy = copy_for(*origin)
    if copy.exists():
        return load_episodes(copy), copy
    if is_agent:
        policy_kwargs = arguments.pop("policy_kwargs", None)
        arguments["policy"] = resolve_policy(source.policy, policy_kwargs, base)
    progress = checkpoint_beside(copy)
    return collect(source.env, **arguments, checkpoint=progress, on_round=on_round), copy


def locate(data: str, base: Path) -> str:
    """A path, from `base`. A Minari id or a D4RL name is no path, and stays as it is."""
    path = Path(data).expanduser()
    return str(base / path) if (base / path).exists() or path.suffix else data


def _playable_trials(
    plan: Plan, source: Source, episodes: Episodes, task: Task | None
) -> dict[str, Trial]:
    if not (task or plan.table.get("evaluations")):
        return {}
    trials = {}
    for name, trial in plan.evaluations.items():
        with naming(f"evaluation {name!r}"):
            trials[name] = _resolve_trial(trial, source, episodes, task)
    return trials


def _resolve_trial(trial: Trial, source: Source, episodes: Episodes, task: Task | None) -> Trial:
    """Checks an evaluation, and returns it with the values that its stored result must match."""
    inherited = trial.inherit_environment(source)
    if trial.env is not None or (task and trial.env_kwargs is not None):
        _, _, task = match_environment(episodes, inherited.env, inherited.env_kwargs)
    if task is None:
        raise InputError("It has no environment to play in. Give it or the data an env.")
    if trial.sample and isinstance(episodes.action_space, Box):
        raise InputError("Only discrete actions can be sampled.")
    if trial.episodes:
        check_evaluation_memory(task, trial.episodes, len(SWEEP) if trial.sweep else 1)
    if trial.env_kwargs is not None and not task.game:
        # The merged values are stored, so a result from other keyword arguments is not resumed.
        # Atari's are always complete in the run's environment, which is compared too.
        trial = replace(trial, env_kwargs=inherited.env_kwargs)
    if trial.sample is None:  # the policy's default
        trial = replace(trial, sample=bool(episodes.environment and episodes.environment.game))
    return trial


def _matching_result(
    folder: StudyFolder, cell: Cell, trials: dict[str, Trial], wanted: dict[str, Any]
) -> dict[str, Any] | None:
    run, file, result = folder.run_folder(cell), folder.result_file(cell), folder.result(cell)
    remedy = "Put that back, give what changed a new name, or use a new folder."
    for path, record in (file, result), (run, read_record(run) if has_weights(run) else None):
        with reading(path):
            if record and (changes := differences(record, wanted)):
                remedy = remedy if result else "Put that back, or remove that unfinished run."
                raise InputError(f"{path} holds another run of {cell}: {changes}. {remedy}")
    with reading(file):
        for name, entry in result["evaluations"].items() if result else ():
            if trial := trials.get(name):
                stored = asdict(Trial(**entry["trial"]))
                for key, value in asdict(trial).items():
                    if key != "loops" and (before := stored[key]) != value:
                        raise InputError(
                            f"{file} holds another evaluation {name!r}: {key} was {before} and "
                            f"is now {value}. {remedy}"
                        )
    return result


def _missing_depths(
    result: dict[str, Any] | None, trials: dict[str, Trial], config: RunConfig
) -> dict[str, list[str]]:
    missing, trained = {}, config.model.loops
    for name, trial in trials.items():
        if trial.sweep and not config.takes_target:
            continue
        if trial.target_return == "auto" and not (config.takes_target and config.model.return_head):
            continue
        scored = result["evaluations"].get(name, {}).get("scores", {}) if result else {}
        # A stack was never trained to read its own output.
        others = [str(loops) for loops in trial.loops if loops != trained and trained > 1]
        missing[name] = [depth for depth in ("trained", *others) if depth not in scored]
    return {name: depths for name, depths in missing.items() if depths}


def _cost(config: RunConfig) -> int:
    model = config.model
    if not config.transformer:
        # A baseline's steps are chosen to fill a time, so count it as no shorter than any other.
        return sys.maxsize
    tokens = config.training.steps * config.data.batch_size * model.context_length
    return tokens * model.blocks * model.loops * model.width**2
