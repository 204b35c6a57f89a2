"""Find where a policy fails, and what each of its loops does."""

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from loopdt.cli import options
from loopdt.cli.output import note, show, working


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_run_to_play(parser)
    add("--out", type=Path, metavar="DIR", help="A new folder. By default, RUN/probe-N.")
    add("--against", metavar="RUN", help="Another run, to find where it first acts otherwise.")
    add(
        "--episodes",
        type=int,
        metavar="N",
        help="By default every layout of a task that lists them, 200 of Key-Chain, or else 10.",
    )
    add("--target-return", type=float, metavar="R", help="By default, the best in the data.")
    add("--loops", type=int, metavar="L", help="Loops to play with. By default, as trained.")
    add("--max-loops", type=int, metavar="L", help="Loops to examine. By default, 3 x --loops.")
    add("--seed", type=int, default=0, metavar="S", help="Fixes every episode (default 0).")
    options.add_device(parser)
    options.add_env_kwargs(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from loopdt.files import check_contained, require_vacant
    from loopdt.policy.policy import Policy
    from loopdt.probes.probe import probe
    from loopdt.reports.probe_report import save_probe
    from loopdt.training.hardware import choose_device

    out = arguments.out or _find_unused_directory(Path(arguments.run))
    check_contained(Path(arguments.run), out)
    require_vacant(out)
    policy = Policy.load(arguments.run).to(choose_device(arguments.device))
    names = ("against", "episodes", "target_return", "loops", "max_loops", "seed", "env_kwargs")
    with working():
        findings = probe(policy, arguments.env, **{name: vars(arguments)[name] for name in names})
    save_probe(findings, out)
    show({**findings.to_json(), "out": str(out)}, str(findings), arguments.json)
    note(f"Saved {out}")


def _find_unused_directory(run: Path) -> Path:
    parent = run if run.is_dir() else run.parent
    candidates = (parent / f"probe-{number}" for number in count(1))
    return next(path for path in candidates if not path.exists(follow_symlinks=False))
