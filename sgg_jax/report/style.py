"""The look that all figures share."""

import itertools
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# For the boxes on a photo. They are dark enough for white text.
_COLOURS = (
    "#1f77b4", "#d62728", "#2b8a3e", "#e8590c", "#7048e8", "#c2255c", "#0b7285", "#8c564b",
    "#7a7a00", "#1a237e", "#a61e9e", "#495057", "#5c940d", "#000000",
)  # fmt: skip
# Okabe and Ito's, which colour-blind readers can tell apart too. Their yellow is too pale.
_FOR_PLOTS = "#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9"
_MARKS, _DASHES = "osD^vP", ("-", "--", ":", "-.")
BLUE, RED, GREEN = _FOR_PLOTS[:3]
GREY = "#adb5bd"
WIDTH = 10.0  # inches


def coloured[Key](keys: Iterable[Key]) -> dict[Key, str]:
    return dict(zip(dict.fromkeys(keys), itertools.cycle(_COLOURS)))


class Look(NamedTuple):
    colour: str
    mark: str
    dashes: str


def looks[Key](keys: Iterable[Key]) -> dict[Key, Look]:
    """Returns a different look for each key. Once the colours run out, marks and dashes change."""
    kinds = zip(itertools.cycle(_MARKS), itertools.cycle(_DASHES))
    each = (Look(colour, *kind) for kind in kinds for colour in _FOR_PLOTS)
    return dict(zip(dict.fromkeys(keys), each, strict=False))


def shortened(name: str, longest: int = 22) -> str:
    name = re.sub(r"[\x00-\x1f]", " ", name)  # SVG cannot hold these
    return name if len(name) <= longest else f"{name[: longest - 1]}…"


def styled[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Applies our style during `draw` only. Dollar signs in names are not parsed as formulas."""

    @wraps(draw)
    def in_style(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
        with matplotlib.rc_context({
            "text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlesize": 10,
            "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True,
            "grid.color": "#e9ecef", "legend.frameon": False,
            "figure.constrained_layout.use": True,
        }):  # fmt: skip
            figure = draw(*arguments, **options)
            for axes in figure.axes:  # ticks are created lazily, so create them in this style
                axes.get_xticklabels(), axes.get_yticklabels()
            return figure

    return in_style


def panels(
    count: int, columns: int, height: float, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its `count` axes. `height` is that of one row, in inches."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((WIDTH, rows * height))
    grid = figure.subplots(rows, columns, squeeze=False, sharey=sharey).ravel().tolist()
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]
