"""A report's contents, and how they are written as HTML, Markdown and PNG files."""

import base64
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from loopdt.files import atomic, digest, is_vacant
from loopdt.specs.errors import InputError
from loopdt.specs.escaping import escape_line

HTML_FILE, MARKDOWN_FILE = "report.html", "report.md"

_SIGNATURE = '<meta name="generator" content="loopdt">'
_SOURCE_TAG = re.compile(r'<meta name="loopdt-source" content="(\w+)">')
# Whatever could open a link, a tag, an entity, emphasis, code, mathematics or a table's next cell.
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*_<>&|~$#!]|\](?=[(\[:])|^[-+=]\B|(?<=^\d)[.)](?= )|(?<=\w):(?=//)|(?<=www)\."
)


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        """In aligned columns, for a terminal."""
        lines = [[*map(escape_line, row)] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        cells = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
        return "\n".join([escape_line(self.caption), *cells])


@dataclass(frozen=True)
class Picture:
    name: str
    """Of its file, without the suffix. It must be safe in a path."""
    caption: str
    png: bytes = field(repr=False)


Block = str | Table | Picture


@dataclass(frozen=True)
class Document:
    title: str
    sections: list[tuple[str, list[Block]]]
    """Each has a heading, which may be empty."""

    def write(self, directory: Path, source: Path) -> None:
        """Writes into a vacant `directory`, or replaces an earlier report of `source` in it."""
        source_id = _compute_source_id(source, directory)
        replace = _read_source_id(directory) == source_id
        if not (replace or is_vacant(directory)):
            raise InputError(
                f"{directory} already exists and is not an earlier report of {source}. Choose "
                "another --out, or remove it first."
            )
        # The page goes first, since it records the source.
        html, markdown = self._html(source_id), self._markdown()
        files = {HTML_FILE: html.encode(), MARKDOWN_FILE: markdown.encode()}
        for _, blocks in self.sections:
            files |= {f"{each.name}.png": each.png for each in blocks if isinstance(each, Picture)}
        for name, content in files.items():
            with atomic(directory / name, replace=replace) as partial:
                partial.write_bytes(content)

    def _html(self, source_id: str) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("loopdt.reports", "."),
            autoescape=True,
            finalize=_to_display_line,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        template = environment.get_template("page.html")
        return template.render(vars(self), source_id=source_id)

    def _markdown(self) -> str:
        parts = [f"# {_escape(self.title)}"]
        for heading, blocks in self.sections:
            parts += [f"## {_escape(heading)}"] if heading else []
            parts += [part for block in blocks for part in _markdown_parts(block)]
        return "\n\n".join(parts) + "\n"


def table(caption: str, rows: list[dict[str, str]]) -> Table:
    """From rows of cells by heading. A column with nothing in it is left out."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    header = [name for name in header if any(row.get(name) for row in rows)]
    return Table(caption, header, [[row.get(name, "") for name in header] for row in rows])


def _compute_source_id(source: Path, directory: Path) -> str:
    """Hashes the relative path, so the id survives moving both and discloses no local path."""
    source, directory = source.resolve(), directory.resolve()
    relative = os.path.relpath(source, directory) if source.drive == directory.drive else source
    return digest({}, Path(relative).parts)[:16]


def _read_source_id(directory: Path) -> str | None:
    """Returns the source id of the report in `directory`, or None if it holds no report."""
    page = directory / HTML_FILE
    html = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    if _SIGNATURE not in html:
        return None
    # A page from a release that recorded no source belongs to the directory that contains it.
    tag = _SOURCE_TAG.search(html)
    return tag[1] if tag else _compute_source_id(directory.resolve().parent, directory)


def _markdown_parts(block: Block) -> Iterator[str]:
    if isinstance(block, str):
        yield _escape(block)
        return
    if isinstance(block, Picture):
        yield f"![]({block.name}.png)"
    yield _escape(block.caption)
    if isinstance(block, Table):
        header, *rows = ([*map(_escape, row)] for row in (block.header, *block.rows))
        yield "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _to_display_line(text))


def _to_display_line(text: str) -> str:
    """Collapses whitespace, as a browser does, and escapes the other control characters."""
    return escape_line(" ".join(text.split()))
