"""Lays out charts over time for inline SVG. Matplotlib would take most of a monitor update's time."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from tasks.monitoring.ordering import CLOCK_JUMP_SECONDS
from tasks.monitoring.timestamps import to_seconds

WIDE_PIXELS, NARROW_PIXELS = 1200, 390
MINUTE, HOUR, DAY = 60, 3600, 86400
TICK_SECONDS = (
    *(1, 5, 15, MINUTE, 5 * MINUTE, 15 * MINUTE),
    *(HOUR * hours for hours in (1, 3, 6, 12)),
    *(DAY * days for days in (1, 2, 4, 7, 14, 28, 91, 182, 365)),
)
GRADIENT_RGB = np.array([(255, 255, 255), (198, 219, 239), (66, 146, 198), (8, 69, 148), (4, 16, 48)])
NO_DATA_RGB = (228, 231, 235)
SHADE_COUNT = 15  # a short palette keeps the PNG small


class Marker(NamedTuple):
    """A tick or a horizontal rule, at a position along one axis."""

    position: float
    text: str
    css_class: str = ""


@dataclass
class TrendChart:
    """The content of templates/chart.html.md. Positions are in pixels from the top left corner."""

    title: str
    width: int
    height: int
    y_limit: float  # the value at `top`; the value at `bottom` is 0
    x_ticks: list[Marker] = field(default_factory=list)
    y_ticks: list[Marker] = field(default_factory=list)
    rules: list[Marker] = field(default_factory=list)
    spans: list[tuple[float, float, str]] = field(default_factory=list)  # left edge, width and state
    paths: dict[str, str] = field(default_factory=dict)  # SVG path data by CSS class
    png: bytes = b""

    def __post_init__(self) -> None:
        self.left, self.right, self.top, self.bottom = 52, self.width - 14, 10, self.height - 24
        self.is_wide = self.width == WIDE_PIXELS

    def to_y(self, values: np.ndarray | float) -> np.ndarray:
        """Converts data values to vertical positions."""
        return self.bottom - np.multiply(values, (self.bottom - self.top) / self.y_limit)

    def set_y_axis(self, max_tick_count: int, rules: Sequence[Marker]) -> None:
        """Sets `y_ticks` to round values, and `rules` from markers whose positions are data values."""
        values = np.arange(0, self.y_limit, compute_tick_step(self.y_limit, max_tick_count))
        self.y_ticks = [Marker(float(self.to_y(value).round(1)), f"{value:.4g}") for value in values]
        self.rules = [rule._replace(position=float(self.to_y(rule.position).round(1))) for rule in rules]


def compute_tick_step(span: float, max_count: int) -> float:
    """Returns the least 1, 2 or 5 times a power of ten that divides `span` into at most `max_count` steps."""
    power = 10 ** math.floor(math.log10(span / max_count))
    return next(step for step in (power, 2 * power, 5 * power, 10 * power) if span / step <= max_count)


class Timeline:
    """The horizontal axis of snapshots: their times if all are known and ordered, else their numbers."""

    def __init__(self, times: Sequence[datetime | None], states: Sequence[str]) -> None:
        seconds = [to_seconds(time) for time in times if time]
        is_ordered = all(0 <= second - first < CLOCK_JUMP_SECONDS for first, second in pairwise(seconds))
        self.has_times = is_ordered and len(seconds) == len(times) and len(set(seconds)) > 0.9 * len(times)
        self.zone_name = f"UTC{times[-1]:%:z}" if times[-1] and times[-1].tzinfo else ""
        utc_offset = (times[-1] and times[-1].utcoffset()) or timedelta()
        local_seconds = np.array(seconds) + utc_offset.total_seconds()
        self.positions = local_seconds if self.has_times else np.arange(1.0, len(times) + 1)
        gaps = np.diff(self.positions)
        self.median_gap = float(np.median(gaps)) if len(gaps) else 1
        self.start = self.positions[0] - self.median_gap / 2
        self.stop = self.positions[-1] + self.median_gap / 2
        self.edges = np.r_[self.start, self.positions[:-1] + gaps / 2, self.stop]
        self.state_runs = [(state, len(list(run))) for state, run in groupby(states)]

    def _to_x(self, positions: np.ndarray, chart: TrendChart) -> np.ndarray:
        return chart.left + (positions - self.start) / (self.stop - self.start) * (chart.right - chart.left)

    def _set_x_axis(self, chart: TrendChart) -> None:
        span, max_count = self.stop - self.start, chart.width // 110
        step = max(compute_tick_step(span, max_count + 2), 1)
        if self.has_times:
            steps = (*TICK_SECONDS, DAY * compute_tick_step(span / DAY, max_count))
            step = next(seconds for seconds in steps if span / seconds <= max_count)
        positions = step * np.arange(math.ceil(self.start / step), self.stop // step + 1)
        date_format = "%Y-%m-%d" if chart.is_wide or step > 28 * DAY else "%b %d"
        time_format = date_format if step >= DAY else "%b %d %H:%M" if step >= HOUR else "%H:%M:%S"
        for position, x in zip(positions, self._to_x(positions, chart).round(1).tolist(), strict=True):
            time = datetime(1970, 1, 1) + timedelta(seconds=position)
            chart.x_ticks.append(Marker(x, f"{time:{time_format}}" if self.has_times else f"{position:,.0f}"))

    def _build_path(self, values: np.ndarray, chart: TrendChart) -> str:
        """Returns SVG path data through the minimum and maximum of each pixel column, with gaps at NaN."""
        indices = np.flatnonzero(~np.isnan(values))
        if not len(indices):
            return ""
        x = self._to_x(self.positions[indices], chart).round().astype(int)
        y = chart.to_y(values[indices]).round().astype(int)
        starts = np.flatnonzero(np.diff(x, prepend=-1))
        commands = np.where((np.diff(indices, prepend=-2) > 1)[starts], "M", "L")
        columns = (commands, x[starts], np.maximum.reduceat(y, starts), np.minimum.reduceat(y, starts))
        segments = zip(*(column.tolist() for column in columns), strict=True)
        return "".join(f"{command}{x} {bottom}V{top}" for command, x, bottom, top in segments)

    def plot_trend(
        self,
        title: str,
        series: Mapping[str, np.ndarray],
        *,
        rules: Sequence[Marker] = (),
        min_y_limit: float = 0,
        is_wide: bool = False,
    ) -> TrendChart:
        """Plots `series`, which has arrays of shape (snapshot_count,) by CSS class, over the states."""
        width, height = (WIDE_PIXELS, 260) if is_wide else (NARROW_PIXELS, 170)
        max_value = max(min_y_limit, *(np.nanmax(values, initial=0) for values in series.values()))
        chart = TrendChart(title, width, height, 1.08 * (max_value or 1))
        self._set_x_axis(chart)
        chart.set_y_axis(5, rules)
        chart.paths = {css_class: self._build_path(values, chart) for css_class, values in series.items()}
        run_edges = self.edges[np.cumsum([0, *(length for _, length in self.state_runs)])]
        x_ranges = pairwise(self._to_x(run_edges, chart).round(1).tolist())
        for (left, right), (state, _) in zip(x_ranges, self.state_runs, strict=True):
            if right > left and state != "healthy":
                chart.spans.append((left, round(right - left, 1), state))
        return chart

    def plot_spectrogram(
        self,
        title: str,
        spectra: Sequence[bytes | None],
        value_range: tuple[float, float],
        y_limit: float,
        rules: Sequence[Marker],
    ) -> TrendChart:
        """Plots each snapshot's uint8 spectrum from 0 up to `y_limit`, white to dark over `value_range`."""
        chart = TrendChart(title, WIDE_PIXELS, 420, y_limit)
        self._set_x_axis(chart)
        chart.set_y_axis(8, rules)
        column_count, bin_count = chart.right - chart.left, len(next(filter(None, spectra)))
        centres = self.start + (np.arange(column_count) + 0.5) / column_count * (self.stop - self.start)
        nearest = np.searchsorted(self.edges, centres) - 1
        # Where the logger paused, no snapshot is near, and the column shows NO_DATA_RGB.
        max_distance = max(3 * self.median_gap, centres[1] - centres[0])
        is_near = np.abs(self.positions[nearest] - centres) <= max_distance
        shade_of_value = np.interp(np.arange(256), value_range, (0, SHADE_COUNT - 1)).round()
        shades = np.full((bin_count, column_count), SHADE_COUNT, np.uint8)
        for column in np.flatnonzero(is_near):
            if spectrum := spectra[nearest[column]]:
                shades[::-1, column] = shade_of_value[np.frombuffer(spectrum, np.uint8)]
        gradient = [np.interp(np.linspace(0, 4, SHADE_COUNT), range(5), part) for part in GRADIENT_RGB.T]
        image, png = Image.fromarray(shades), io.BytesIO()
        image.putpalette(np.vstack([np.transpose(gradient), NO_DATA_RGB]).astype(np.uint8).tobytes())
        image.save(png, "PNG", compress_level=1)
        chart.png = png.getvalue()
        return chart
