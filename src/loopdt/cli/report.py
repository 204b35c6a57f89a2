"""Write an HTML page, Markdown tables and figures from a study's or a run's saved results."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from loopdt.cli import options
from loopdt.cli.output import show


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="A study's folder, or a run's.")
    add("--out", type=Path, metavar="FOLDER", help="Where to write. By default, DIR/report.")
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from loopdt.reports.report import report

    page = report(arguments.folder, arguments.out)
    show({"report": str(page)}, f"Saved {page}", arguments.json)
