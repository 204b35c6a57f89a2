"""A study's folder. Its plan and its results are small, and are all that a report needs."""

import json
from pathlib import Path
from typing import Any, Self

from loopdt.files import read_json, reading, write_json
from loopdt.runs.record import VERSION as RUN_VERSION
from loopdt.studies.plan import Cell, Plan

STUDY_FILE = "study.json"
_FORMAT, _VERSION = "loopdt study", 1
_RESULT_FORMAT = "loopdt study result"  # a result has its run's version


class StudyFolder:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path / STUDY_FILE):
            return cls(path, Plan(read_json(path / STUDY_FILE, _FORMAT, _VERSION)["plan"]))

    def save_plan(self) -> None:
        record = {"format": _FORMAT, "version": _VERSION, "plan": self.plan.table}
        write_json(self.path / STUDY_FILE, record)

    def run_folder(self, cell: Cell) -> Path:
        return self.path.joinpath("runs", *cell.parts)

    def result_file(self, cell: Cell) -> Path:
        return self.path / "results" / f"{'_'.join(cell.parts)}.json"

    def result(self, cell: Cell) -> dict[str, Any] | None:
        """What a finished run measured."""
        file, remedy = self.result_file(cell), "Remove it, and repeat the study to write it again."
        return read_json(file, _RESULT_FORMAT, RUN_VERSION, remedy) if file.exists() else None

    def failure(self, cell: Cell) -> str | None:
        """Why the last attempt at a run failed, if it did."""
        file = self._failure_file(cell)
        with reading(file, "Remove it."):
            return json.loads(file.read_bytes())["error"] if file.exists() else None

    def save_result(self, cell: Cell, result: dict[str, Any]) -> None:
        self.clear_failure(cell)
        record = {"format": _RESULT_FORMAT, "cell": cell._asdict(), **result}
        write_json(self.result_file(cell), record, indent=None)

    def save_failure(self, cell: Cell, reason: str, traceback: str) -> None:
        record = {"cell": cell._asdict(), "error": reason, "traceback": traceback.splitlines()}
        write_json(self._failure_file(cell), record)

    def clear_failure(self, cell: Cell) -> None:
        self._failure_file(cell).unlink(missing_ok=True)

    def _failure_file(self, cell: Cell) -> Path:
        return self.path / "failures" / self.result_file(cell).name
