"""Parses the command line, and turns errors into a message and a status."""

import argparse
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from loopdt.cli import (
    collect,
    demo,
    evaluate,
    export,
    import_,
    inspect,
    probe,
    report,
    study,
    train,
)
from loopdt.cli.output import note
from loopdt.specs.errors import LoopdtError
from loopdt.specs.version import __version__

# Each imports its work only when it runs, so that `--help` and usage errors answer at once.
_COMMANDS = {
    "demo": demo,
    "collect": collect,
    "inspect": inspect,
    "train": train,
    "evaluate": evaluate,
    "probe": probe,
    "study": study,
    "report": report,
    "import": import_,
    "export": export,
}
_ENCLOSING_COLOR = re.compile(r"^\x1b\[\d+m|\x1b\[0m$")  # Gymnasium colors its warnings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(
        prog="loopdt", description="Train and evaluate stacked and looped Decision Transformers."
    )
    parser.add_argument("--version", action="version", version=f"loopdt {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        text = command.__doc__
        own = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in argv:  # some options are slow to import
            command.add_arguments(own)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        subparsers.choices[arguments.command].error(f"unknown arguments: {' '.join(unknown)}")

    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _COMMANDS[arguments.command].run(arguments)
        except LoopdtError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        except MemoryError:
            _fail("Out of memory. Use less data, or a smaller model or batch.")
        except KeyboardInterrupt:
            note("Interrupted. Repeating the command continues a run from its last checkpoint.")
            sys.exit(130)
        except Exception:
            sys.excepthook = _show_traceback  # its message can hold a name from a file
            raise


def _fail(message: str) -> NoReturn:
    note(f"error: {message}")
    sys.exit(2)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    note(f"warning: {_ENCLOSING_COLOR.sub('', str(message))}")


def _show_traceback(kind: type[BaseException], error: BaseException, _: object) -> None:
    note(*"".join(traceback.format_exception(error)).rstrip().split("\n"))
