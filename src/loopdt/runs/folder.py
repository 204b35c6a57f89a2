"""A run's folder: its record, checkpoint, policy and metrics."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from loopdt.files import PARTIAL, occupy, reading, write_json
from loopdt.policy.policy import POLICY_FILE, Policy
from loopdt.policy.tensor_file import read_tensors, write_tensors
from loopdt.runs.record import (
    FORMAT,
    METRICS_FILE,
    RECORD_FILE,
    VERSION,
    differences,
    has_weights,
    identity,
    read_record,
)
from loopdt.specs.errors import InputError
from loopdt.training.loop import Learner, Progress

CHECKPOINT_FILE = "checkpoint.safetensors"
_CHECKPOINT_FORMAT, _VERSION = "loopdt checkpoint", 1


class RunFolder:
    """The checkpoint is the truth. On resuming, the policy and the metrics are set back to it."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self.record = path, record

    def resume(self, learner: Learner, policy: Policy) -> Progress:
        progress, metrics_bytes = Progress(), 0
        checkpoint = self.path / CHECKPOINT_FILE
        if checkpoint.exists():
            with reading(checkpoint, "Restore it from a copy, or train into a new folder."):
                tensors, record = read_tensors(checkpoint, _CHECKPOINT_FORMAT, _VERSION)
                if record["identity"] != identity(self.record):
                    raise ValueError("it belongs to another run")
                learner.restore(tensors)
                progress, metrics_bytes = Progress(**record["progress"]), record["metrics_bytes"]
            self._save_policy(policy, progress)
        elif (self.path / POLICY_FILE).exists():
            raise InputError(
                f"{self.path} has a policy but no {CHECKPOINT_FILE} to resume from, and starting "
                "again would overwrite the policy. Train into a new folder."
            )
        with (self.path / METRICS_FILE).open("ab") as metrics:
            metrics.truncate(min(metrics_bytes, metrics.tell()))
        return progress

    def begin_session(self, session: Mapping[str, Any]) -> None:
        """Record what the next steps run on, which a resumed run may have changed."""
        self.record["sessions"].append(session)
        write_json(self.path / RECORD_FILE, self.record)

    def log(self, line: Mapping[str, Any]) -> None:
        path = self.path / METRICS_FILE
        size = path.stat().st_size
        try:
            with path.open("a", encoding="utf-8") as metrics:
                metrics.write(json.dumps(line) + "\n")
        except OSError as error:
            os.truncate(path, size)  # a full disk leaves no half line
            raise OSError(error.errno, error.strerror, str(path)) from error

    def save(self, learner: Learner, policy: Policy, progress: Progress) -> None:
        with (self.path / METRICS_FILE).open("ab") as metrics:
            os.fsync(metrics.fileno())
            metrics_bytes = metrics.tell()
        record = {
            "format": _CHECKPOINT_FORMAT,
            "version": _VERSION,
            "identity": identity(self.record),
            "progress": asdict(progress),
            "metrics_bytes": metrics_bytes,
        }
        write_tensors(self.path / CHECKPOINT_FILE, learner.state(), record)
        self._save_policy(policy, progress)

    def _save_policy(self, policy: Policy, progress: Progress) -> None:
        policy.info = replace(policy.info, steps_trained=progress.step)
        policy.save(self.path / POLICY_FILE)


@contextmanager
def open_run(path: Path, description: Mapping[str, Any]) -> Iterator[RunFolder]:
    """Start the described run at `path`, or reopen it if that is what `path` holds.

    An attempt that ended before its first checkpoint is replaced, whatever its settings were.
    """
    record = {"format": FORMAT, "version": VERSION, "id": secrets.token_hex(8)}
    record = json.loads(json.dumps({**record, **description, "sessions": []}))
    with occupy(path, RECORD_FILE, "run"):
        if has_weights(path):
            record = _matching_record(path, record)
        else:
            if (path / RECORD_FILE).exists():
                read_record(path)  # refuses another program's file of that name
            write_json(path / RECORD_FILE, record)
        for leftover in path.glob(PARTIAL):
            leftover.unlink()
        yield RunFolder(path, record)


def _matching_record(path: Path, wanted: Mapping[str, Any]) -> dict[str, Any]:
    record = read_record(path)
    with reading(path / RECORD_FILE):
        if changes := differences(record, wanted):
            raise InputError(
                f"{path} holds a run with other settings: {changes}. Repeat its settings to "
                "resume it, or train into a new folder."
            )
        return {key: record[key] for key in wanted}
