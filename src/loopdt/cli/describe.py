"""A data set's summary, as lines for a terminal."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopdt.cli.output import note
from loopdt.specs.escaping import escape_line

if TYPE_CHECKING:
    from loopdt.data.episodes import Episodes

_BAR = 40
_SHOWN = 8
_REPLAY = (
    "{steps:,} steps, {episodes:,} episodes, scores {mean_score:.1f} mean, {best_score:.1f} best"
)


def describe_data(summary: Mapping[str, Any], *, brief: bool = True) -> str:
    """The lines for a `summarize` record. In brief, they have no histogram and no outliers."""
    rows = [*_reading(summary["reading"], brief), *_contents(summary, brief)]
    if not brief:  # `train` reports them as warnings
        from loopdt.data.clipping import Outliers  # slow to import

        rows += [("outliers", str(Outliers(**fields))) for fields in summary["outliers"]]
    rows += [("problem", problem) for problem in summary["problems"]]
    # Names come from the file, and must not drive the terminal.
    lines = (f"{name:<13}{text}" for name, text in rows)
    return "\n".join(map(escape_line, lines))


def round_notes() -> Callable[[Episodes], None]:
    """A line on how far SAC has come, every ten rounds."""
    rounds = itertools.count(2)  # the first is random, and comes with no call

    def on_round(episodes: Episodes) -> None:
        if next(rounds) % 10 == 0:
            returns = episodes.returns
            note(
                f"SAC in {episodes.environment}: {episodes.steps:,} steps, mean return "
                f"{returns.mean():.5g}, lately {returns[-10:].mean():.5g}, best {returns.max():.5g}"
            )

    return on_round


def _reading(reading: Mapping[str, Any] | None, brief: bool) -> Iterator[tuple[str, str]]:
    if reading is None:
        return
    roles = [f"{role}: {_few(names)}" for role, names in reading["columns"].items()]
    if brief:
        yield "read", "; ".join(roles) or reading["format"]
    else:
        yield "format", reading["format"]
        yield from _under("read", roles)
    if reading["ignored"] or not brief:
        yield "ignored", _few(reading["ignored"], _SHOWN if brief else 100) or "nothing"
    yield from _under("how", reading["notes"])


def _contents(summary: Mapping[str, Any], brief: bool) -> Iterator[tuple[str, str]]:
    figures = {
        "episodes": "{episodes:,} ({terminated:,} terminated, {truncated:,} timed out, "
        "{unfinished:,} unfinished; {partial:,} are partial)",
        "steps": "{steps:,} ({length_min:,} to {length_max:,} per episode, mean {length_mean:.1f})",
        "return": "mean {return_mean:.6g}, from {return_min:.6g} to {return_max:.6g}",
    }
    yield from ((name, text.format_map(summary)) for name, text in figures.items())
    if summary["rewards_clipped"]:
        yield "", "of rewards clipped to at most 1 in size"
    if not brief:
        yield from _under("", _bars(summary["return_histogram"]))
    if summary["success_threshold"] is not None:
        yield "successes", "{successes:,} (return over {success_threshold:.6g})".format_map(summary)
    elif summary["successes"] is not None:
        yield "successes", "{successes:,} (reported by the environment)".format_map(summary)
    yield "observations", summary["observations"]
    actions = summary["actions"]
    if names := summary["action_names"]:
        actions += f": {_few(names)}"
    elif summary["actions_inferred"]:
        actions += " (inferred; --actions sets the kind)"
    yield "actions", actions
    yield "environment", summary["environment"] or "not recorded"
    if references := summary["reference_returns"]:
        yield "scores", "0 at a return of {:.6g}, and 100 at {:.6g}".format(*references)
    if summary["origin"]:
        yield "origin", summary["origin"]
    for name, each in (summary["beside_d4rl"] or {}).items():
        yield "", f"{name + ':':<23}{_REPLAY.format_map(each)}"


def _bars(histogram: Sequence[Mapping[str, Any]]) -> list[str]:
    labels = [
        f"{each['from']:.5g}" + (f" to {each['to']:.5g}" if each["to"] > each["from"] else "")
        for each in histogram
    ]
    counts = [each["episodes"] for each in histogram]
    label_width, count_width = max(map(len, labels)), len(f"{max(counts):,}")
    return [
        f"{label:>{label_width}}  {count:>{count_width},} "
        f"{'#' * math.ceil(_BAR * count / max(counts))}".rstrip()
        for label, count in zip(labels, counts, strict=True)
    ]


def _under(name: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    return ((name if index == 0 else "", text) for index, text in enumerate(texts))


def _few(names: Sequence[str], most: int = _SHOWN) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])}, ..., {names[-1]} ({len(names):,} in all)"
