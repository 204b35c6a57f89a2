"""Draws the paths that a policy took through Key-to-Door."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from loopdt.acting.rollout import Played
from loopdt.envs.key_to_door import PHASES, walks
from loopdt.files import atomic
from loopdt.reports.style import BAD, GOOD, IDLE
from loopdt.specs.arrays import Array

_COLUMNS = 8
_MARKERS = {
    "start": ("o", "#333333", 12),
    "key": ("*", "#e69f00", 90),
    "door": ("s", "#009e73", 40),
}


def draw_paths(
    played: Played,
    room_size: int,
    path: Path,
    numbers: Sequence[int] = (),
    *,
    replace: bool = False,
) -> None:
    """One row of three rooms for each recorded episode. A path ends where it meets its target."""
    count = len(played.returns)
    positions, targets = walks(played.observations, played.actions, count, room_size)
    rows, columns = np.divmod(np.arange(count), _COLUMNS)
    pitch = room_size + 0.25
    origins = np.zeros((count, PHASES, 2))
    origins[..., 0] = columns[:, None] * (PHASES * pitch + 1.5) + np.arange(PHASES) * pitch
    origins[..., 1] = -rows[:, None] * (room_size + 1.2)

    figure = Figure(figsize=(13, 1.2 + 0.62 * math.ceil(count / _COLUMNS)), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.set_axis_off()
    rooms = [Rectangle((x, y), room_size, room_size) for x, y in origins.reshape(-1, 2) - 0.5]
    axes.add_collection(PatchCollection(rooms, facecolor="#f1f3f5", edgecolor="#ced4da"))
    _draw_walks(axes, positions + origins[:, :, None], targets + origins, played.successes > 0)
    for number, (x, y) in zip(numbers, origins[:, 0], strict=False):
        axes.text(x - 0.5, y + room_size - 0.4, str(number), fontsize=7, color="#57606a")
    axes.margins(0.005)
    axes.set_title(
        f"Key-to-Door: {played.successes.sum():.0f}/{count} layouts solved "
        "(key room, empty room, door room)",
        pad=16,
    )
    lines = {"solved": GOOD, "failed": BAD, "empty room, where no move matters": IDLE}
    handles = [Line2D([], [], color=color, label=name) for name, color in lines.items()]
    handles = [*axes.get_legend_handles_labels()[0], *handles]  # type: ignore[list-item]
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
    with atomic(path, replace=replace) as partial:
        figure.savefig(partial, format="png", dpi=110)


def _draw_walks(axes: Axes, positions: Array, targets: Array, solved: Array) -> None:
    lines, colors = [], []
    for episode, phase in np.ndindex(positions.shape[:2]):
        walk = positions[episode, phase]
        touches = np.flatnonzero(np.isclose(walk, targets[episode, phase]).all(1))
        lines.append(walk[: touches[0] + 1] if len(touches) else walk)
        colors.append(IDLE if phase == 1 else GOOD if solved[episode] else BAD)
    axes.add_collection(LineCollection(lines, colors=colors, linewidths=1.8))
    points = {"start": positions[:, :, 0], "key": targets[:, 0], "door": targets[:, 2]}
    for name, (marker, color, size) in _MARKERS.items():
        x, y = points[name].reshape(-1, 2).T
        axes.scatter(x, y, size, color, marker=marker, label=name, linewidths=0, zorder=3)
