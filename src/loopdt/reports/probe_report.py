"""Saves a probe's findings, with its pictures."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from loopdt.files import StrPath, atomic, write_json
from loopdt.probes.findings import Findings
from loopdt.reports.critic import draw_critic
from loopdt.reports.paths import draw_paths
from loopdt.reports.style import BAD, GOOD, IDLE, Panel, render

_MOST_PATHS, _MOST_RIVALS = 128, 16
_BY_LOOP = {
    "entropy": "Action entropy (nats)",
    "action_change": "Change in the action",
    "state_change": "Change in the hidden state",
}


def save_probe(findings: Findings, out: StrPath) -> None:
    """Write probe.json, paths.png, loops.png and critic.png into a new folder."""
    failed = np.array([failure["episode"] for failure in findings.failures], int)
    others = np.setdiff1d(np.arange(findings.episodes), failed)
    drawn = np.sort(np.concatenate([failed, others])[:_MOST_PATHS])
    panels: list[Panel] = [
        partial(_by_loop, findings=findings, name=name)
        for name in _BY_LOOP
        if any(getattr(each, name) is not None for each in findings.by_loop)
    ]
    if findings.disagreements:
        panels.append(partial(_disagreements, findings=findings))
    with atomic(Path(out)) as folder:
        folder.mkdir()
        write_json(folder / "probe.json", findings.to_json())
        if findings.room_size:
            played = findings.played.select(drawn)
            draw_paths(played, findings.room_size, folder / "paths.png", drawn.tolist())
        else:
            rewards = partial(_rewards, findings=findings, drawn=drawn.tolist())
            (folder / "paths.png").write_bytes(render([rewards], 1, 4))
        if panels:
            (folder / "loops.png").write_bytes(render(panels, 2, 3.2))
        if findings.critic:
            (folder / "critic.png").write_bytes(draw_critic(findings.critic))


def _by_loop(axes: Axes, *, findings: Findings, name: str) -> None:
    values = np.array([getattr(each, name) for each in findings.by_loop], float)
    axes.plot([each.loop for each in findings.by_loop], values, "o-", color=GOOD, clip_on=False)
    axes.axvline(findings.loops, color=IDLE, linestyle="--", gid="the loops that played")
    axes.set(title=_BY_LOOP[name], xlabel="Loop", xlim=(0.5, len(values) + 0.5))
    axes.set_ylim(0, 1.08 * np.nanmax(values) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _disagreements(axes: Axes, *, findings: Findings) -> None:
    shown = findings.disagreements
    shown = shown if len(shown) <= _MOST_RIVALS else [*shown[: _MOST_RIVALS - 1], shown[-1]]
    names = []
    for place, each in enumerate(shown):
        firsts = [step for step in each.first_steps if step is not None]
        steps, counts = np.unique(firsts, return_counts=True)
        axes.scatter(steps, [place] * len(steps), 8 + 200 * counts / findings.episodes, BAD)
        names.append(f"{each.other} ({len(firsts)})")
    axes.set_yticks(range(len(names)), names)
    axes.set(title="First disagreement (episodes with one)", xlabel="Step")
    axes.set(xlim=(-1, findings.played.lengths.max()), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _rewards(axes: Axes, *, findings: Findings, drawn: list[int]) -> None:
    """The path of a task that has no map is the reward that it gathers."""
    played, failed = findings.played, {failure["episode"] for failure in findings.failures}
    rewards = np.split(played.rewards, played.starts[1:])
    for episode in sorted(drawn, key=failed.__contains__):
        color, name = (BAD, "failed") if episode in failed else (GOOD, "did not fail")
        gathered = np.concatenate([[0], rewards[episode].cumsum()])
        axes.plot(gathered, color=color, alpha=0.6, marker="o", markevery=[-1], gid=name)
    title = f"{len(failed)} of {findings.episodes} episodes fail ({findings.failure_rule})"
    axes.set(title=title, xlabel="Step", ylabel="Reward so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
