"""The look of the figures. Importing this changes no global setting."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from analysis_utils import wording

WIDTH = 9.0
PIXELS = 900
# Okabe and Ito's colours, which stay apart under all common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY, INK = "#B8BDC4", "#22262B"
COLOURS = [BLUE, ORANGE, GREEN, RED, PINK, SKY]

_SETTINGS = sns.axes_style("whitegrid") | {
    "font.size": 9.5,
    "font.family": "DejaVu Sans",  # ships with matplotlib, so figures are alike everywhere
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#ECEEF1",
    "legend.frameon": False,
}


def render(title: str, draw: Callable[[Figure], object], height: float) -> bytes:
    with mpl.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(WIDTH, height), dpi=150, layout="constrained")
        draw(figure)
        heading = textwrap.fill(label(title, 200), 90)
        figure.suptitle(heading, x=0.005, ha="left", fontsize=11.5, fontweight="bold")
        png = io.BytesIO()
        FigureCanvasAgg(figure).print_png(png)  # savefig would draw it all twice
    return png.getvalue()


def label(text: object, width: int = 48) -> str:
    """A user's text for a plot, where "$" would start a formula and a leading "_" hide it."""
    short = wording.printable(wording.shorten(" ".join(str(text).split()), width))
    return re.sub("^_", "\N{ZERO WIDTH SPACE}_", short.replace("$", r"\$"))


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(WIDTH, 3.6), layout="constrained")[1]


def legend_beside(ax: Axes, *entries: Any, **settings: Any) -> None:
    ax.legend(*entries, loc="center left", bbox_to_anchor=(1, 0.5), **settings)


def format_axis(axis: Any, formatter: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatter(value)))
    axis.set_minor_formatter(NullFormatter())


def thousands(value: float) -> str:
    return f"{value:,.10g}".replace("-", "−")


def percents(value: float) -> str:
    return f"{round(100 * value, 6):zg}%".replace("-", "−")
