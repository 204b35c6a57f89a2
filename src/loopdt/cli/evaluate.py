"""Play a trained policy and score it."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from loopdt.cli import options
from loopdt.cli.output import note, show, working
from loopdt.specs.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_run_to_play(parser)
    add(
        "--episodes",
        type=int,
        metavar="N",
        help="Episodes per target. By default 100, or every layout of a task that lists them.",
    )
    add(
        "--target-return",
        type=options.target,
        nargs="+",
        action="extend",
        metavar="R",
        help="Returns to ask for, or auto for the best that is plausible at each step. By default, "
        "the best in the data.",
    )
    add(
        "--sweep",
        action="store_true",
        help="Ask for seven targets, from the data's worst return to past its best. `loopdt "
        "report RUN` then draws return against target.",
    )
    add("--video", metavar="FILE", help="Film an episode, as a new .mp4 or .gif file.")
    add(
        "--loops",
        type=options.depth,
        metavar="L",
        help="Times to apply the blocks, or auto to stop once the action stops changing. By "
        "default, as trained.",
    )
    add("--max-loops", type=int, metavar="L", help="The most for auto. By default, as trained.")
    add(
        "--sample",
        action=BooleanOptionalAction,
        help="Draw discrete actions; do not take the likeliest. By default, only in Atari.",
    )
    add("--seed", type=int, default=0, metavar="S", help="Fixes every episode (default 0).")
    options.add_device(parser)
    add("--cuda-graphs", action="store_true", help="Replay each decision as a CUDA graph.")
    options.add_env_kwargs(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from loopdt.acting.evaluation import evaluate
    from loopdt.files import check_contained
    from loopdt.policy.policy import Policy
    from loopdt.runs.record import add_evaluation
    from loopdt.training.hardware import choose_device

    if arguments.video:
        check_contained(Path(arguments.run), Path(arguments.video))
    policy = Policy.load(arguments.run).to(choose_device(arguments.device))
    if arguments.target_return is None and policy.takes_target and not arguments.sweep:
        source = "the best in the data" if policy.info.return_range else "as imported"
        note(f"Target return {policy.choose_target(None):.6g}, {source}.")
    with working():
        evaluation = evaluate(
            policy,
            arguments.env,
            episodes=arguments.episodes,
            target_return=arguments.target_return,
            sweep=arguments.sweep,
            video=arguments.video,
            loops=arguments.loops,
            max_loops=arguments.max_loops,
            sample=arguments.sample,
            seed=arguments.seed,
            env_kwargs=arguments.env_kwargs,
            cuda_graphs=arguments.cuda_graphs,
        )
    if arguments.video:
        note(f"Saved {arguments.video}")
    heading = evaluation.environment
    if evaluation.data_origin:
        heading += f" (data: {evaluation.data_origin})"
    if evaluation.clipped_rewards:
        heading += ", with targets in clipped rewards"
    if not all(result.census for result in evaluation.results):
        heading += ", with 95% intervals in brackets"
    show(evaluation.to_json(), f"{heading}\n{evaluation}", arguments.json)
    try:
        add_evaluation(Path(arguments.run), evaluation.to_json())
    except OSError as error:
        note(f"warning: These scores were not kept in the run: {error.strerror}.")
    except InputError as error:
        note(f"warning: These scores were not kept in the run: {error}")
