"""One run of a study, from its data to its result."""

import math
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from loopdt.acting.evaluation import evaluate
from loopdt.acting.results import SWEEP
from loopdt.data.episodes import Episodes
from loopdt.policy.policy import POLICY_FILE, Policy
from loopdt.runs.record import read_metrics, read_record
from loopdt.runs.train import Run
from loopdt.specs.errors import InputError, LoopdtWarning
from loopdt.studies.plan import Cell, Source, Table, Trial

OnCheckpoint = Callable[[], None]

_CURVE_POINTS = 25
_OF_THE_DATA = ("episodes", "steps", "successes", "fingerprint", "origin", "beside_d4rl")


@dataclass(frozen=True)
class Job:
    cell: Cell
    source: Source
    preset: str | None
    settings: Table
    data: Path | Episodes
    run_folder: Path
    trials: dict[str, Trial]
    depths: dict[str, list[str]]
    """For each trial, the scores to add: "trained", "auto" or a number of loops."""
    earlier: dict[str, Any] | None
    """The result to add them to, if the run has one."""


def execute(job: Job, device: str, on_checkpoint: OnCheckpoint = lambda: None) -> dict[str, Any]:
    """Train to the end, from a checkpoint if there is one, then evaluate."""
    # The number of threads changes the rounding, and results must not depend on the workers.
    torch.set_num_threads(1)
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr):
        warnings.simplefilter("always", LoopdtWarning)
        policy, result = _policy_and_result(job, device, on_checkpoint)
        for name, depths in job.depths.items():
            trial = job.trials[name]
            entry = result["evaluations"].setdefault(name, {"scores": {}})
            entry["trial"] = asdict(trial)
            inherited = trial.inherit_environment(job.source)
            entry["scores"] |= {depth: _score(policy, inherited, depth) for depth in depths}
    raised = {str(each.message) for each in caught if each.category is LoopdtWarning}
    return {**result, "warnings": sorted(raised.union(result["warnings"]))}


def _policy_and_result(
    job: Job, device: str, on_checkpoint: OnCheckpoint
) -> tuple[Policy, dict[str, Any]]:
    if job.earlier is None:
        return _train(job, device, on_checkpoint)
    kept = Policy.load(job.run_folder) if (job.run_folder / POLICY_FILE).exists() else None
    whole = kept and kept.info.steps_trained == kept.info.steps_planned
    policy = kept.to(device) if kept and whole else _train(job, device, on_checkpoint)[0]
    if policy.fingerprint != job.earlier["policy_fingerprint"]:
        raise InputError(
            "The weights that its result was measured on are gone, and training again gives "
            "others. Remove its file from results/ to measure it afresh."
        )
    return policy, job.earlier


def _train(job: Job, device: str, on_checkpoint: OnCheckpoint) -> tuple[Policy, dict[str, Any]]:
    source, folder = job.source, job.run_folder
    settings = {**job.settings, "device": device}
    run = Run.prepare(
        job.data,
        source.env,
        source.env_kwargs,
        job.preset,
        settings=settings,
        output_directory=folder,
    )
    every = run.config.session.checkpoint_every
    progress = run.fit(folder, lambda step, _: None if step % every else on_checkpoint())
    record = read_record(folder)
    # A result has its run's version, since they share the rules for settings and fingerprints.
    kept = (
        "version",
        "preset",
        "init",
        "settings",
        "environment",
        "split",
        "parameters",
        "target_return",
    )
    return run.policy, {
        **{name: record[name] for name in kept},
        "data": {name: record["data"][name] for name in _OF_THE_DATA},
        "machines": [
            {name: session[name] for name in ("device", "precision", "versions")}
            for session in record["sessions"]
        ],
        "policy_fingerprint": run.policy.fingerprint,
        "train_seconds": progress.train_seconds,
        "held_out": _held_out(run),
        "curve": _curve(folder),
        "evaluations": {},
        "warnings": [],
    }


def _score(policy: Policy, trial: Trial, depth: str) -> dict[str, Any]:
    options: dict[str, Any] = asdict(trial) | {"loops": None if depth == "trained" else depth}
    if depth != "auto":
        options["max_loops"] = None
    results = evaluate(policy, **options).to_json()["results"]
    if not trial.sweep:
        return _brief(results[0])
    points = [{"target_return": each["target_return"], **_brief(each)} for each in results]
    return {**_brief(results[SWEEP.index(1)]), "sweep": points}


def _brief(scores: dict[str, Any]) -> dict[str, Any]:
    """Without what belongs to single episodes. A study's intervals are across its seeds."""
    names = ("episodes", "return_mean", "normalized_score", "success_rate", "census")
    brief = {name: scores[name] for name in (*names, "loops_mean", "loops_peak") if name in scores}
    for name, groups in scores.get("breakdown", {}).items():
        brief.setdefault("breakdown", {})[name] = {key: _brief(groups[key]) for key in groups}
    return brief


def _held_out(run: Run) -> dict[str, float]:
    learner = run.learner
    successes = learner.validation[learner.windows.episodes.successes[learner.validation]]
    on_successes = {f"success_{name}": value for name, value in learner.measure(successes).items()}
    return learner.measure(learner.validation) | on_successes


def _curve(run_folder: Path) -> list[dict[str, float]]:
    """The metrics at every rollout, and at evenly spaced steps between."""
    lines = read_metrics(run_folder)
    stride = math.ceil(len(lines) / _CURVE_POINTS)
    dropped = ("gradient_norm", "learning_rate", "train_seconds")
    return [
        {name: round(value, 6) for name, value in line.items() if name not in dropped}
        for index, line in enumerate(lines, 1)
        if index % stride == 0 or index == len(lines) or "rollout_return_mean" in line
    ]
