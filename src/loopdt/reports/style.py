"""What all figures share."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from loopdt.specs.escaping import escape_line

# Okabe and Ito's colours, and then Paul Tol's, which stay apart for colour-blind readers.
COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#333333",
    "#882255",
    "#999933",
    "#332288",
    "#44aa99",
    "#888888",
)
MARKERS = "osD^v"
GOOD, BAD, IDLE = COLORS[0], COLORS[1], "#aab2bb"

Panel = Callable[[Axes], None]

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's name with dollar signs in it is text
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
}
_PANEL_WIDTH, _LEGEND_ROW = 5.2, 0.25  # inches


def render(panels: Sequence[Panel], columns: int, panel_height: float = 3.4) -> bytes:
    """A PNG of panels in rows, over one legend of whatever they labelled."""
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The tables beside a figure show any name that its font cannot.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        legend: dict[str, Line2D] = {}
        for index, panel in enumerate(panels, 1):
            panel(axes := figure.add_subplot(rows, columns, index))
            legend |= {name: line for line in axes.lines if (name := line.get_gid())}
        width = max(_PANEL_WIDTH * columns, 6.5)
        longest = max(map(len, legend), default=0)
        legend_rows = math.ceil(len(legend) / max(int(width / (0.8 + 0.075 * longest)), 1))
        figure.set_size_inches(width, panel_height * rows + _LEGEND_ROW * legend_rows)
        if legend:
            per_row = math.ceil(len(legend) / legend_rows)
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=per_row)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=120, metadata={"Software": None})
    return picture.getvalue()


def label(name: str, width: int = 44) -> str:
    """A name on one line, short enough for a figure."""
    name = escape_line(name)
    return name if len(name) <= width else f"{name[: width // 2]}…{name[-width // 2 + 1 :]}"
