import io
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image

from fedslim_app.reports.trend_charts import SHADE_COUNT, Marker, Timeline, compute_tick_step


def build_timeline(hours, states=None):
    times = [datetime(2026, 3, 1) + timedelta(hours=hour) for hour in hours]
    return Timeline(times, states or ["healthy"] * len(times))


@pytest.mark.parametrize(("span", "max_count", "expected"), [(10, 5, 2), (11, 5, 5), (0.3, 8, 0.05)])
def test_compute_tick_step_returns_least_round_step(span, max_count, expected):
    assert compute_tick_step(span, max_count) == pytest.approx(expected)


def test_plot_trend_positions_values_rules_and_states():
    timeline = build_timeline(range(4), ["baseline", "healthy", "alarm", "alarm"])
    chart = timeline.plot_trend("", {"trend": np.array([0, 1, np.nan, 2])}, rules=[Marker(1, "limit")])
    # The plot area spans x from 52 to 376, and y from 146 (value 0) to 10 (value 2.16).
    assert chart.paths == {"trend": "M92 146V146L174 83V83M336 20V20"}
    assert chart.rules == [Marker(83, "limit")]
    assert chart.spans == [(52, 81, "baseline"), (214, 162, "alarm")]
    assert chart.x_ticks[1] == Marker(335.5, "Mar 01 03:00")


def test_timeline_numbers_snapshots_if_times_are_unordered():
    chart = build_timeline([0, 2, 1]).plot_trend("", {"trend": np.ones(3)})
    assert [tick.text for tick in chart.x_ticks] == ["1", "2", "3"]


def test_plot_spectrogram_puts_first_bin_at_bottom_and_marks_pauses():
    timeline = build_timeline([0, 1, 2, 22])
    chart = timeline.plot_spectrogram("", [bytes([200, 0])] * 3 + [bytes([0, 200])], (0, 200), 10, [])
    shades, darkest = np.array(Image.open(io.BytesIO(chart.png))), SHADE_COUNT - 1
    assert shades[:, [0, shades.shape[1] // 2, -1]].T.tolist() == [
        [0, darkest],
        [SHADE_COUNT] * 2,
        [darkest, 0],
    ]
