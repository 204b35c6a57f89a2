"""Write a policy as one ONNX file, or in Hugging Face's layout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from loopdt.cli import options
from loopdt.cli.output import show, working


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="A run's folder, or a policy file.")
    add("--format", choices=("onnx", "huggingface"), default="onnx", help="onnx by default.")
    add("--out", type=Path, required=True, metavar="PATH", help="A new file, or a new folder.")
    add("--loops", type=int, metavar="L", help="Times to apply the blocks. By default, as trained.")
    add(
        "--target-return",
        choices=("auto",),
        help="Let the ONNX file choose its own target at each step, and read no rewards.",
    )
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from loopdt.policy.exchange.exporting import export

    with working():
        chosen = {"loops": arguments.loops, "target_return": arguments.target_return}
        export(arguments.run, arguments.out, arguments.format, **chosen)
    record = {"path": str(arguments.out), "format": arguments.format}
    show(record, f"Saved {arguments.out}", arguments.json)
