"""Train a policy on logged episodes, or resume a run."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from loopdt.cli import options
from loopdt.cli.output import show, working


def add_arguments(parser: ArgumentParser) -> None:
    from loopdt.runs.config import SETTINGS

    add = parser.add_argument
    parser.usage = "%(prog)s DATA --out RUN [options] [settings]"
    options.add_data(parser)
    add("--out", type=Path, required=True, metavar="RUN", help="A new folder, or a run to resume.")
    add("--env", help="The Gymnasium id to act in. By default, the one that the data records.")
    options.add_env_kwargs(parser)
    add("--preset", metavar="NAME", help="key-chain, looped-study, paper-atari or paper-gym.")
    add("--config", metavar="FILE.toml", help="Settings, as `name = value` lines.")
    add("--init", metavar="RUN", help="A run or a policy file to fine-tune.")
    options.add_json(parser)

    group = parser.add_argument_group("settings", "These override the recipe and --config.")
    for name, field in SETTINGS.items():
        # Values stay text here. They are converted and checked with those from every other source.
        form: dict[str, Any] = {"metavar": "X" if field.annotation is float else "N"}
        if field.annotation is bool:
            form = {"action": BooleanOptionalAction}
        elif field.annotation is str:
            form = {"metavar": "NAME"}
        elif get_origin(field.annotation) is Literal:
            form = {"choices": get_args(field.annotation)}
        elif get_origin(field.annotation) is tuple:
            form = {"choices": get_args(get_args(field.annotation)[0]), "nargs": "+"}
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=SUPPRESS, help=field.description, **form)


def run(arguments: Namespace) -> None:
    from loopdt.envs.task import find_step_limit

    with working():
        env_step_limit = find_step_limit(arguments.env, arguments.env_kwargs)
    episodes = options.load_data(arguments, env_step_limit)

    from loopdt.cli.progress import fit_with_progress
    from loopdt.runs.config import SETTINGS
    from loopdt.runs.train import Run

    settings = {name: value for name, value in vars(arguments).items() if name in SETTINGS}
    with working():
        prepared = Run.prepare(
            episodes,
            arguments.env,
            arguments.env_kwargs,
            arguments.preset,
            arguments.config,
            settings,
            arguments.init,
            shared=True,
            output_directory=arguments.out,
        )
        if not prepared.team.leads:
            prepared.fit(arguments.out)
            return
        progress, metrics = fit_with_progress(prepared, arguments.out)
    record = {
        **prepared.description,
        "run": str(arguments.out),
        "steps": progress.step,
        "train_seconds": progress.train_seconds,
        "metrics": metrics,
    }
    text = f"Trained {progress.step:,} steps in {progress.train_seconds:.1f} s: {arguments.out}"
    show(record, text, arguments.json)
