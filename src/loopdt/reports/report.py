"""Writes the report of a study or of a single run."""

from pathlib import Path

from loopdt.files import StrPath, check_contained, reading
from loopdt.reports.document import HTML_FILE
from loopdt.reports.run_report import run_document
from loopdt.reports.study_report import study_document
from loopdt.runs.record import RECORD_FILE
from loopdt.specs.errors import InputError
from loopdt.studies.folder import STUDY_FILE, StudyFolder

_DEFAULT_DIRECTORY = "report"


def report(folder: StrPath, out: StrPath | None = None) -> Path:
    """Write an HTML page, Markdown tables and PNG figures, and return the page's path.

    Args:
        folder: A study's or a run's. Only its saved results are read.
        out: A new directory, or that of an earlier report of `folder`. By default, `report`
            inside `folder`.
    """
    folder = Path(folder)
    out = folder / _DEFAULT_DIRECTORY if out is None else Path(out)
    check_contained(folder, out)
    _check_not_reserved(out, folder)
    with reading(folder):
        if (folder / STUDY_FILE).is_file():
            document = study_document(StudyFolder.read(folder))
        elif (folder / RECORD_FILE).is_file():
            document = run_document(folder)
        else:
            raise InputError(
                f"{folder} has no {STUDY_FILE} or {RECORD_FILE}. Give the --out folder of a study "
                "or of a training run."
            )
    document.write(out, source=folder)
    return out / HTML_FILE


def _check_not_reserved(out: Path, source: Path) -> None:
    """Refuses the default report directory of another run or study, even if it is still absent."""
    resolved = out.resolve()
    owner = resolved.parent
    has_record = any((owner / name).is_file() for name in (STUDY_FILE, RECORD_FILE))
    if resolved.name == _DEFAULT_DIRECTORY and has_record and owner != source.resolve():
        raise InputError(
            f"--out {out} is the report directory of {owner}, not of {source}. Choose another "
            "directory."
        )
