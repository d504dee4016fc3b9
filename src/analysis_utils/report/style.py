"""The look of the figures. Importing this changes no global setting."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullFormatter
from PIL import Image

from analysis_utils import wording

WIDTH, _NARROW, _LINE = 9.0, 4.0, 0.17
"""In inches. On a phone of 390 pixels, the narrow figure's text is 12 pixels high."""
_PIXELS = 900
"""The width at which a figure is shown."""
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


class ReportFigure(Figure):
    """A matplotlib Figure that a notebook displays together with its version for a phone."""

    name = ""
    """What it shows, in a word or two: its key in `Analysis.figures`."""
    title = ""
    """Its point, as a sentence. This is also the image's alternative text."""
    has_panels = False
    _is_edited = False
    drawn_by: Callable[[Figure], object]

    def draw(self, renderer: Any) -> None:
        with _styled():  # ticks are made only now, and must get our settings
            super().draw(renderer)

    def png(self) -> bytes:
        # savefig would draw it all twice
        FigureCanvasAgg(self).print_png(png := io.BytesIO(), pil_kwargs={"compress_level": 3})
        return png.getvalue()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        self._is_edited = self._is_edited or self.stale
        bundle = {"text/plain": repr(self), "image/png": base64.b64encode(self.png()).decode()}
        about = {"alt": self.title, "width": _PIXELS}
        # Drawing it again would lose a user's changes, so then a phone gets it as it is.
        if not self._is_edited:
            about["narrow"] = base64.b64encode(self._png_for_a_phone()).decode()
        display(bundle, metadata={"image/png": about}, raw=True)
        self.stale = False

    def _png_for_a_phone(self) -> bytes:
        """A panel is about as wide as a phone, so panels are cut out of the last drawing."""
        draw = partial(_stack_panels, self) if self.has_panels else self.drawn_by
        return figure(self.name, self.title, draw, self.get_figheight(), _NARROW).png()

    def __repr__(self) -> str:
        return f"Figure: {self.title}"

    __str__ = __repr__


def figure(
    name: str,
    title: str,
    draw: Callable[[Figure], object],
    height: float = 3.6,
    width: float = WIDTH,
) -> ReportFigure:
    """A figure in the report's style. `draw` fills an empty one, and may be called twice."""
    with _styled():
        made = ReportFigure(figsize=(width, height), dpi=150, layout="constrained")
        made.name, made.title, made.drawn_by = name, title, draw
        draw(made)
        heading, size = textwrap.fill(label(title, 200), 90), 11.5
        if is_narrow(made):
            heading, size = textwrap.fill(label(title, 200), 41), 10.5
            _make_taller(made, heading.count("\n") + max(map(_wrap_labels, made.axes), default=0))
        # A layout places the title above the axes. With none, it must be told where the top is.
        place: dict[str, Any] = {} if made.axes else {"y": 1 - 0.04 / made.get_figheight()}
        made.suptitle(heading, x=0.005, **place, ha="left", fontsize=size, fontweight="bold")
    made.stale = False  # from here on, matplotlib sets this at any change
    return made


def _stack_panels(wide: Any, narrow: Figure) -> None:
    pixels, panels = np.asarray(wide.canvas.buffer_rgba())[::-1], []
    for ax in wide.axes:
        left, bottom, right, top = ax.get_tightbbox().padded(2).extents.clip(0).astype(int)
        panels.append(pixels[bottom:top, left:right])
    width = round(_NARROW * narrow.dpi)
    images = [Image.fromarray(panel[::-1]) for panel in panels]
    sizes = [(width, image.height * width // image.width) for image in images]
    stacked = np.vstack([np.asarray(i.resize(size)) for i, size in zip(images, sizes, strict=True)])
    below = 0
    for key in wide.legends:
        names, title = [text.get_text() for text in key.get_texts()], key.get_title().get_text()
        titled = {"title": title} if title else {}
        legend_below(narrow, key.legend_handles, names, ncols=4, **titled)
        below = round(narrow.legends[0].get_window_extent().height + 0.1 * narrow.dpi)
    # Placed by its pixels, the image needs no layout and no resampling.
    narrow.figimage(stacked, yo=below)
    narrow.set_figheight((below + len(stacked)) / narrow.dpi + 0.3)


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def is_narrow(figure: Any) -> bool:
    """Whether this is the version of a report's figure for a phone."""
    return isinstance(figure, ReportFigure) and figure.get_figwidth() < WIDTH


def _make_taller(figure: Any, lines: float) -> None:
    figure.set_figheight(figure.get_figheight() + _LINE * lines)


def _wrap_labels(ax: Axes) -> int:
    """Returns the number of lines by which the names on the y axis grew."""
    has_names = isinstance(ax.yaxis.get_major_locator(), FixedLocator)
    ax.set_xlabel(textwrap.fill(ax.get_xlabel(), 32 if has_names else 44))
    if not has_names:
        return 0
    # A line may also end after an underscore, so a tab stands there while it is wrapped.
    parted = (name.get_text().replace("_", "_\t") for name in ax.get_yticklabels())
    names = [
        textwrap.fill(name, 20, expand_tabs=False, replace_whitespace=False) for name in parted
    ]
    names = [name.replace("\t", "") for name in names]
    ax.set_yticklabels(names)
    return len(names) * max((name.count("\n") for name in names), default=0)


def panels(figure: Any, count: int, across: int | None = None, **settings: Any) -> list[Axes]:
    """Side by side, in rows of `across`; on a phone, one below the other."""
    across = min(across or count, count)
    figure.has_panels = count > 1
    axes = list(figure.subplots(-(-count // across), across, squeeze=False, **settings).flat)
    for spare in axes[count:]:
        spare.remove()
    for ax in axes[:count]:
        ax.tick_params(labelleft=True)  # also where the axis is shared, since a phone parts them
    return axes[:count]


def legend_below(figure: Any, *entries: Any, ncols: int, **settings: Any) -> None:
    if is_narrow(figure):
        ncols = min(ncols, 4 if "title" in settings else 2)
        settings |= {"columnspacing": 1}
    made = figure.legend(*entries, loc="outside lower center", ncols=ncols, **settings)
    if is_narrow(figure):
        _make_taller(figure, len(made.get_texts()) / ncols)


def label(text: object, width: int = 48) -> str:
    """A user's text for a plot, where "$" would start a formula and a leading "_" hide it."""
    short = wording.printable(wording.shorten(" ".join(str(text).split()), width))
    return re.sub("^_", "\N{ZERO WIDTH SPACE}_", short.replace("$", r"\$"))


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(WIDTH, 3.6), layout="constrained")[1]


def legend(ax: Axes, *entries: Any, **settings: Any) -> None:
    """Beside the axes if their figure makes room for that. Otherwise it would be cut off there."""
    if is_narrow(ax.figure):
        ax.legend_ = None  # any that seaborn made
        legend_below(ax.figure, *entries, ncols=4, **settings)
        return
    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    has_room = ax.figure.figure.get_layout_engine() is not None
    ax.legend(*entries, **(beside | settings if has_room else settings))


def format_axis(axis: Any, formatter: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatter(value)))
    axis.set_minor_formatter(NullFormatter())


def thousands(value: float) -> str:
    return f"{value:,.10g}".replace("-", "−")


def percents(value: float) -> str:
    return f"{round(100 * value, 6):zg}%".replace("-", "−")
