"""The monitor's page: one HTML file with a machine's state, its trends and its envelope spectra."""

import math
from pathlib import Path

import numpy as np

from fedslim_app.reports.templating import render_template
from fedslim_app.reports.trend_charts import Marker, Timeline, TrendChart
from tasks.monitoring.envelope import ROW_SCALE, get_max_order
from tasks.monitoring.history import History
from tasks.monitoring.limits import BEARING_LINES, INDICATORS
from tasks.monitoring.snapshot import ASSUMED_RPM
from tasks.monitoring.spectrum import get_velocity_band
from tasks.monitoring.states import ALARM_INDEX, WARNING_INDEX, State

FILE_SIGNATURE = '<meta name="generator" content="fedslim monitor">'
MAX_ROW_COUNT = 100
MIN_LOG_SNR, MAX_LOG_SNR = 1.2, 6  # the envelope spectrum's colour scale; noise stays near the minimum

type ChartSection = tuple[str, str, list[TrendChart]]  # title, caption and charts; hidden if it has none


def _plot_health_index(history: History, timeline: Timeline) -> ChartSection:
    series = {
        "faint": np.array([verdict.deviation for verdict in history.verdicts], float),
        "trend": np.array([verdict.health_index for verdict in history.verdicts], float),
    }
    limits = [Marker(WARNING_INDEX, "warning", "warning"), Marker(ALARM_INDEX, "alarm", "alarm")]
    caption = (
        "The dark line is the health index, and the grey one each snapshot's own deviation. "
        "The background is blue for the baseline, yellow for a warning, red for an alarm and grey for a stop."
    )
    if not timeline.has_times:
        caption += " Snapshots are shown by number, since their times are not all known and in order."
    elif timeline.zone_name:
        caption += f" Times are in {timeline.zone_name}."
    chart = timeline.plot_trend("Health index", series, rules=limits, min_y_limit=ALARM_INDEX, is_wide=True)
    return chart.title, caption, [chart]


def _plot_indicators(history: History, timeline: Timeline) -> ChartSection:
    values = (score for verdict in history.verdicts for score in verdict.evidence.values())
    scores = np.fromiter((math.nan if score is None else score for score in values), float)
    by_name = dict(zip(INDICATORS, scores.reshape(len(history.verdicts), -1).T, strict=True))
    max_score, limits = float(np.nanmax(scores, initial=1.5)), [Marker(1, "limit", "warning")]
    charts = []
    for name in dict.fromkeys([*BEARING_LINES, "shaft", "harmonics", "electrical", *INDICATORS]):
        if not np.isnan(by_name[name]).all():
            title, series = INDICATORS[name].title.removeprefix("the ").capitalize(), {"trend": by_name[name]}
            charts.append(timeline.plot_trend(title, series, rules=limits, min_y_limit=max_score))
    caption = "Each is 0 as in the baseline, and 1 at the limit that was learned from it."
    return "Evidence of each fault", caption, charts


def _plot_envelope_spectra(history: History, timeline: Timeline) -> ChartSection:
    bearing, title = history.bearing, "Envelope spectrum over time"
    if not any(history.envelopes):
        return title, "", []
    y_limit = get_max_order(bearing) * (1 if history.rpm else ASSUMED_RPM / 60)
    rules = [
        Marker(order, name if harmonic == 1 else "", name)
        for name in BEARING_LINES
        for harmonic in (1, 2, 3)
        if bearing and (order := harmonic * getattr(bearing, name)) < y_limit
    ]
    caption = (
        f"Upwards, the {'order: times in one turn of the shaft' if history.rpm else 'frequency in Hz'}. "
        "The darker, the higher a line stands over the noise. A bearing fault shows at its order and that "
        "order's multiples. "
    )
    caption += "Dashes mark them." if bearing else "Give the speed and the bearing to have them marked."
    value_range = (MIN_LOG_SNR * ROW_SCALE, MAX_LOG_SNR * ROW_SCALE)
    return title, caption, [timeline.plot_spectrogram(title, history.envelopes, value_range, y_limit, rules)]


def _plot_levels(history: History, timeline: Timeline) -> ChartSection:
    rows = [(verdict.rms, verdict.velocity, verdict.rpm) for verdict in history.verdicts]
    rms, velocity, rpm = np.array(rows, float).T
    low_hz, high_hz = get_velocity_band(history.rpm)
    levels = {"RMS, in the baseline's unit": rms}
    levels[f"Velocity RMS from {low_hz} to {high_hz:,} Hz, in mm/s"] = velocity
    if len(np.unique(rpm[rpm > 0])) > 1:
        levels["Speed, in r/min"] = rpm
    charts = [
        timeline.plot_trend(title, {"trend": level}) for title, level in levels.items() if (level > 0).any()
    ]
    return "Levels", "Of the sensor with the highest level.", charts


def render_monitor_page(history: History, table_name: str) -> str:
    """Returns the page as HTML. Its footer points to the CSV file `table_name`."""
    verdicts, last = history.verdicts, history.verdicts[-1]
    last_running = next((verdict for verdict in reversed(verdicts) if verdict.state != State.STOPPED), last)
    timeline = Timeline([verdict.time for verdict in verdicts], [verdict.state for verdict in verdicts])
    plotters = (_plot_health_index, _plot_indicators, _plot_envelope_spectra, _plot_levels)
    return render_template(
        "monitor",
        history=history,
        machine_name=Path(history.source).resolve().name,
        subtitle_parts=[
            history.source,
            f"{len(verdicts):,} snapshots",
            history.rpm and f"{history.rpm:,.0f} r/min",
            history.bearing and f"bearing {history.bearing}",
        ],
        summary=history.summary(),
        key_figures={
            "State": history.state
            + (", now stopped" if last.state == State.STOPPED != history.state else ""),
            "Since": history.since.when,
            "Diagnosis": history.label,
            "Health index": f"{last.health_index:.2f}",
            "Velocity": last_running.velocity and f"{last_running.velocity:.3g} mm/s",
            "Last snapshot": last.when,
        },
        sections=[plot(history, timeline) for plot in plotters],
        changes=history.changes(),
        max_row_count=MAX_ROW_COUNT,
        table_name=table_name,
    )
