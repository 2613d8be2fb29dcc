"""Monitors the public runs to failure, beside two controls that watch only the overall level.

No onset of damage is documented for these runs, so a false alarm is a warning that ends before the run does.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer

from simulations.benchmarks.commands import FEDSLIM
from tasks.monitoring.timestamps import parse_time_in_name, to_seconds
from tasks.readers import read_signal
from tasks.readers.listing import format_plain_table

IMS_OPTIONS = {
    "sample-rate": 20_480,
    "rpm": 2000,
    "bearing": "outer=7.0921 inner=8.9079 ball=8.395 cage=0.4433",
}
IMS_CHANNEL_COUNT = 4
FEMTO_BEARING = "balls=13 ball-diameter=3.5 pitch-diameter=25.6"
FEMTO_RPM = {"Bearing1_1": 1800, "Bearing2_2": 1650, "Bearing3_1": 1500}
LAST_BASELINE_NUMBER = 150
COLUMNS = ["Run", "Rule", "First", "Lasting from", "Minutes to the end", "False alarms"]


class Series(NamedTuple):
    """The snapshots of one run to failure."""

    name: str
    directory: Path
    numbers: list[int]  # of its files in the full series, of which `directory` may hold a part
    interval_minutes: float  # between consecutive numbers
    channels: list[int]
    options: dict[str, Any]  # for `fedslim monitor`


def find_series(data: Path) -> Iterator[Series]:
    """Yields each channel of `data`/ims, and each run in `data`/femto."""
    times = (parse_time_in_name(path.name) for path in sorted((data / "ims").iterdir()))
    seconds = [to_seconds(time) for time in times if time]
    numbers = [round((second - seconds[0]) / 600) + 1 for second in seconds]
    for index in range(IMS_CHANNEL_COUNT):
        options = IMS_OPTIONS | {"channels": f"ch{index + 1}"}
        yield Series(f"ims-{index + 1}", data / "ims", numbers, 10, [index], options)
    for name, rpm in FEMTO_RPM.items():
        directory = data / "femto" / name
        numbers = [int(re.sub(r"\D", "", path.stem)) for path in sorted(directory.glob("acc_*.csv"))]
        yield Series(name, directory, numbers, 1 / 6, [0, 1], {"rpm": rpm, "bearing": FEMTO_BEARING})


def score_flags(flags: np.ndarray, numbers: np.ndarray, interval_minutes: float) -> list[str]:
    """Returns the last four of COLUMNS for boolean `flags`, one for each of the snapshot `numbers`."""
    onsets = numbers[np.diff(flags.astype(int), prepend=0) > 0]
    first_onset = str(onsets[0]) if len(onsets) else "never"
    if not flags[-1]:
        return [first_onset, "never", "-", str(len(onsets))]
    lead_minutes = (numbers[-1] - onsets[-1]) * interval_minutes
    return [first_onset, str(onsets[-1]), f"{lead_minutes:,.0f}", str(len(onsets) - 1)]


def evaluate_series(series: Series, model: Path, output_directory: Path) -> list[list[str]]:
    """Monitors the series, prints the faults that were named, and returns a row of COLUMNS for each rule."""
    baseline_count = sum(number <= LAST_BASELINE_NUMBER for number in series.numbers)
    options = {"baseline-first": baseline_count, "out": output_directory / series.name, "format": "json"}
    command = [FEDSLIM, "monitor", str(model), str(series.directory)]
    command += [f"--{key}={value}" for key, value in (series.options | options).items()]
    process = subprocess.run(command, capture_output=True)
    if not process.stdout:
        sys.exit(process.stderr.decode())
    verdicts = pd.DataFrame(json.loads(process.stdout), index=series.numbers)
    signals = (read_signal(Path(file)) for file in verdicts["file"])
    levels = np.array([signal.read(0, signal.length, series.channels).std(1) for signal in signals])
    # The controls can't detect a stop, so no rule is scored on those snapshots.
    is_scored = ~verdicts["state"].isin(["baseline", "stopped"]).to_numpy()
    scored, baseline = verdicts[is_scored], levels[:baseline_count]
    flags = {"monitor: warning": scored["state"] != "healthy", "monitor: alarm": scored["state"] == "alarm"}
    limits = {
        "2 x level": 2 * baseline.mean(0),
        "mean + 3 sd": baseline.mean(0) + 3 * baseline.std(0, ddof=1),
    }
    for rule, limit in limits.items():
        flags[rule] = (levels[is_scored] > limit).any(1)
        flags[f"{rule}, 2 of 3"] = np.convolve(flags[rule], np.ones(3))[: len(scored)] >= 2
    stops = verdicts.index[verdicts["state"] == "stopped"].tolist() or "never"
    by_label = scored[scored["confidence"] > 0].groupby("label", sort=False)
    faults = ", ".join(f"{label} from {rows.index[0]} ({len(rows)} times)" for label, rows in by_label)
    print(f"{series.name}: last running {scored.index[-1]}; stopped {stops}; named {faults or 'nothing'}")
    return [
        [series.name, rule, *score_flags(np.array(values), np.array(scored.index), series.interval_minutes)]
        for rule, values in flags.items()
    ]


def main(model: Path, data: Path, out: Path) -> None:
    """DATA holds the directories ims and femto. Each run's page goes into OUT."""
    rows = [row for series in find_series(data) for row in evaluate_series(series, model, out)]
    print(format_plain_table(COLUMNS, rows))


if __name__ == "__main__":
    typer.run(main)
