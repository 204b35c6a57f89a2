"""Options that several commands take."""

import csv
import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from loopdt.cli.output import download_notes

if TYPE_CHECKING:
    from loopdt.data.episodes import Episodes


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")


def add_run_to_play(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder, or a policy file.")
    parser.add_argument("--env", help="A Gymnasium id. By default, the run's.")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N.")


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="A log (CSV, JSON Lines, Parquet, HDF5, NPZ or pickle), a folder from collect, a "
        "Minari data set's folder or id, a game's folder of DQN Replay, or a D4RL name such as "
        "hopper-medium-replay-v2.",
    )
    add = parser.add_argument_group("reading", "For what a log does not make clear.").add_argument
    add(
        "--column",
        type=pair("ROLE=NAMES, such as reward=score"),
        action="append",
        default=[],
        metavar="ROLE=NAMES",
        help="Name a role's columns, as in observation=x,y or reward=score, or leave it out, as in "
        "step=. Roles: observation, action, reward, cost (negated), return_to_go, "
        "next_observation, terminated, truncated, done, not_done, start, episode, stream, step, "
        "row_index, splits, lengths.",
    )
    add(
        "--actions",
        choices=("discrete", "continuous", "multi-binary"),
        help="By default integers are discrete, one-hot vectors are one categorical action, and "
        "other numbers are continuous.",
    )
    add(
        "--observations",
        choices=("discrete", "continuous"),
        help="By default they are quantities, unless the environment says otherwise.",
    )
    add("--action-names", nargs="+", default=(), metavar="NAME", help="Of actions 0, 1, and so on.")
    add("--step-limit", type=int, metavar="N", help="Cut episodes after N steps.")
    add("--num-envs", type=int, metavar="N", help="The rows alternate among N environments.")
    add(
        "--extra-rows",
        choices=("none", "initial", "final", "late-reward", "autoreset"),
        help="Which row of each episode is not a step: the first, with only the initial "
        "observation; the last, with only the final one; the last, with rewards logged one row "
        "late; or a vector environment's autoreset step.",
    )
    add(
        "--observation-timing",
        choices=("before-action", "after-action"),
        help="Whether a row holds the observation that its action was chosen from, or led to.",
    )
    add("--decimal", choices=("point", "comma"), help="The decimal mark of a CSV file.")
    add("--sample-share", type=float, metavar="F", help="Of DQN Replay's rows (default 0.01).")


def load_data(arguments: Namespace, env_step_limit: int | None = None) -> Episodes:
    from loopdt.data.load import load_episodes

    columns: dict[str, list[str]] = {}
    for role, names in arguments.column:
        columns.setdefault(role, []).extend(next(csv.reader([names])))
    return load_episodes(
        arguments.data,
        columns=columns,
        actions=arguments.actions,
        observations=arguments.observations,
        action_names=arguments.action_names,
        step_limit=arguments.step_limit,
        env_step_limit=env_step_limit,
        observation_timing=arguments.observation_timing,
        num_envs=arguments.num_envs,
        extra_rows=arguments.extra_rows,
        decimal=arguments.decimal,
        sample_share=arguments.sample_share,
        on_download=download_notes(),
    )


def add_env_kwargs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        type=json_object,
        metavar="JSON",
        help="""Keyword arguments for the environment, such as '{"phase_length": 12}'.""",
    )


def depth(text: str) -> int | str:
    if not (text == "auto" or text.isdecimal()):
        raise ArgumentTypeError(f"must be a whole number or auto, not {text!r}")
    return text if text == "auto" else int(text)


def target(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"must be a number or auto, not {text!r}") from None


def pair(form: str) -> Callable[[str], tuple[str, str]]:
    """Splits an argument at its first equals sign."""

    def split(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=")
        if not equals:
            raise ArgumentTypeError(f"must be {form}")
        return name, value

    return split


def json_object(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError("must be a JSON object")
    return value
