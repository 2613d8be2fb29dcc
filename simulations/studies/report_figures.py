"""A comparison's figures. A method has the same colour and marker in all figures of a setting.

Where a function takes a `suffix`, it appends that to the figure's file name.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedslim_app.reports import drawing
from fedslim_app.reports.drawing import BLUE, GREY, ORANGE, Chart, render_chart, truncate_label
from fedslim_app.results.score_names import SCORES
from simulations.studies.statistics import compute_mean_and_std
from simulations.studies.study import SettingValue, format_value
from simulations.studies.summary import ArmResults, SettingResults, list_rows

NOISE_KEYS = ("snr-db", "test-snr-db")
# By the name in titles: the key in results.csv, the axis label, and the label on the radar chart.
COST_AXES = {
    "size": ("nonzero_parameters", "Non-zero parameters", "Small"),
    "bytes": ("traffic_bytes", "Bytes up and down for a site, over the run", "Few bytes"),
}
MAX_RADAR_METHODS = 8


def _compute_error_bar(row: ArmResults, score: str) -> tuple[float, float]:
    mean, std = compute_mean_and_std(row.get_values(score))
    return np.nan if mean is None else mean, std or 0


def _render_setting_chart(axes: Axes, name: str, title: str, caption: str, group: SettingResults) -> Chart:
    axes.set_title(f"at {truncate_label(group.setting, 60)}" if group.setting else "", color=GREY)
    return render_chart(axes, name, title, caption, simulated=group.simulated)


def _select_score(group: SettingResults) -> str:
    return "rare_recall" if any(row.get_values("rare_recall") for row in group.rows) else "accuracy"


def plot_seeds(group: SettingResults, suffix: str) -> Chart:
    """Plots each arm's rare recall, or else its accuracy: the mean as a bar, and each seed as a dot."""
    score, axes = _select_score(group), drawing.create_axes(len(group.rows))
    for index, row in enumerate(group.rows):
        colour = {"lead": BLUE, "control": GREY}.get(row.role, ORANGE)
        axes.barh(index, _compute_error_bar(row, score)[0], 0.65, color=colour, alpha=0.75)
        values = list(row.get_values(score).values())
        axes.plot(values, [index] * len(values), "o", color="black", markersize=3, clip_on=False)
    axes.set_yticks(range(len(group.rows)), [truncate_label(row.arm.method, 34) for row in group.rows])
    axes.set(xlim=(0, 1.02), ylim=(len(group.rows) - 0.4, -0.6))
    drawing.set_percent_ticks(axes.xaxis)
    caption = "Bars are means and dots are seeds. The method under study is blue, and controls are grey."
    return _render_setting_chart(axes, f"seeds{suffix}", SCORES[score], caption, group)


def plot_score_against_cost(cost: str, group: SettingResults, suffix: str) -> Chart:
    """Plots each arm's rare recall, or else its accuracy, against `cost`, which is a key of COST_AXES."""
    (key, x_label, _), score = COST_AXES[cost], _select_score(group)
    axes, handles = drawing.create_axes(xscale="log"), {}
    for index, row in enumerate(group.rows):
        fill = "none" if row.role == "control" else "full"
        style = drawing.get_series_style(index, fillstyle=fill, markersize=7, linestyle="", elinewidth=1)
        x = max(row.compute_mean(key) or 0, 1)
        handles[row.arm.method] = axes.errorbar(x, *_compute_error_bar(row, score), **style)[0]
    left, right = axes.get_xlim()
    axes.set(xlabel=x_label, ylabel=SCORES[score], xlim=(left / 1.6, right * 1.6), ylim=(-0.04, 1.04))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right / left < 50 else (1,)))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    drawing.set_percent_ticks(axes.yaxis)
    drawing.add_legend(axes, handles)
    caption = "Up and left is better. Bars are a standard deviation; controls are hollow."
    name, title = f"{score.replace('_', '-')}-against-{cost}{suffix}", f"{SCORES[score]} against {cost}"
    return _render_setting_chart(axes, name, title, caption, group)


def plot_radar(group: SettingResults, suffix: str) -> Chart | None:
    """Plots the scores and inverse costs of the first arms that are no controls. Returns None if all are."""
    indices = [index for index, row in enumerate(group.rows) if row.role != "control"][:MAX_RADAR_METHODS]
    if not (rows := [group.rows[index] for index in indices]):
        return None
    spokes = {
        name: np.array([row.compute_mean(score) or 0 for row in rows])
        for score, name in SCORES.items()
        if any(row.get_values(score) for row in rows)
    }
    for key, _, name in COST_AXES.values():
        costs = np.array([max(row.compute_mean(key) or 0, 1) for row in rows])
        spokes[name] = costs.min() / costs
    axes, handles = drawing.create_axes(projection="polar", theta_offset=np.pi / 2, theta_direction=-1), {}
    angles = np.linspace(0, 2 * np.pi, len(spokes) + 1)
    for index, row, values in zip(indices, rows, np.transpose(list(spokes.values())), strict=True):
        style = drawing.get_series_style(index, markersize=4, linewidth=2.2 if row.role == "lead" else 1.1)
        (handles[row.arm.method],) = axes.plot(angles, [*values, values[0]], **style)
    axes.set_xticks(angles[:-1], [name.replace("-p", "-\np") for name in spokes])
    axes.set_yticks([0.25, 0.5, 0.75, 1], ["", "50%", "", "100%"], color=GREY, fontsize=7)
    axes.set_ylim(0, 1.04)
    axes.tick_params("x", pad=10)
    axes.spines["polar"].set_visible(False)
    drawing.add_legend(axes, handles)
    caption = (
        "Further out is better. Size and bytes are the lowest among these methods over each one's own. "
        f"At most {MAX_RADAR_METHODS} methods are drawn, and no control."
    )
    return _render_setting_chart(axes, f"radar{suffix}", "All at once", caption, group)


def _group_series(key: str, groups: Sequence[SettingResults]) -> dict[str, dict[SettingValue, ArmResults]]:
    """Groups the rows that differ only in `key`: by their label without it, and then by its value."""
    series: dict[str, dict[SettingValue, ArmResults]] = {}
    for row in list_rows(groups):
        setting, tuning = dict(row.arm.setting), dict(row.arm.tuning)
        if (value := setting.pop(key, tuning.pop(key, None))) is not None:
            series.setdefault(replace(row.arm, setting=setting, tuning=tuning).label, {})[value] = row
    return series


def plot_sweep(key: str, score: str, groups: Sequence[SettingResults]) -> Chart | None:
    """Plots `score` against the values of the swept `key`. Returns None if no series has two points."""
    series = _group_series(key, groups)
    if not any(sum(bool(row.get_values(score)) for row in rows.values()) > 1 for rows in series.values()):
        return None
    # Numbers ascend, and strings follow in their order. Unset noise is then beside the weakest noise.
    values = list(dict.fromkeys(value for rows in series.values() for value in rows))
    values.sort(key=lambda value: np.inf if isinstance(value, str) else value)
    axes, handles = drawing.create_axes(), {}
    for index, (label, rows) in enumerate(series.items()):
        points = sorted((values.index(value), *_compute_error_bar(row, score)) for value, row in rows.items())
        linestyle = "--" if next(iter(rows.values())).role == "control" else "-"
        style = drawing.get_series_style(index, markersize=4, linestyle=linestyle, elinewidth=0.8)
        handles[label] = axes.errorbar(*np.transpose(points), **style)[0]
    labels = [truncate_label(format_value(value)) for value in values]
    rotation, alignment = (30, "right") if sum(map(len, labels)) > 36 else (0, "center")
    axes.set_xticks(range(len(values)), labels, rotation=rotation, ha=alignment)
    quantity, x_label = ("noise", f"Signal to noise in dB ({key})") if key in NOISE_KEYS else (key, key)
    bottom, top = axes.get_ylim()
    axes.set(xlabel=x_label, ylabel=SCORES[score], ylim=(max(bottom, -0.03), min(top, 1.03)))
    drawing.set_percent_ticks(axes.yaxis)
    drawing.add_legend(axes, handles)
    name, title = f"{score.replace('_', '-')}-against-{key}", f"{SCORES[score]} against {quantity}"
    caption = "Means, with a standard deviation over seeds. Controls are dashed."
    return render_chart(axes, name, title, caption, simulated=any(group.simulated for group in groups))
