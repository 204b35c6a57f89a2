"""Draws a return head's chance of success along Key-to-Door episodes, over its attention."""

from functools import partial

from matplotlib.axes import Axes

from loopdt.probes.critic import Case, Critique
from loopdt.reports.style import COLORS, GOOD, IDLE, render


def draw_critic(critique: Critique) -> bytes:
    """A PNG with a column for each case."""
    cases = critique.cases
    chances = [partial(_chances, name=name, case=case) for name, case in cases.items()]
    attention = [partial(_attention, case=case) for case in cases.values()]
    return render([*chances, *attention], len(cases), 2.6)


def _chances(axes: Axes, *, name: str, case: Case) -> None:
    axes.plot(case.exact, color=IDLE, linewidth=4, gid="exact, for random play")
    axes.plot(case.predicted, ".-", color=GOOD, gid="the return head")
    axes.set(title=name.capitalize(), ylabel="Chance of success", ylim=(-0.04, 1.04))
    _mark_touches(axes, case)


def _attention(axes: Axes, *, case: Case) -> None:
    axes.bar(range(len(case.attention)), case.attention, color=GOOD)
    axes.set(xlabel="Step", ylabel="Attention received")
    _mark_touches(axes, case)


def _mark_touches(axes: Axes, case: Case) -> None:
    """A move comes between its own step's state and the next."""
    for name, step, color in ("key", case.key_step, COLORS[4]), ("door", case.door_step, COLORS[2]):
        if step is not None:
            axes.axvline(step + 0.5, color=color, linestyle="--", gid=f"touches the {name}")
    axes.set_xlim(-1, len(case.exact))
