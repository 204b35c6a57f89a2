"""What a run's folder says about it. Reading this needs no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loopdt.files import check_contained, digest, read_json, reading, write_json
from loopdt.runs.config import with_defaults
from loopdt.specs.environment import is_same_environment

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
FORMAT, VERSION = "loopdt run", 2
_EVALUATIONS, _EVALUATION_FORMAT, _EVALUATION_VERSION = "evaluations", "loopdt evaluation", 1


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD_FILE, FORMAT, VERSION)


def has_weights(run_directory: Path) -> bool:
    """Returns whether a run has reached a checkpoint. Until then, it holds nothing to keep."""
    return any(run_directory.glob("*.safetensors"))


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole lines. The last may still be being written."""
    with reading(path := folder / METRICS_FILE):
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]


def add_evaluation(folder: Path, evaluation: Mapping[str, Any]) -> None:
    """Keep an evaluation for the run's report, if `folder` is a run's."""
    if (folder / RECORD_FILE).is_file():
        name = digest({}, evaluation)[:12]  # so that a repeat is kept once
        record = {"format": _EVALUATION_FORMAT, "version": _EVALUATION_VERSION, **evaluation}
        check_contained(folder, folder / _EVALUATIONS)
        write_json(folder / _EVALUATIONS / f"{name}.json", record, indent=None)


def read_evaluations(folder: Path) -> list[dict[str, Any]]:
    files = (folder / _EVALUATIONS).glob("*.json")
    records = [read_json(file, _EVALUATION_FORMAT, _EVALUATION_VERSION) for file in files]
    order = ("steps_trained", "environment", "max_loops", "seed")
    return sorted(records, key=lambda record: ([record[key] for key in order], str(record)))


def identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run's policy."""
    return {
        "data": record["data"]["fingerprint"][:16],
        "init": record["init"] and record["init"][:16],
        "env": record["environment"],
        **record["settings"],
    }


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """How the identities of two records differ, in words. Empty if they are the same run."""
    before, now = with_defaults(identity(stored)), with_defaults(identity(wanted))
    if _matches_environment(before["env"], now["env"], stored["version"]):
        before["env"] = now["env"]
    changed = [name for name in now if before.get(name) != now[name]]
    # These also change what is sized from them, which is not the difference to name.
    names = [name for name in ("init", "data", "method") if name in changed][:1] or changed
    return "; ".join(f"{name} was {before.get(name)} and is now {now[name]}" for name in names)


def _matches_environment(
    stored: Mapping[str, Any] | None, expected: Mapping[str, Any] | None, version: int
) -> bool:
    """Compares ids and keyword arguments. The other fields affect only the normalized score."""
    if not (stored and expected and is_same_environment(stored["id"], expected["id"])):
        return False
    if version == 1:  # it left out the data's keyword arguments if the user passed any
        return stored["kwargs"].items() <= expected["kwargs"].items()
    return stored["kwargs"] == expected["kwargs"]
