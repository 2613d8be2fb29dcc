"""The Matplotlib style, labels and plot types that all figures share."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedslim_app.reports.tables import replace_unprintable

# The Okabe-Ito palette, which most people with a colour vision deficiency can distinguish.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
BLUE, ORANGE, GREY = COLOURS[0], COLOURS[1], "#8a94a0"
MARKERS = "os^DvPX*"
CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")
STYLE = {
    "text.parse_math": False,  # a class may be named $x$
    "figure.dpi": 140,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e3e6ea",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
WIDTH_INCHES, HEIGHT_INCHES = 6.0, 3.9
MAX_TICK_LABELS, MAX_ANNOTATED_CELLS, MAX_UNFILTERED_CELLS = 30, 12, 400  # along one axis


@dataclass(frozen=True)
class Chart:
    """A rendered figure."""

    name: str  # the stem of its file; never user-supplied
    title: str
    caption: str
    png: bytes
    is_wide: bool = False  # it spans the page


@contextmanager
def apply_report_style() -> Iterator[None]:
    """Applies STYLE in place of the user's matplotlibrc. Create and render every figure inside it."""
    installed_fonts = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed_fonts)]
    with style.context(["default", STYLE | {"font.family": fonts}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def create_axes(row_count: int = 0, **options: Any) -> Axes:
    """Creates a figure that is tall enough for `row_count` labelled rows. `options` go to `add_subplot`."""
    height = max(HEIGHT_INCHES, 1.4 + 0.16 * min(row_count, MAX_TICK_LABELS))
    return Figure((WIDTH_INCHES, height), layout="constrained").add_subplot(**options)


def create_wide_axes() -> Axes:
    """Creates a figure that spans the page."""
    return Figure((2 * WIDTH_INCHES, 0.8 * HEIGHT_INCHES), layout="constrained").add_subplot()


def render_chart(axes: Axes, name: str, title: str, caption: str, *, simulated: bool = False) -> Chart:
    """Renders the figure of `axes`. With `simulated` the image says so, as it is used without its page."""
    figure, png = cast(Figure, axes.figure), io.BytesIO()
    figure.suptitle(f"{title} (simulated data)" if simulated else title, fontweight="bold")
    FigureCanvasAgg(figure).print_png(png, pil_kwargs={"compress_level": 3})  # savefig would draw twice
    return Chart(name, title, caption, png.getvalue(), figure.get_figwidth() > WIDTH_INCHES)


def truncate_label(text: str, max_length: int = 26) -> str:
    """Cuts out the middle of a long label, since long names tend to differ at one end."""
    text, half_length = replace_unprintable(text), max_length // 2
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[1 - half_length :]}"


def get_series_style(index: int, **options: object) -> dict[str, Any]:
    """Returns `options` with the colour and marker of a series. The pair repeats every 56 indices."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], **options}


def add_legend(axes: Axes, handles: Mapping[str, Any], *, below: bool = False) -> None:
    """Adds a legend of `handles`, which are artists by label, to the right of the axes or below them."""
    # Without the space, Matplotlib would hide a label that starts with an underscore.
    labels = [f" {truncate_label(label, 34)}" for label in handles]
    position = {"loc": "outside lower center", "ncols": 3} if below else {"loc": "outside right center"}
    axes.figure.legend(list(handles.values()), labels, **position)


def set_percent_ticks(axis: Axis) -> None:
    """Shows an axis of fractions as percentages, with grid lines."""
    axis.set_major_formatter(PercentFormatter(1))
    axis.grid(True)


def _set_axis_labels(axis: Axis, title: str, names: Sequence[str], **text_options: Any) -> None:
    if len(names) <= MAX_TICK_LABELS:
        axis.set_ticks(range(len(names)), [truncate_label(name) for name in names], **text_options)
        axis.set_label_text(title)
    else:
        axis.set_major_locator(MaxNLocator(integer=True))
        axis.set_label_text(f"{title}, by number")


def plot_heatmap(
    values: np.ndarray,
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
    unit: str,
    annotations: np.ndarray | None = None,
    **image_options: Any,
) -> Axes:
    """Plots `values`, of shape (row_count, column_count), with a colour bar that is labelled `unit`.

    `rows` and `columns` are each an axis title and its tick labels. A small map shows the non-zero
    `annotations`, which have the same shape. `image_options` go to `imshow`.
    """
    (height, width), pixels, interpolation = values.shape, values, "nearest"
    axes = create_axes(height)
    if max(height, width) > MAX_UNFILTERED_CELLS:
        # Filtering keeps rows from being skipped. Upsampling first keeps it from blurring the short side.
        for axis, cell_count in enumerate(values.shape):
            pixels = pixels.repeat(math.ceil(MAX_UNFILTERED_CELLS / cell_count), axis)
        interpolation = "hanning"
    options = {"cmap": "Blues", "vmin": 0, "interpolation": interpolation, **image_options}
    image = axes.imshow(pixels, aspect="auto", extent=(-0.5, width - 0.5, height - 0.5, -0.5), **options)
    _set_axis_labels(axes.yaxis, *rows)
    _set_axis_labels(axes.xaxis, *columns, rotation=35, ha="right", rotation_mode="anchor")
    axes.figure.colorbar(image, label=unit, fraction=0.04, pad=0.02)
    if annotations is not None and max(height, width) <= MAX_ANNOTATED_CELLS:
        is_dark = np.asarray(image.norm(values)) > 0.55
        for row, column in np.argwhere(annotations).tolist():
            text = axes.text(column, row, f"{annotations[row, column]:g}", ha="center", va="center")
            text.set(color="white" if is_dark[row, column] else "black", in_layout=False, fontsize=8)
    return axes


def plot_score_bars(scores: Mapping[str, float], colours: Sequence[str] | str = BLUE) -> Axes:
    """Plots a labelled horizontal bar for each of `scores`, which are fractions by name."""
    axes, positions = create_axes(len(scores)), range(len(scores))
    bars = axes.barh(positions, list(scores.values()), 0.65, color=colours)
    axes.bar_label(bars, fmt="{:.1%}", padding=3, fontsize=8)
    axes.set_yticks(positions, [truncate_label(name) for name in scores])
    axes.set(xlim=(0, 1.12), ylim=(len(scores) - 0.4, -0.6))
    set_percent_ticks(axes.xaxis)
    return axes
