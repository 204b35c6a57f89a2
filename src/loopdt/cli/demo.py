"""Learn Key-to-Door from random play with a looped model, and draw the paths it takes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from loopdt.cli.output import note, show
from loopdt.specs.errors import InputError

_ENV = "loopdt/KeyToDoor-3x3-v0"
_EPISODES = 6000
_SETTINGS = {"blocks": 1, "loops": 2}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("loopdt-demo"),
        metavar="DIR",
        help="Where the data, the run and the picture go (default loopdt-demo).",
    )


def run(arguments: Namespace) -> None:
    import numpy as np

    from loopdt.acting.playing import play_policy
    from loopdt.cli.progress import fit_with_progress
    from loopdt.data.load import load_episodes
    from loopdt.files import require_vacant
    from loopdt.reports.paths import draw_paths
    from loopdt.runs.collecting import collect
    from loopdt.runs.train import Run

    data, folder, picture = (arguments.out / name for name in ("data", "run", "paths.png"))
    is_repeated = folder.exists()
    if not is_repeated:
        require_vacant(picture)
    note(f"Playing {_EPISODES:,} episodes of {_ENV} at random.")
    episodes = collect(_ENV, episodes=_EPISODES)
    if not data.exists():
        episodes.save(data)
    elif load_episodes(data).fingerprint != episodes.fingerprint:
        raise InputError(f"{data} holds other data. Choose another --out.")

    prepared = Run.prepare(episodes, settings=_SETTINGS, output_directory=folder)
    fit_with_progress(prepared, folder)
    policy, task = prepared.policy, prepared.task
    assert task and task.layouts and task.room_size  # noqa: PT018
    target, options = policy.choose_target(None), policy.actor_options()
    played = play_policy(policy, task, np.arange(task.layouts), target, options, record=True).played
    draw_paths(played, task.room_size, picture, replace=is_repeated)
    solved = f"{played.successes.sum():.0f}/{task.layouts}"
    lines = [
        f"Random play won {episodes.successes.sum()} of {_EPISODES:,} episodes.",
        f"The policy trained on that play solved {solved} layouts.",
        f"Its paths: {picture}",
        f"Evaluate it again with: loopdt evaluate {folder}",
    ]
    show({"out": str(arguments.out)}, "\n".join(lines), as_json=False)
