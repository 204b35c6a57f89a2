"""Scores the baselines on a log, or with --peer, d3rlpy's.

Scores are added to results/baselines.jsonl as they come, and are never repeated.
"""

import argparse
import json
import statistics
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from race import HERE, Side
from sides.logs import save_steps

import loopdt
from loopdt.acting.evaluation import episode_seeds
from loopdt.baselines.config import OWN_SETTINGS
from loopdt.envs.task import Task
from loopdt.policy.info import TRANSFORMER_METHODS
from loopdt.specs.environment import Environment
from loopdt.specs.seeds import Stream

RESULTS = HERE / "results" / "baselines.jsonl"
BASELINES = [name for name in OWN_SETTINGS if name not in TRANSFORMER_METHODS]
STEPS, EPISODES = 15_000, 100


def peer_returns(arguments, episodes, method, seed):
    starts = episode_seeds(Task(Environment(arguments.env)), 0, Stream.EVALUATION, EPISODES)
    with TemporaryDirectory() as folder, Side("d3rl") as peer:
        save_steps(episodes, data := f"{folder}/data.npz")
        training = {"data": data, "method": method, "steps": STEPS, "seed": seed}
        return peer.result("returns", **training, env=arguments.env, starts=starts.tolist())


def own_returns(arguments, episodes, method, seed):
    settings = {"method": method, "steps": STEPS, "seed": seed, "rollouts": 0, "device": "cpu"}
    policy = loopdt.train(episodes, env=arguments.env, **settings)
    return loopdt.evaluate(policy, episodes=EPISODES).results[0].returns


def scores(arguments):
    torch.set_num_threads(1)
    episodes = loopdt.load_episodes(arguments.data)
    tool, play = ("d3rlpy", peer_returns) if arguments.peer else ("loopdt", own_returns)
    every = ["cql", "bear", "iql"] if arguments.peer else BASELINES
    RESULTS.touch()
    for seed, method in product(range(arguments.seeds), arguments.methods or every):
        run = {"data": arguments.data.stem, "tool": tool, "method": method, "seed": seed}
        if not any(run.items() <= row.items() for row in saved_rows()):
            returns = [round(each, 1) for each in play(arguments, episodes, method, seed)]
            with RESULTS.open("a") as file:
                print(json.dumps({**run, "returns": returns}), file=file)
    for row in sorted(saved_rows(), key=lambda row: (row["method"], row["tool"], row["seed"])):
        mean = statistics.fmean(row.pop("returns"))
        print(*row.values(), f"{mean:.1f}", sep=" | ")


def saved_rows():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--env", required=True)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--peer", action="store_true", help="It needs `make .venv/peers`.")
    scores(parser.parse_args())
