"""Puts the saved figures of `speed.py` into the manual."""

import re
from contextlib import suppress
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
PEERS = "d3rlpy", "Hugging Face"


def duration(seconds):
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def time_of(name):
    def cell(row):
        memory = f", {row[f'{name} bytes'] / 1e6:,.0f} MB" if f"{name} bytes" in row else ""
        return duration(row[name]) + memory

    return cell


def fastest(row, suffix=""):
    return min(row[peer + suffix] for peer in PEERS if peer + suffix in row or peer == PEERS[0])


def gain_of(name):
    return lambda row: f"{time_of(name)(row)} (**{fastest(row) / row[name]:.1f}x**)"


def peer_in_bfloat16(row):
    seconds = fastest(row, " in bfloat16")
    return f"{duration(seconds)} ({seconds / row['loopdt']:.1f}x)"


def floor(row):
    return f"{duration(row['floor'])} ({row['floor'] / row['loopdt']:.0%})"


_OF_PEERS = {peer: time_of(peer) for peer in PEERS}
_AS_A_COMMAND = {"d3rlpy": time_of("d3rlpy"), "Whole command": time_of("command")}
COLUMNS = {
    "training": {
        "loopdt": gain_of("loopdt"),
        **_OF_PEERS,
        "Faster peer in bfloat16": peer_in_bfloat16,
        "loopdt in float32": gain_of("loopdt in float32"),
        "Floor": floor,
    },
    "evaluation": {"loopdt": gain_of("loopdt"), **_OF_PEERS, "Floor": floor},
    "decision": {"ONNX": gain_of("ONNX"), "Python": gain_of("loopdt"), **_OF_PEERS},
    "collection": {"loopdt": gain_of("loopdt"), **_AS_A_COMMAND},
    "reading": {"loopdt": gain_of("loopdt"), "Floor": floor, **_AS_A_COMMAND},
    "processes": {"Command": gain_of("command"), "API": gain_of("loopdt"), **_OF_PEERS},
}


def cells(row, columns):
    """By heading, without those for which nothing was timed."""
    filled = {}
    for heading, cell in columns.items():
        with suppress(KeyError):
            filled[heading] = cell(row)
    return filled


def page(saved):
    """The manual's page, with each section's table between its marks."""

    def table(match):
        rows = saved[match[1]]["rows"]
        rows = {title: cells(row, COLUMNS[match[1]]) for title, row in rows.items()}
        used = [name for name in COLUMNS[match[1]] if any(name in row for row in rows.values())]
        lines = [f"| | {' | '.join(used)} |", "|---" * (len(used) + 1) + "|"]
        for title, row in rows.items():
            lines.append(f"| {' | '.join([title, *(row.get(name, '') for name in used)])} |")
        return "\n".join([f"<!-- {match[1]} -->", "", *lines, "", "<!-- end -->"])

    marks = rf"<!-- ({'|'.join(saved)}) -->.*?<!-- end -->"
    return re.sub(marks, table, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)
