"""What a data set holds, in figures, and what it cannot teach."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from loopdt.data.clipping import find_outliers
from loopdt.data.episodes import REGENERATED, Episodes
from loopdt.specs.d4rl import BODIES, Replay, normalized_score
from loopdt.specs.spaces import describe_actions

_BINS = 10
_FEW_SUCCESSES, _RARE_SUCCESS_FRACTION = 20, 0.05
_COMMON_ACTION_COUNT = 20
_CHUNK_VALUES = 2**20


def summarize(episodes: Episodes) -> dict[str, Any]:
    environment = episodes.environment
    return {
        "episodes": len(episodes),
        "steps": episodes.steps,
        "return_mean": float(episodes.returns.mean()),
        "return_min": float(episodes.returns.min()),
        "return_max": float(episodes.returns.max()),
        "return_histogram": _histogram(episodes),
        "successes": episodes.count_successes(),
        "success_threshold": episodes.success_threshold
        if episodes.reported_successes is None
        else None,
        "length_mean": float(episodes.lengths.mean()),
        "length_min": int(episodes.lengths.min()),
        "length_max": int(episodes.lengths.max()),
        "terminated": int(episodes.terminated.sum()),
        "truncated": int(episodes.truncated.sum()),
        "unfinished": int(episodes.unfinished.sum()),
        "fragments": int(episodes.fragments.sum()),
        "partial": int(episodes.is_partial.sum()),
        "observation_shape": list(episodes.observations.shape[1:]),
        "observations": str(episodes.layout),
        "actions": describe_actions(episodes.action_space),
        "actions_inferred": episodes.action_space_inferred,
        "action_names": list(episodes.action_names),
        "environment": environment and str(environment),
        "reference_returns": environment and environment.reference_returns,
        "origin": episodes.origin,
        "rewards_clipped": episodes.rewards_clipped,
        "beside_d4rl": _beside_d4rl(episodes),
        "fingerprint": episodes.fingerprint,
        "reading": episodes.reading and asdict(episodes.reading),
        "outliers": [outliers._asdict() for outliers in find_outliers(episodes)],
        "problems": _problems(episodes),
    }


def _beside_d4rl(episodes: Episodes) -> dict[str, dict[str, float]] | None:
    """Regenerated data's figures, and those of the data set that it stands in for."""
    environment = episodes.environment
    body = BODIES.get(environment.id) if environment and not environment.kwargs else None
    if episodes.origin != REGENERATED or body is None:
        return None
    returns = float(episodes.returns.mean()), float(episodes.returns.max())
    scores = (normalized_score(body.reference_returns, each) for each in returns)
    own = Replay(episodes.steps, len(episodes), *scores)
    return {"regenerated": own._asdict(), "D4RL medium-replay-v2": body.medium_replay._asdict()}


def _histogram(episodes: Episodes) -> list[dict[str, float]]:
    """Ten equal ranges, or one entry for each return if there are no more than that."""
    values, counts = np.unique(episodes.returns, return_counts=True)
    lows = highs = values
    if len(values) > _BINS:
        edges = np.linspace(values[0], values[-1], _BINS + 1)
        counts, lows, highs = np.histogram(episodes.returns, edges)[0], edges[:-1], edges[1:]
    bins = zip(lows.tolist(), highs.tolist(), counts.tolist(), strict=True)
    return [{"from": low, "to": high, "episodes": count} for low, high, count in bins]


def _problems(episodes: Episodes) -> list[str]:
    problems = []
    returns, successes = episodes.returns[episodes.is_representative], episodes.count_successes()
    worst, best = episodes.return_range
    if len(returns) == 1:
        problems.append(
            "There is one whole episode, which a policy can only copy. Log more, or check what "
            "divides them."
        )
    elif not episodes.rewards.any():
        problems.append(
            "This data cannot teach the task: every reward is 0, so nothing tells good play from "
            "bad. Log some episodes that succeed."
        )
    elif worst == best:
        problems.append(
            f"Every episode returns {best:.6g}, so a target cannot steer the policy. It will copy "
            "the logged play."
        )
    elif successes and successes < min(_FEW_SUCCESSES, _RARE_SUCCESS_FRACTION * len(returns)):
        problems.append(
            f"This data probably cannot teach the task: only {successes} of {len(episodes):,} "
            "episodes succeed, and a policy would learn them by heart. Log more episodes, or add "
            "some from a better policy."
        )
    if episodes.action_names:
        counts = np.bincount(episodes.actions, minlength=len(episodes.action_names))
        names = [repr(episodes.action_names[index]) for index in np.flatnonzero(counts == 1)]
        if names and counts[counts > 1].min(initial=episodes.steps) >= _COMMON_ACTION_COUNT:
            problems.append(
                f"The action names {', '.join(names[:8])} occur in only one row each, and all "
                "others are common. Check that they are not misspelled."
            )
    for name, array in ("action", episodes.actions), ("observation", episodes.observations):
        size = math.ceil(_CHUNK_VALUES / array[0].size)
        if all((array[row : row + size] == array[0]).all() for row in range(0, len(array), size)):
            problems.append(
                f"The {name} never changes, so this data cannot teach how to choose. Check that "
                "the right column was read."
            )
    return problems
