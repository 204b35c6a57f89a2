"""Runs a study to its end, from wherever it stopped."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from loopdt.data.episodes import Episodes
from loopdt.files import StrPath, occupy
from loopdt.specs.errors import InputError, require_extra
from loopdt.specs.settings import checked
from loopdt.studies.folder import STUDY_FILE, StudyFolder
from loopdt.studies.plan import Cell, Plan, find_study
from loopdt.studies.schedule import locate, schedule
from loopdt.studies.workers import Failure, Worker, local_workers, run_jobs


class StudyStatus(NamedTuple):
    runs: int
    finished: int
    failures: dict[Cell, str]


def study(
    plan: StrPath,
    out: StrPath,
    *,
    workers: int | None = None,
    device: str = "auto",
    ray: str | None = None,
    data: Mapping[str, StrPath] | None = None,
    on_change: Callable[[StudyStatus, Cell | None], None] | None = None,
    on_round: Callable[[Episodes], None] | None = None,
) -> StudyStatus:
    """Train and evaluate every run of a study that has no result in `out` yet.

    A run that fails is recorded, the others go on, and the next call tries it again.

    Args:
        plan: A built-in study's name, or a TOML file. `docs/studies.md` has the form.
        workers: Runs at a time, each on one thread. By default, one for each GPU or core.
        device: "auto", "cpu", "cuda" for every GPU, or "cuda:N".
        ray: The address of a Ray cluster to run on, or "auto" for the one that this machine is in.
        data: Logs or D4RL names to use in place of the study's own data sets, by their names.
        on_change: Called before the first run with None, and then with each run that ends.
        on_round: As for `collect`, while SAC makes a data set.
    """
    file = find_study(plan)
    # These are relative to the working folder, where the file's own are relative to the file.
    logs = {name: locate(str(path), Path.cwd()) for name, path in (data or {}).items()}
    folder = StudyFolder(Path(out).absolute(), Plan.read(file).with_logs(logs))
    workers = checked(Annotated[int, Field(ge=1, le=1024)] | None, workers, "workers")
    notify = on_change or (lambda status, cell: None)
    with _hire(device, workers, ray) as hired, occupy(folder.path, STUDY_FILE, "study"):
        if (folder.path / STUDY_FILE).exists():
            _refuse_another_study(StudyFolder.read(folder.path), folder)
        else:
            folder.save_plan()  # marks the folder as a study's before any data is put in it
        jobs = schedule(folder, file.parent, on_round)
        folder.save_plan()
        finished = set(folder.plan.cells()) - {job.cell for job in jobs}
        for cell in finished:
            folder.clear_failure(cell)  # what it failed at is no longer asked for
        status = StudyStatus(len(finished) + len(jobs), len(finished), {})
        notify(status, None)
        with closing(run_jobs(jobs, hired)) as outcomes:
            for job, outcome in outcomes:
                if isinstance(outcome, Failure):
                    folder.save_failure(job.cell, *outcome)
                    failures = {**status.failures, job.cell: outcome.reason}
                    status = status._replace(failures=failures)
                else:
                    folder.save_result(job.cell, outcome)
                    status = status._replace(finished=status.finished + 1)
                notify(status, job.cell)
    return status


def _hire(
    device: str, count: int | None, address: str | None
) -> AbstractContextManager[Sequence[Worker]]:
    if address is None:
        return local_workers(device, count)
    require_extra("ray", "A study on a cluster")
    from loopdt.studies.cluster import cluster_workers

    return cluster_workers(address, device, count)


def _refuse_another_study(stored: StudyFolder, wanted: StudyFolder) -> None:
    """A study may change. One with another title and other runs would hide the results there."""
    finished = {file for file in map(stored.result_file, stored.plan.cells()) if file.exists()}
    shares_none = finished.isdisjoint(map(wanted.result_file, wanted.plan.cells()))
    if finished and shares_none and stored.plan.title != wanted.plan.title:
        raise InputError(
            f"{stored.path} holds the results of another study, {stored.plan.title!r}. Use a new "
            "folder."
        )
