"""Train and evaluate data sets x arms x seeds side by side, or resume such a study."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from loopdt.cli import options
from loopdt.cli.describe import round_notes
from loopdt.cli.output import note, show, working


def add_arguments(parser: ArgumentParser) -> None:
    from loopdt.studies.plan import BUILT_IN

    add = parser.add_argument
    add("plan", metavar="NAME|FILE.toml", help=f"Your own study, or one of: {', '.join(BUILT_IN)}.")
    add("--out", type=Path, required=True, metavar="DIR", help="A new folder, or one to resume.")
    add("--workers", type=int, metavar="N", help="Runs at a time. By default, one per GPU or core.")
    add(
        "--data",
        type=options.pair("NAME=DATA, such as Hopper=hopper-medium-replay-v2"),
        action="append",
        default=[],
        metavar="NAME=DATA",
        help="Use a log or a D4RL name in place of one of the study's data sets.",
    )
    add(
        "--ray",
        metavar="ADDRESS",
        help="Run on a Ray cluster: ray://HOST:10001, or on one of its machines, auto.",
    )
    options.add_device(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from loopdt.studies.plan import Cell
    from loopdt.studies.study import StudyStatus, study

    def on_change(status: StudyStatus, cell: Cell | None) -> None:
        if cell is None:
            note(f"{status.finished} of {status.runs} runs have their result.")
        elif cell in status.failures:
            note(f"failed: {cell}: {status.failures[cell]}")
        else:
            note(f"{status.finished}/{status.runs} {cell}")

    with working():
        status = study(
            arguments.plan,
            arguments.out,
            workers=arguments.workers,
            device=arguments.device,
            ray=arguments.ray,
            data=dict(arguments.data),
            on_change=on_change,
            on_round=round_notes(),
        )

    from loopdt.reports.comparison import Comparison
    from loopdt.reports.report import report
    from loopdt.reports.scores import Scores
    from loopdt.reports.study_report import held_out_tables
    from loopdt.studies.folder import StudyFolder

    folder, page = StudyFolder.read(arguments.out), report(arguments.out)
    comparisons = Comparison.all_in(folder)
    scores = [each for name in folder.plan.evaluations for each in Scores.all_in(comparisons, name)]
    failures = [{**cell._asdict(), "error": error} for cell, error in status.failures.items()]
    record = {**status._asdict(), "failures": failures, "report": str(page)}
    record["scores"] = [entry for each in scores for entry in each.to_json()]
    tables = [each.sweep_table() if each.swept else each.summary() for each in scores]
    tables = tables or [table for each in comparisons for table in held_out_tables(each)]
    text = "\n\n".join([*map(str, tables), f"Report: {page}"])
    show(record, text, arguments.json)
    if failures:
        note(f"{len(failures)} of {status.runs} runs failed. Repeat the command to try them again.")
        sys.exit(1)
