"""What `speed.py` times. Each section yields its rows, as a title and seconds by name."""

import shutil
import statistics
import sys
from functools import partial
from itertools import count
from pathlib import Path

from race import PEERS, WITH_PEERS, measure, race

CHEETAH, PONG = "HalfCheetah-v5", "ALE/Pong-v5"
MILLION, SQUARE = 1_000_000, 1024
LOOPDT = sys.executable, "-m", "loopdt"

GYM = {"blocks": 3, "heads": 1, "width": 128, "context_length": 20, "batch_size": 64}
DEFAULT = {"sizes": GYM | {"context_length": 10, "batch_size": 32}}
ATARI = {
    "preset": "paper-atari",
    "sizes": GYM | {"blocks": 6, "heads": 8, "context_length": 30, "batch_size": 128},
}


def gym(**changes):
    return {"preset": "paper-gym", "sizes": GYM | changes}


LOOPED, LONG, WIDE = gym(blocks=1, loops=3), gym(context_length=200), gym(width=1280)
SMALL = gym(width=64, context_length=5, batch_size=16)


def for_peers(model):
    """They have no loops, so they stack as many blocks."""
    options = {name: model[name] for name in model.keys() - {"preset"}}
    if sizes := model.get("sizes"):
        options["sizes"] = sizes | {"blocks": sizes["blocks"] * sizes.get("loops", 1)}
    return options


def steps_file(bench, steps, **kind):
    path = bench.folder / f"{steps}-{'-'.join(kind)}.npz"
    if not path.exists():
        bench.logs.result("steps", path=path, steps=steps, **kind)
    return path


def floor(bench, work, precision, scale=1, **options):
    """A runner that gives the time of a work's products alone, at the rate of a large one."""
    share = scale * bench.own.result("operations", of=work, **options) / (2 * SQUARE**3)
    product = bench.own.work("product", size=SQUARE, precision=precision)
    return lambda repeat: ([share * statistics.median(product(25)[0])], None)


def training(bench):
    usual, pong = {"steps": 100_000}, {"steps": 20_000, "env": PONG}
    rows = {
        "`paper-gym`": (gym(), usual, 12, 5),
        "One block looped 3 times, against 3 blocks": (LOOPED, usual, 4, 5),
        "Default recipe": (DEFAULT, usual, 4, 10),
        "Width 64, context 5, batch 16": (SMALL, usual, 4, 25),
        "Ten times the data": (gym(), {"steps": MILLION}, 4, 5),
        "Ten times the context": (LONG, usual, 2, 1),
        "Ten times the width": (WIDE, usual, 2, 1),
        "Discrete actions": (gym(), usual | {"discrete": True}, 4, 5),
        "`guided`, against TACR": (DEFAULT | {"method": "guided"}, usual, 4, 10),
        "Pong, default recipe": (DEFAULT, pong, 4, 4),
        "Pong, `paper-atari`": (ATARI, pong, 2, 1),
        **{
            f"`{method}`": ({"method": method}, usual, 4, 15)
            for method in ("bc", "sac", "cql", "bear", "iql")
        },
    }
    for title, (model, log, rounds, repeat) in bench.chosen(rows):
        model = model | {"data": steps_file(bench, **log)}
        runners = {"loopdt": bench.own.work("training", **model)}
        peers = bench.peers(plain=log.keys() == {"steps"} and "method" not in model)
        runners |= {name: side.work("training", **for_peers(model)) for name, side in peers.items()}
        if bench.bfloat16:
            runners["loopdt in float32"] = bench.own.work("training", **model, precision="float32")
            for name, side in peers.items():
                reduced = side.work("training", **for_peers(model), bfloat16=True)
                runners[f"{name} in bfloat16"] = reduced
        precision = "bfloat16" if bench.bfloat16 else "float32"
        runners["floor"] = floor(bench, "training", precision, **model)
        yield title, race(runners, rounds, repeat)


def evaluation(bench):
    """No policy ends these tasks early. The peers play one episode at a time, so two will do."""
    frames = {"max_num_frames_per_episode": 3000}
    rows = {
        "`paper-gym`, 100 episodes": (gym(), CHEETAH, {}, 100, 2),
        "Default recipe, 100 episodes": (DEFAULT, CHEETAH, {}, 100, 3),
        "Default recipe, 1 episode": (DEFAULT, CHEETAH, {}, 1, 5),
        "Looped, 100 episodes of 200 steps": (LOOPED, CHEETAH, {"max_episode_steps": 200}, 100, 1),
        "Ten times the context, 10 of 400": (LONG, CHEETAH, {"max_episode_steps": 400}, 10, 1),
        "Ten times the width, 10 of 40": (WIDE, CHEETAH, {"max_episode_steps": 40}, 10, 1),
        "Default recipe, 100 of MountainCar": (DEFAULT, "MountainCar-v0", {}, 100, 3),
        "Default recipe, 10 of Pong": (DEFAULT, PONG, frames, 10, 1),
        "`paper-atari`, 10 of Pong": (ATARI, PONG, frames, 10, 1),
    }
    for title, (model, env, rules, episodes, rounds) in bench.chosen(rows):
        task, played = model | {"env": env, "rules": rules}, min(episodes, 2)
        peers = bench.peers(plain=env == CHEETAH)
        runners = {
            name: side.work("evaluation", **for_peers(task), episodes=played)
            for name, side in peers.items()
        }
        runners["loopdt"] = bench.own.work("evaluation", **task, episodes=episodes)
        counted = min(episodes, 10)  # more would play in threads, which the counter cannot see
        scale = episodes / counted
        runners["floor"] = floor(bench, "evaluation", "float32", scale, **task, episodes=counted)
        times = race(runners, rounds, warm_up=False)
        yield title, times | {name: times[name] * episodes / played for name in peers}


def decision(bench):
    rows = {
        "`paper-gym`": (gym(), 100),
        "Default recipe": (DEFAULT, 100),
        "Looped": (LOOPED, 100),
        "Width 64, context 5": (SMALL, 100),
        "Ten times the context": (LONG, 10),
        "Ten times the width": (WIDE, 5),
    }
    for number, (title, (model, repeat)) in enumerate(bench.chosen(rows)):
        task = model | {"env": CHEETAH}
        runners = {
            "loopdt": bench.own.work("decision", **task),
            "ONNX": bench.own.work("decision", **task, onnx=bench.folder / f"{number}.onnx"),
            **{n: side.work("decision", **for_peers(task)) for n, side in bench.peers().items()},
        }
        yield title, race(runners, 6, repeat)


def collection(bench):
    jobs = ("CartPole-v1", 1000), ("CartPole-v1", 100_000), (CHEETAH, 20_000), (PONG, 10_000)
    for title, (env, steps) in bench.chosen({"{}, {:,} steps".format(*job): job for job in jobs}):
        sides = {"loopdt": bench.own, **bench.peers(plain=False)}
        runners = {n: side.work("collection", env=env, steps=steps) for n, side in sides.items()}
        times, out = race(runners, 2, 1 if steps > 1000 else 9), bench.folder / "collected"
        seconds, peak, _ = measure([*LOOPDT, "collect", env, f"--steps={steps}", "--out", out])
        shutil.rmtree(out)
        yield title, times | {"command": seconds, "command bytes": peak}


def reading(bench):
    rows = {
        "CSV": (MILLION, 8, "csv"),
        "CSV, 10,000 rows": (10_000, 8, "csv"),
        "CSV, 10 million rows": (10 * MILLION, 8, "csv"),
        "CSV with next observations": (MILLION, 8, "next"),
        "CSV, 100,000 rows of 200 numbers": (100_000, 200, "csv"),
        "CSV with semicolons, decimal commas and CRLF": (MILLION, 8, "spreadsheet"),
        "CSV, shuffled": (MILLION, 8, "shuffled"),
        "CSV with a vector in a cell": (MILLION, 8, "cells"),
        "JSON Lines": (MILLION, 8, "json"),
        "Parquet": (MILLION, 8, "parquet"),
        "NPZ": (MILLION, 8, "npz"),
        "HDF5": (MILLION, 8, "hdf5"),
        "Pickle": (MILLION, 8, "pickle"),
        "Minari": (MILLION, 8, "minari"),
    }
    for number, (title, (steps, size, form)) in enumerate(bench.chosen(rows)):
        path = bench.folder / f"log{number}"
        bench.logs.result("log", path=path, rows=steps, size=size, form=form)
        runners = {
            "loopdt": bench.own.work("reading", path=path),
            "d3rlpy": bench.d3rlpy.work("reading", path=path, form=form),
        }
        if form not in ("npz", "hdf5", "pickle", "minari"):
            runners["floor"] = bench.logs.work("parsing", path=path, form=form)
        times = race(runners, 1 if steps > MILLION else 3, 1 if steps > 10_000 else 9, False)
        seconds, peak, _ = measure([*LOOPDT, "inspect", path])
        if path.is_file():
            path.unlink()
        yield title, times | {"command": seconds, "command bytes": peak}


def processes(bench):
    """Whole new processes: start-up, reading and the work."""
    runs = (bench.folder / f"run{number}" for number in count())

    def medians(runners, rounds):
        every = [{name: run()[:2] for name, run in runners.items()} for _ in range(rounds)]
        return {
            f"{name}{unit}": statistics.median(each[name][place] for each in every)
            for name in runners
            for place, unit in enumerate(("", " bytes"))
        }

    def refusal(flag, status, *command):
        own = Path(sys.executable).parent
        ask = partial(measure, status=status)
        return {
            "command": partial(ask, [own / "loopdt", *command, flag]),
            "d3rlpy": partial(ask, [PEERS / "bin" / "d3rlpy", flag], env=WITH_PEERS),
            "Hugging Face": partial(ask, [own / "transformers", flag]),
        }

    def train(size, steps):
        work = {"data": steps_file(bench, size), "steps": steps}
        command = *LOOPDT, "train", work["data"], "--preset=paper-gym", f"--steps={steps}", "--out"
        return {
            "command": lambda: measure([*command, next(runs)]),
            "loopdt": lambda: bench.own.whole("whole_training", **work, out=next(runs)),
            **peers("training", **work),
        }

    def evaluate():
        path = bench.folder / "policy.safetensors"
        bench.own.result("saving", path=path, env=CHEETAH, **gym())
        task = {"env": CHEETAH, "rules": {}, "episodes": 10}
        return {
            "command": partial(measure, [*LOOPDT, "evaluate", path, "--episodes=10"]),
            "loopdt": partial(bench.own.whole, "evaluation", **task, path=path),
            **peers("evaluation", **task),
        }

    def peers(work, **options):
        sides = bench.peers().items()
        return {name: partial(side.whole, work, **options, sizes=GYM) for name, side in sides}

    rows = {
        "`--help`": (partial(refusal, "--help", 0), 5),
        "A usage error, in `train`": (partial(refusal, "--wrong", 2, "train"), 5),
        "Train `paper-gym` for 1 step, on 10,000": (partial(train, 10_000, 1), 3),
        "Train it for 100 steps, on a million": (partial(train, MILLION, 100), 1),
        "Train it for 100 steps, on 10 million": (partial(train, 10 * MILLION, 100), 1),
        "Evaluate it on 10 episodes": (evaluate, 1),
    }
    for title, (prepare, rounds) in bench.chosen(rows):
        yield title, medians(prepare(), rounds)


SECTIONS = {
    each.__name__: each for each in (training, evaluation, decision, collection, reading, processes)
}
