"""What a study's results say, as a document."""

from functools import partial
from typing import Any

from loopdt.reports import panels
from loopdt.reports.comparison import Comparison, Result
from loopdt.reports.document import Block, Document, Picture, Table, table
from loopdt.reports.estimates import Estimate, Metric
from loopdt.reports.run_report import (
    REGENERATED_CAPTION,
    curve_metrics,
    describe_machines,
    regenerated_rows,
)
from loopdt.reports.scores import Scores, evaluation_blocks, panel_height
from loopdt.reports.style import GOOD, Panel, label, render
from loopdt.studies.folder import StudyFolder

_METHOD = (
    "Every run is scored at its last step. Brackets hold 95% Student t intervals across seeds, and "
    "differences are paired by seed. Where all seeds tie there is no interval: a tie among a few "
    "seeds does not show that every seed would agree. All of a task's layouts, played without "
    "sampling, are a census and so are exact for each seed."
)
_SECONDS = Metric("train_seconds", "Training seconds")
_HELD_OUT = [
    Metric("accuracy", "Held-out accuracy (%)", 100),
    Metric("success_accuracy", "Accuracy on held-out successes (%)", 100),
    Metric("loss", "Held-out loss", style=".4g"),
]


def study_document(folder: StudyFolder) -> Document:
    plan, comparisons = folder.plan, Comparison.all_in(folder)
    opening: list[Block] = [plan.description] if plan.description else []
    sections = [("", [*opening, *_progress(folder, comparisons), _METHOD])]
    for name in plan.evaluations:
        if scores := Scores.all_in(comparisons, name):
            sections.append((f"Scores: {name}", evaluation_blocks(scores)))
    if comparisons:
        sections += [
            ("Parameters and training time", [*map(_cost, comparisons)]),
            ("Held-out episodes", _held_out(comparisons)),
            ("Learning curves", [_curves(comparisons)]),
            ("Data", _data(comparisons)),
            ("Settings", _settings(comparisons)),
        ]
    return Document(plan.title, sections)


def _progress(folder: StudyFolder, comparisons: list[Comparison]) -> list[Block]:
    cells = list(folder.plan.cells())
    finished = {
        (each.name, arm, seed)
        for each in comparisons
        for arm, by_seed in each.results.items()
        for seed in by_seed
    }
    blocks: list[Block] = [f"{len(finished)} of {len(cells)} runs are finished."]
    unfinished = [
        {"Run": str(cell), "State": f"Failed: {failure}" if failure else "Not finished"}
        for cell in cells
        if (failure := folder.failure(cell)) or cell not in finished
    ]
    if unfinished:
        blocks.append(table("Runs whose figures are missing below", unfinished))
    cautions = {text for each in comparisons for run in each.runs() for text in run["warnings"]}
    for each in comparisons:
        for seed in each.seeds:
            settings = {
                arm: own[seed]["settings"] for arm, own in each.results.items() if seed in own
            }
            cautions.update(folder.plan.confounds(each.name, settings))
    return blocks + [f"Warning: {text}" for text in sorted(cautions)]


def _cost(comparison: Comparison) -> Table:
    rows = [
        {"Arm": arm, "Parameters": comparison.parameters(arm), **comparison.row(arm, (), _SECONDS)}
        for arm in comparison.results
    ]
    return table(f"{comparison.name}: seconds in updates, beside any other work", rows)


def held_out_tables(comparison: Comparison) -> list[Table]:
    return [
        table(
            f"{comparison.name}: {metric.label.lower()}",
            [comparison.row(arm, ("held_out",), metric) for arm in comparison.results],
        )
        for metric in _held_out_metrics(comparison)
    ]


def _held_out_metrics(comparison: Comparison) -> list[Metric]:
    return [metric for metric in _HELD_OUT if metric.key in comparison.entries(("held_out",))]


def _held_out(comparisons: list[Comparison]) -> list[Block]:
    drawn: list[Panel] = []
    for each in comparisons:
        for metric in _held_out_metrics(each)[:2]:
            dots = [
                panels.Row(label(arm), each.series(arm).color, estimate)
                for arm in each.results
                if (estimate := each.estimate(arm, ("held_out",), metric))
            ]
            drawn.append(partial(panels.dots, title=each.name, metric=metric, rows=dots))
    if not drawn:
        return ["No episodes were held out."]
    height = panel_height(max(len(each.results) for each in comparisons))
    caption = "Agreement with the logged actions of held-out episodes. Dots are seeds."
    picture = Picture("held-out", caption, render(drawn, 2, 0.8 * height))
    return [picture, *(own for each in comparisons for own in held_out_tables(each))]


def _curves(comparisons: list[Comparison]) -> Picture:
    drawn: list[Panel] = []
    for each in comparisons:
        series = {
            each.series(arm): [run["curve"] for run in by_seed.values()]
            for arm, by_seed in each.results.items()
        }
        metrics = curve_metrics([line for run in each.runs() for line in run["curve"]])
        if len({run["settings"].get("method", "dt") for run in each.runs()}) > 1:
            metrics = [one for one in metrics if one.key != "loss"]  # each method has its own
        drawn += [
            partial(panels.curves, title=each.name, metric=metric, series=series)
            for metric in metrics[:2]
        ]
    caption = "One line for each run. Rollouts start from other seeds than the evaluations."
    return Picture("curves", caption, render(drawn, 2))


def _data(comparisons: list[Comparison]) -> list[Block]:
    rows, dots = [], []
    for each in comparisons:
        runs = {seed: run for by_seed in each.results.values() for seed, run in by_seed.items()}
        # One data set is one measurement, however many seeds train on it.
        is_per_seed = each.source.seed == "run"
        distinct = {seed * is_per_seed: run["data"] for seed, run in runs.items()}.values()
        published = each.source.published_successes
        counts = [one["successes"] for one in distinct if one["successes"] is not None]
        splits = [run["split"]["validation"]["successes"] for run in runs.values()]
        rows.append(
            {
                "Data": each.name,
                "Origin": "; ".join(dict.fromkeys(one.get("origin") or "" for one in distinct)),
                **{
                    name.capitalize(): "; ".join(
                        dict.fromkeys(f"{one[name]:,}" for one in distinct)
                    )
                    for name in ("episodes", "steps")
                },
                "Successes": "; ".join(f"{count:,}" for count in counts),
                "Published": "" if published is None else f"{published:,}",
                "Held-out successes, by seed": "; ".join(
                    f"{count:,}" for count in splits if count is not None
                ),
                "Fingerprint": "; ".join(one["fingerprint"][:8] for one in distinct),
            }
        )
        if counts:
            dots.append(
                panels.Row(label(each.name), GOOD, Estimate(dict(enumerate(counts))), published)
            )
    tables: list[Block] = [table("Data sets", rows), *_beside_d4rl(comparisons)]
    if not dots:
        return tables
    metric = Metric("successes", "Successful episodes", style=",.0f")
    panel = partial(panels.dots, title="", metric=metric, rows=dots)
    caption = "The episodes that each dataset counted as successes."
    png = render([panel], 1, panel_height(len(dots)))
    return [*tables, Picture("data", caption, png)]


def _beside_d4rl(comparisons: list[Comparison]) -> list[Table]:
    rows = [
        {"Data": each.name, **row}
        for each in comparisons
        for row in regenerated_rows(each.runs()[0]["data"])
    ]
    return [table(REGENERATED_CAPTION, rows)] if rows else []


def _settings(comparisons: list[Comparison]) -> list[Block]:
    runs: dict[str, list[Result]] = {}
    for each in comparisons:
        for arm, by_seed in each.results.items():
            runs.setdefault(arm, []).extend(by_seed.values())
    everything = [run for own in runs.values() for run in own]
    names = {name: None for run in everything for name in run["settings"] if name != "seed"}

    def values(name: str, chosen: list[Result]) -> list[Any]:
        """A method that does not read a setting has no say in it."""
        own = (run["settings"][name] for run in chosen if name in run["settings"])
        return list(dict.fromkeys(f"{one:.6g}" if type(one) is float else str(one) for one in own))

    varied = [name for name in names if len(values(name, everything)) > 1]
    rows = [
        {"Arm": arm, **{name: " or ".join(values(name, own)) for name in varied}}
        for arm, own in runs.items()
    ]
    shared = [f"{name} = {values(name, everything)[0]}" for name in names if name not in varied]
    return [
        *([table("Settings that differ between runs", rows)] if varied else []),
        f"Shared by all runs that read them: {', '.join(shared)}.",
        *describe_machines([machine for run in everything for machine in run["machines"]]),
    ]
