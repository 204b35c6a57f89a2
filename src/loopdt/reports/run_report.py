"""What one run's folder says, as a document."""

from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from loopdt.acting.results import format_target
from loopdt.reports import panels
from loopdt.reports.document import Block, Document, Picture, table
from loopdt.reports.estimates import Metric
from loopdt.reports.style import render
from loopdt.runs.record import read_evaluations, read_metrics, read_record

_ROLLOUTS = [
    Metric("rollout_success_rate", "Rollout success (%)", 100, ceiling=100),
    Metric("rollout_normalized_score", "Rollout normalised score"),
    Metric("rollout_return_mean", "Rollout return"),
]
REGENERATED_CAPTION = "This data is regenerated, so its scores do not compare with those on D4RL's"
_FIT = [
    Metric("loss", "Training loss"),
    Metric("validation_loss", "Held-out loss"),
    Metric("validation_accuracy", "Held-out accuracy (%)", 100),
    Metric("validation_return_loss", "Held-out loss of the return head"),
    Metric("validation_next_state_loss", "Held-out next-state error"),
]


def run_document(folder: Path) -> Document:
    record, lines = read_record(folder), read_metrics(folder)
    settings, last = record["settings"], lines[-1] if lines else {"step": 0, "train_seconds": 0}
    opening = (
        f"{record['parameters']:,} parameters, trained for {last['step']:,} of "
        f"{settings['steps']:,} steps in {last['train_seconds']:.1f} s. This is seed "
        f"{settings['seed']} alone, so it does not show how much seeds differ."
    )
    evaluations = read_evaluations(folder)
    sections: list[tuple[str, list[Block]]] = [
        ("", [opening]),
        ("Scores", [*_evaluations(evaluations), *_against_target(evaluations)]),
    ]
    if lines:
        series = {panels.Series("", 0): [lines]}
        drawn = [
            partial(panels.curves, title="", metric=metric, series=series)
            for metric in curve_metrics(lines)
        ]
        picture = Picture("curves", "The metrics that training logged.", render(drawn, 2, 3))
        sections.append(("Learning curves", [picture]))
    parts = {
        "All": record["data"],
        **{name.capitalize(): each for name, each in record["split"].items()},
    }
    counts = [
        {
            "Part": part,
            **{
                key.capitalize(): f"{each[key]:,}"
                for key in record["split"]["training"]
                if each[key] is not None
            },
        }
        for part, each in parts.items()
    ]
    shown = ", ".join(f"{name} = {value}" for name, value in settings.items())
    origin = f", {origin}" if (origin := record["data"].get("origin")) else ""
    data: list[Block] = [table(f"Fingerprint {record['data']['fingerprint'][:8]}{origin}", counts)]
    if rows := regenerated_rows(record["data"]):
        data.append(table(REGENERATED_CAPTION, rows))
    sections += [
        ("Data", data),
        ("Settings", [f"{shown}.", *describe_machines(record["sessions"])]),
    ]
    return Document(f"Run {folder.resolve().name}", sections)


def curve_metrics(lines: list[dict[str, float]]) -> list[Metric]:
    """What these lines can show, with the most telling figure of the rollouts first."""
    logged = {name for line in lines for name in line}
    rollouts = [metric for metric in _ROLLOUTS if metric.key in logged]
    return rollouts[:1] + [metric for metric in _FIT if metric.key in logged]


def regenerated_rows(data: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "Source": source,
            "Steps": f"{each['steps']:,}",
            "Episodes": f"{each['episodes']:,}",
            "Mean episode's score": f"{each['mean_score']:.1f}",
            "Best episode's score": f"{each['best_score']:.1f}",
        }
        for source, each in (data.get("beside_d4rl") or {}).items()
    ]


def describe_machines(machines: list[dict[str, Any]]) -> list[str]:
    described = {
        f"Trained on {each['device'].partition(':')[0]} in {each['precision']}, with "
        + ", ".join(f"{name} {version}" for name, version in each["versions"].items())
        + "."
        for each in machines
    }
    caution = ["These differ, which changes rounding and times."] if len(described) > 1 else []
    return sorted(described) + caution


def _evaluations(evaluations: list[dict[str, Any]]) -> list[Block]:
    rows = []
    for evaluation in evaluations:
        automatic = "auto, up to " if evaluation["loops"] == "auto" else ""
        steered = evaluation.get("takes_target", True)
        for result in evaluation["results"]:
            groups = {
                f"{name} {value}": scores
                for name, by_value in result.get("breakdown", {}).items()
                for value, scores in by_value.items()
            }
            played = {
                "Environment": evaluation["environment"],
                "Step": f"{evaluation['steps_trained']:,}",
                "Loops": f"{automatic}{evaluation['max_loops']}",
                "Actions": "sampled" if evaluation["sample"] else "",
                "Seed": str(evaluation["seed"]),
                "Target": format_target(result["target_return"]) if steered else "",
                "Group": "",
            }
            rows.append(played | _figures(result))
            rows += [{"Group": group} | _figures(scores) for group, scores in groups.items()]
    if not rows:
        return ["None yet. Each use of the evaluate command on this run adds its scores here."]
    return [table("Each evaluation so far. Brackets hold 95% intervals over episodes.", rows)]


def _against_target(evaluations: list[dict[str, Any]]) -> list[Block]:
    drawn = [
        partial(
            panels.against_target,
            title=f"Step {each['steps_trained']:,}, {each['environment']}",
            best=(each["data_return_range"] or [None])[-1],
            clipped=each.get("clipped_rewards", False),
            series={panels.Series("", 0): [sorted(results, key=itemgetter("target_return"))]},
        )
        for each in evaluations
        if len(results := [one for one in each["results"] if one["target_return"] != "auto"]) > 1
        and each.get("takes_target", True)
    ]
    caption = "Return against target, for each evaluation with several targets."
    return [Picture("against-target", caption, render(drawn, 2, 4))] if drawn else []


def _figures(scores: dict[str, Any]) -> dict[str, str]:
    def show(name: str, interval: str, style: str) -> str:
        bounds = ", ".join(format(bound, style) for bound in scores.get(interval, ()))
        return format(scores[name], style) + (bounds and f" [{bounds}]") if name in scores else ""

    return {
        "Episodes": f"{scores['episodes']:,}{' (every layout)' if scores['census'] else ''}",
        "Return": show("return_mean", "return_interval", ".4g"),
        "Normalised score": show("normalized_score", "normalized_interval", ".1f"),
        "Success": show("success_rate", "success_interval", ".1%"),
        "Loops a decision": show("loops_mean", "", ".2f"),
    }
