"""All terminal output, escaped. Results go to standard output, and the rest to standard error."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from loopdt.specs.escaping import escape_line


def note(*lines: str) -> None:
    """Prints each argument as exactly one line: a newline inside one is escaped."""
    print(*map(escape_line, lines), sep="\n", file=sys.stderr, flush=True)


def show(record: Mapping[str, Any], text: str, as_json: bool) -> None:
    """Prints a command's result: `record` as JSON, or `text`, which renders it in several lines."""
    if as_json:
        print(json.dumps(record, allow_nan=False))
        return
    # A newline that comes from one of the record's values is data, and not a line break.
    for value in sorted(_find_multiline_strings(record), key=len, reverse=True):
        text = text.replace(value, escape_line(value))
    print(*map(escape_line, text.split("\n")), sep="\n")


@contextmanager
def working() -> Iterator[None]:
    """Keeps what environments and libraries print out of the result."""
    with redirect_stdout(sys.stderr):
        yield


def download_notes() -> Callable[[int, int | None], None]:
    """A line for each tenth of a download, or for every 10 MB if its size is unknown."""
    shown = -1

    def on_download(done: int, total: int | None) -> None:
        nonlocal shown
        if (part := 10 * done // (total or 10**8)) != shown:
            size = f" of {total / 1e6:.1f}" if total else ""
            note(f"Downloaded {done / 1e6:.1f}{size} MB")
            shown = part

    return on_download


def _find_multiline_strings(value: object) -> Iterator[str]:
    if isinstance(value, str) and "\n" in value:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _find_multiline_strings(item)
