"""Scores a policy at one target or several."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from loopdt.acting.memory_estimates import check_evaluation_memory
from loopdt.acting.playing import Play, play_policy
from loopdt.acting.results import SWEEP, Evaluation, Scores, TargetResult
from loopdt.envs.task import Task, choose_environment
from loopdt.files import StrPath
from loopdt.policy.actor import ActorOptions
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError
from loopdt.specs.seeds import Stream, draw_seeds, generator
from loopdt.specs.settings import Depth, EvaluationEpisodeCount, Seed, Target, checked
from loopdt.specs.version import installed_versions
from loopdt.stats import mean_interval, rate_interval

_DEFAULT_EPISODES = 100


def evaluate(
    policy: Policy | StrPath,
    env: str | None = None,
    *,
    episodes: int | None = None,
    target_return: Target | Sequence[Target] | None = None,
    sweep: bool = False,
    loops: Depth | None = None,
    max_loops: int | None = None,
    sample: bool | None = None,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    video: StrPath | None = None,
    cuda_graphs: bool = False,
) -> Evaluation:
    """Play a policy, or a run's, and score it. Every target gets the same starts.

    Args:
        env: A Gymnasium id. By default, the one that the policy was trained for.
        episodes: Per target. By default 100, or every layout of a task that lists them.
        target_return: One target or several. By default, the best return in the data. "auto" asks
            at each step for the best that is plausible.
        sweep: Ask for seven targets, from the data's worst return to a fifth past its best.
        loops: Times to apply the blocks, if not as many as in training. "auto" stops each
            decision once its action stops changing.
        max_loops: The most that "auto" may use, if not as many as in training.
        sample: Draw discrete actions instead of taking the likeliest. By default, only in Atari.
        seed: Fixes every start and every drawn action.
        env_kwargs: Keyword arguments for the environment, merged over the stored ones.
        video: A new .mp4 or .gif file, for an episode from the first start.
        cuda_graphs: On a GPU, record a decision as a CUDA graph, and replay it.
    """
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    info = policy.info
    task = Task(choose_environment(env, env_kwargs, info.environment))
    options = policy.actor_options(loops, max_loops, sample, cuda_graphs)
    if episodes is None:
        episodes = task.layouts or _DEFAULT_EPISODES
    episodes = checked(EvaluationEpisodeCount, episodes, "episodes")
    seed = checked(Seed, seed, "seed")
    targets = [policy.choose_target(each) for each in np.ravel(np.array(target_return, object))]
    filmed = targets[-1:]
    if sweep:
        targets = _sweep(policy, target_return)
    if not targets:
        raise InputError("Give at least one target return, or none at all for the default.")
    check_evaluation_memory(task, episodes, len(targets))
    policy.warn_if_unfinished()
    seeds = episode_seeds(task, seed, Stream.EVALUATION, episodes)
    if video is not None:
        from loopdt.acting.video import film

        film(policy, task, int(seeds[0]), filmed[0], options, Path(video))
    return Evaluation(
        results=score(policy, task, seeds, targets, options),
        environment=str(task.environment),
        method=info.method,
        takes_target=policy.takes_target,
        loops="auto" if options.stop_early else options.loops,
        max_loops=options.loops,
        sample=options.sample,
        seed=seed,
        steps_trained=info.steps_trained,
        clipped_rewards=info.clipped_rewards,
        data_return_range=info.return_range,
        data_fingerprint=info.data_fingerprint,
        data_origin=info.data_origin,
        versions=installed_versions(),
    )


def _sweep(policy: Policy, target_return: object) -> list[float]:
    if target_return is not None:
        raise InputError("A sweep chooses its own targets. Give targets or a sweep, not both.")
    if not policy.takes_target:
        raise InputError(f"A policy trained by {policy.info.method} has no target to sweep.")
    if policy.info.return_range is None:
        raise InputError("This policy does not know its data's returns. List the targets instead.")
    worst, best = policy.info.return_range
    return [best + (share - 1) * (best - worst) for share in SWEEP]


def episode_seeds(task: Task, seed: int, stream: Stream, count: int) -> Array:
    """One seed per episode. Where a task lists its layouts, none repeats until all have come."""
    seeds = draw_seeds(seed, stream, count)
    if task.layouts:
        order = generator(seed, stream, 1).permutation(task.layouts)
        seeds += np.resize(order, count) - seeds % task.layouts
    return seeds


def score(
    policy: Policy, task: Task, seeds: Array, targets: list[float], options: ActorOptions
) -> list[TargetResult]:
    """Plays every seed at every target, in one rollout."""
    # Targets vary fastest, so that each thread gets long episodes and short ones alike.
    play = play_policy(
        policy, task, seeds.repeat(len(targets)), np.tile(targets, len(seeds)), options
    )
    census = task.layouts is not None and len(seeds) % task.layouts == 0 and not options.sample
    labels = {name: label(seeds) for name, label in task.groups.items()}

    def summarize(chosen: Array) -> Scores:
        return _summarize(play, chosen, task, census, options.stop_early)

    results = []
    for index, target in enumerate(targets):
        own = np.arange(len(seeds)) * len(targets) + index
        breakdown = {
            name: {int(value): summarize(own[values == value]) for value in np.unique(values)}
            for name, values in labels.items()
        }
        results.append(
            TargetResult(
                **asdict(summarize(own)),
                target_return="auto" if np.isnan(target) else target,
                breakdown=breakdown,
                returns=play.played.returns[own].tolist(),
                seeds=seeds.tolist(),
            )
        )
    return results


def _summarize(play: Play, chosen: Array, task: Task, census: bool, count_loops: bool) -> Scores:
    played, count, normalize = play.played, len(chosen), task.normalize
    returns, steps = played.returns[chosen], int(played.lengths[chosen].sum())
    mean, interval = float(returns.mean()), None if census else mean_interval(returns)
    # Some tasks report only their successes, so an episode that says nothing has failed.
    judged, wins = not np.isnan(played.successes).all(), int((played.successes[chosen] > 0).sum())
    return Scores(
        episodes=count,
        steps=steps,
        return_mean=mean,
        return_interval=interval,
        normalized_score=normalize(mean) if normalize else None,
        normalized_interval=(
            (normalize(interval[0]), normalize(interval[1])) if normalize and interval else None
        ),
        success_rate=wins / count if judged else None,
        success_interval=rate_interval(wins, count) if judged and not census else None,
        census=census,
        loops_mean=int(play.loops_total[chosen].sum()) / steps if count_loops else None,
        loops_peak=float(play.loops_peak[chosen].mean()) if count_loops else None,
    )
