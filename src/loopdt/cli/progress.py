"""Shows a run while it trains."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from loopdt.cli.describe import describe_data
from loopdt.cli.output import note
from loopdt.runs.config import RunConfig
from loopdt.runs.train import Run
from loopdt.training.loop import Progress

_SHOWN = {
    "loss": "loss {:.4g}",
    "validation_loss": "held-out loss {:.4g}",
    "validation_accuracy": "held-out accuracy {:.1%}",
    "validation_next_state_loss": "next-state error {:.3g}",
    "rollout_return_mean": "return {:.5g}",
    "rollout_normalized_score": "score {:.1f}",
    "rollout_success_rate": "solved {:.0%}",
}


def fit_with_progress(run: Run, out: Path) -> tuple[Progress, dict[str, float]]:
    """Train under a progress bar. Also returns the latest value of each metric."""
    steps = run.config.training.steps
    latest: dict[str, float] = {}
    console = Console(stderr=True)
    bar = bars.Progress(
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}"),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=steps)

    def on_start(step: int) -> None:
        note(*_describe(run.description, run.config).split("\n"))
        if step:
            note("This run is complete." if step == steps else f"Resuming from step {step:,}.")
        bar.reset(task, completed=step)
        stack.enter_context(bar)

    def on_step(step: int, metrics: Mapping[str, float]) -> None:
        latest.update(metrics)
        bar.update(task, completed=step, description=_figures(latest, "loss"))
        if metrics and (metrics.keys() & _SHOWN.keys() != {"loss"} or step % 1000 == 0):
            note(f"step {step:,}: {_figures(metrics, *_SHOWN)}")

    with ExitStack() as stack:
        return run.fit(out, on_step, on_start), latest


def _figures(metrics: Mapping[str, float], *names: str) -> str:
    return ", ".join(_SHOWN[name].format(metrics[name]) for name in names if name in metrics)


def _describe(run: Mapping[str, Any], config: RunConfig) -> str:
    split = "{episodes:,} episodes"
    if run["data"]["successes"] is not None:
        split += " with {successes:,} successes"
    model = "{blocks} block(s) x {loops} loop(s), width {width}, context {context_length}"
    if config.model.receptive_field != config.model.context_length:
        model += f" (receptive field {config.model.receptive_field})"
    if config.method.method == "guided":
        model = f"guided, {model}"
    elif not config.transformer:
        model = "{method}, {hidden_layers} hidden layer(s) of {hidden_width}"
    target = f"{run['target_return']:.6g}, the best return of a complete episode, outliers aside"
    return "\n".join(
        [
            describe_data(run["data"]),
            f"training on  {split.format_map(run['split']['training'])}",
            f"held out     {split.format_map(run['split']['validation'])}",
            f"model        {model.format_map(run['settings'])}, {run['parameters']:,} parameters",
            f"target       {target if config.takes_target else 'none'}",
        ]
    )
