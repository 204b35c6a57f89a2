"""Trains the default recipe on several seeds, and scores the last step of each run.

Runs go side by side with one thread each. Each is added to results/scores.jsonl as it ends and is
never repeated, so remove that file after a change to the recipe. On a CPU without bfloat16, give
`--precision float32`: torch's emulation is ten times slower.
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import gymnasium
import numpy as np
import torch

import loopdt
from loopdt.stats import mean_interval

RESULTS = Path(__file__).parent / "results" / "scores.jsonl"


def run(data, env, arm):
    torch.set_num_threads(1)
    seed, precision = arm["seed"], arm["precision"]
    blocks, loops = map(int, arm["model"].split("x"))
    settings = {"blocks": blocks, "loops": loops, "seed": seed, "precision": precision}
    if data in gymnasium.registry:
        episodes = loopdt.collect(data, episodes=6000, seed=seed)
    else:
        episodes = loopdt.load_episodes(data)
    policy = loopdt.train(episodes, **settings, device="cpu", rollouts=0)
    result = loopdt.evaluate(policy, env, seed=seed).results[0]
    score = result.return_mean if result.normalized_score is None else result.normalized_score
    if result.census:
        score = round(64 * result.success_rate)
    return {**arm, "score": round(score, 2), "episodes": result.episodes}


def saved_rows():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def print_table():
    groups = defaultdict(dict)
    for row in saved_rows():
        groups[row["data"], row["model"], row["precision"]][row["seed"]] = row["score"]
    for group, by_seed in sorted(groups.items()):
        scores = np.array([by_seed[seed] for seed in sorted(by_seed)])
        spread = " [{:.1f}, {:.1f}]".format(*mean_interval(scores)) if np.ptp(scores) else ""
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(*group, each, f"{scores.mean():.1f}{spread}", sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", help="Logs, or Key-to-Door ids to play at random")
    parser.add_argument("--env", help="Where to evaluate, for logs that do not say")
    parser.add_argument("--models", nargs="+", default=["3x1"], metavar="BLOCKSxLOOPS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--workers", type=int, help="By default, one for each core")
    arguments = parser.parse_args()
    RESULTS.touch()
    done, futures = saved_rows(), []
    grid = range(arguments.seeds), arguments.data, arguments.models, arguments.precision
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        for seed, data, model, precision in product(*grid):
            arm = {"data": Path(data).stem, "model": model, "precision": precision, "seed": seed}
            if not any(arm.items() <= row.items() for row in done):
                futures.append(pool.submit(run, data, arguments.env, arm))
        for future in as_completed(futures):
            with RESULTS.open("a") as file:
                print(json.dumps(future.result()), file=file)
    print_table()


if __name__ == "__main__":
    main()
