"""Builds a signal from a reader's columns, with a note on each column that is excluded."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from tasks.errors import FedslimError
from tasks.readers import fields, roles, sensor_units, survey, time_axis, timestamps
from tasks.readers.names import find_matching_names, normalize_name
from tasks.readers.roles import AXES
from tasks.readers.signal import Signal
from tasks.readers.table import MAX_COLUMNS, MAX_TEXTS, Column
from tasks.readers.tachometer import Tachometer, find_pulses
from tasks.readers.units import RPM_PER_UNIT

# Every command prints these, so they name the option of each.
CHANNELS_ADVICE = (
    "Name the channels in a manifest's `channels` column or, except for training and --uploads, "
    "with --channels COLUMN (SENSOR=COLUMN for a model with several sensors)."
)
RATE_ADVICE = (
    "Give it in a manifest's `sample_rate` column, or with --sample-rate HZ "
    "(for training, --set sample-rate=HZ)."
)


def assemble_signal(
    path: Path, columns: list[Column], requested_names: Sequence[str], notes: list[str]
) -> Signal:
    """Returns the signal of the sensors in `columns`, and of any other column in `requested_names`."""
    if not 0 < len(columns := [column for column in columns if column.length]) <= MAX_COLUMNS:
        raise FedslimError(f"it has {f'over {MAX_COLUMNS} columns' if columns else 'no array of samples'}.")
    for first in range(4):
        columns = time_axis.join_clock(columns, first)
    sensor_units.clear_direction_letters(columns)
    roles.assign_roles(columns)
    candidates = [column for column in columns if column.role == roles.SENSOR]
    sensor_units.infer_units(candidates)
    for duplicate in sensor_units.find_duplicates(candidates, requested_names):
        duplicate.role = roles.DUPLICATE
    _assign_default_names(columns, notes)
    sensors = _select_sensors(columns, requested_names)
    excluded = [column for column in columns if column not in sensors]
    for role in dict.fromkeys(column.role for column in excluded if column.role not in AXES):
        content = "a series of another length or rate" if role == roles.SENSOR else role
        names = _format_names([column for column in excluded if column.role == role])
        notes.append(f"Left out, as holding {content}: {names}.")
    peers = [column for column in excluded if column.length == sensors[0].length]
    rate, breaks = _find_rate_and_breaks(sensors[0], peers, notes)
    signal = _build_signal(path, sensors, rate, notes)
    signal = _add_start_time(signal, sensors[0], peers)
    signal = replace(signal, rpm=fields.parse_header_rpm(sensors[0].fields))
    signal = _add_labels_and_speeds(signal, peers, breaks, notes)
    signal = _add_tachometer(signal, [column for column in columns if column.length == signal.length], notes)
    return replace(signal, notes=tuple(notes), breaks=np.array(sorted(breaks), int))


def _assign_default_names(columns: list[Column], notes: list[str]) -> None:
    """Numbers the possible sensors, so that no channel's name depends on the samples of another."""
    candidates = [column for column in columns if column.role in (roles.SENSOR, *roles.SAMPLE_ROLES)]
    if unnamed := [column for column in candidates if not column.name]:
        if len(candidates) > 1:
            counts = {column: survey.estimate_finite_count(column) for column in candidates}
            candidates = [column for column in candidates if 20 * counts[column] > max(counts.values())]
        names = [f"ch{number}" for number in range(1, len(candidates) + 1)]
        if len(candidates) == 3 and all(column in unnamed for column in candidates):
            notes.append("Its three channels have no names, and are called X, Y and Z in order.")
            names = ["X", "Y", "Z"]
        for column, name in zip(candidates, names, strict=True):
            column.name = column.name or name
    for number, column in enumerate(columns, 1):
        column.name = column.name or ("" if column.role in (roles.SENSOR, *AXES) else f"column {number}")


def _find_columns(name: str, columns: list[Column], allow_partial: bool = True) -> list[Column]:
    indices = find_matching_names(name, [column.name for column in columns], allow_partial=allow_partial)
    return [columns[index] for index in indices]


def _select_sensors(columns: list[Column], requested_names: Sequence[str]) -> list[Column]:
    """Returns the sensors of one length and rate, and then any other columns that are requested."""
    sensors = [c for c in columns if c.role == roles.SENSOR] or [c for c in columns if c.role == roles.GYRO]
    # `X` is no request for a scope's X axis or for `gyro_x`, but `temp` is one for `Oil temp`.
    numeric = [
        c for c in columns if c.fetch and not c.texts and not (c.role in AXES and c.name in ("x", "X"))
    ]
    for name in requested_names:
        allow_partial = roles.get_named_role(name) not in ("", roles.SENSOR)
        if not _find_columns(name, sensors, allow_partial):
            sensors += [c for c in _find_columns(name, numeric, allow_partial) if c not in sensors]
    shapes = {column: (column.length, fields.parse_header_rate(column.fields)[0]) for column in sensors}
    groups = [[c for c in sensors if shapes[c] == shape] for shape in dict.fromkeys(shapes.values())]
    match_counts = [sum(bool(_find_columns(name, group)) for name in requested_names) for group in groups]
    groups = [group for group, count in zip(groups, match_counts, strict=True) if count == max(match_counts)]
    # A series that is far shorter than the others is a summary or a slow process value.
    max_length = max(column.length for column in (chain(*groups) if any(match_counts) else columns))
    if not (groups := [group for group in groups if 10 * group[0].length > max_length]):
        contents = "; ".join(
            f"{c.name or 'it'} holds {c.role}" for c in columns[:8] if c.role != roles.SENSOR
        )
        advice = f" {CHANNELS_ADVICE}" if any(column.name for column in numeric) else ""
        raise FedslimError(f"no sensor's waveform is found: {contents}.{advice}")
    if len(groups) > 1:
        preferred = {
            c for c in sensors if c.name in ("data", "signal") or roles.get_named_role(c.name) == roles.SENSOR
        }
        groups = [group for group in groups if preferred.intersection(group)] or groups
    if len(groups) > 1:
        contents = "; ".join(f"{_format_names(group)} ({group[0].length:,} samples)" for group in groups[:8])
        raise FedslimError(f"it holds series of different lengths or rates: {contents}. {CHANNELS_ADVICE}")
    return groups[0]


def _find_rate_and_breaks(
    sensor: Column, peers: list[Column], notes: list[str]
) -> tuple[float | None, set[int]]:
    header_rate, is_rounded, reasons = fields.parse_header_rate(sensor.fields)
    timings = {column: time_axis.read_timing(column) for column in peers if column.role in AXES}
    selected = [timing for timing in timings.values() if timing.rate]
    # A time column outranks a counter, whose restarts may be wraps.
    selected = selected or [
        t for column, t in timings.items() if column.role != roles.COUNTER and t.resolves_gaps
    ]
    selected = selected or list(timings.values())
    # A coarse wall clock beside a finer one would break the recording at each of its ticks.
    selected = (fine_timings := [timing for timing in selected if timing.resolves_gaps]) or selected
    measured_rates, reasons = [t.rate for t in selected], (*reasons, *(t.rejection_reason for t in selected))
    rates = [*measured_rates, header_rate] if is_rounded else [header_rate, *measured_rates]
    known_rates = [rate for rate in rates if rate]
    if known_rates and (max_rate := max(known_rates)) > 1.01 * (min_rate := min(known_rates)):
        notes.append(f"Its header and its time columns give rates from {min_rate:g} to {max_rate:g} Hz.")
        known_rates, reasons = ([], ("they disagree",)) if max_rate > 1.05 * min_rate else (known_rates, ())
    if reasons and not known_rates:
        notes.append(f"It gives no trustworthy rate: {'; '.join(dict.fromkeys(reasons))}. {RATE_ADVICE}")
    rows = chain(() if fine_timings else sensor.gap_rows, *(timing.breaks for timing in selected))
    if breaks := {row for row in rows if 0 < row < sensor.length}:
        parts = f"{len(breaks) + 1:,} parts, the first ending at sample {min(breaks):,}"
        notes.append(f"Gaps or time restarts split it into {parts}; no window crosses them.")
    return known_rates[0] if known_rates else None, breaks


def _build_signal(path: Path, columns: list[Column], rate: float | None, notes: list[str]) -> Signal:
    """Returns a signal of the sensors that are not empty."""
    (missing, flat), length = survey.find_missing_and_flat_spans(columns), columns[0].length
    finite_counts = {column: length - int(np.diff(spans).sum()) for column, spans in missing.items()}
    if not (sensors := [c for c in columns if 20 * finite_counts[c] > max(finite_counts.values())]):
        raise FedslimError("every sample is blank or not finite (NaN or infinity).")
    if empty := [c for c in columns if c not in sensors and (c.name or finite_counts[c])]:
        notes.append(f"Left out, as empty or nearly so: {_format_names(empty)}.")
    for number, sensor in enumerate(sensors, 1):
        sensor.name = sensor.name or f"ch{number}"
    keys = [normalize_name(sensor.name) for sensor in sensors]
    names = [
        sensor.name if keys.count(key) == 1 else f"{sensor.name}_{number}"
        for number, (sensor, key) in enumerate(zip(sensors, keys, strict=True), 1)
    ]
    sources = [(sensor.fetch, survey.find_large_offset(sensor)) for sensor in sensors if sensor.fetch]
    for name, sensor, (_, offset) in zip(names, sensors, sources, strict=True):
        if missing_count := length - finite_counts[sensor]:
            location = sensor.format_location(missing[sensor][0, 0])
            location += f" and in {missing_count - 1:,} more" if missing_count > 1 else ""
            notes.append(f"{name} is blank or not finite {location}; no window holds such a sample.")
        notes += [f"{name} has its offset of {offset:g} subtracted, for precision."] if offset else []

    def fetch(start: int, stop: int, channels: list[int]) -> np.ndarray:
        rows = [(sources[channel][0](start, stop), sources[channel][1]) for channel in channels]
        with np.errstate(over="ignore"):  # Too large for float32 counts as not finite.
            return np.array([row - offset if offset else row for row, offset in rows], np.float32, ndmin=2)

    gaps, flats, units = zip(*((missing[c], flat[c], c.unit) for c in sensors), strict=True)
    return Signal(path, tuple(names), rate, length, (), fetch, np.empty(0, int), gaps, flats, units)


def _add_start_time(signal: Signal, sensor: Column, peers: list[Column]) -> Signal:
    """An aware time outranks a naive one; otherwise the time column outranks the header."""
    candidates = [*(column.start_time for column in peers), timestamps.parse_start_time(sensor.fields)]
    if start_times := [start_time for start_time in candidates if start_time]:
        return replace(signal, start_time=min(start_times, key=lambda start_time: start_time.tzinfo is None))
    clocks = (float(column.head[0]) for column in peers if column.role == roles.CLOCK and len(column.head))
    return replace(signal, time_of_day=next(clocks, None))


def _add_labels_and_speeds(signal: Signal, peers: list[Column], breaks: set[int], notes: list[str]) -> Signal:
    """Also adds to `breaks` the rows at which a label, a setting or the speed changes."""
    for column in (column for column in peers if column.role in (roles.SPEED, roles.SETTING, roles.LABEL)):
        is_label, is_speed = column.role == roles.LABEL, column.role == roles.SPEED
        if is_label or column.texts:
            level, rows = 0.0, survey.find_change_rows(column)
        else:
            level, rows = survey.find_level_changes(column, is_speed)
        if len(rows) >= MAX_TEXTS:
            raise FedslimError(f"'{column.name}' changes {len(rows):,} times. Rows must be in order of time.")
        if rows:
            notes.append(f"'{column.name}' changes after sample {rows[0]:,}; no window crosses that.")
        breaks.update(rows)
        units = [normalize_name(column.unit)] if column.unit else column.words.split()
        runs = list(pairwise([0, *rows, column.length]))
        if is_speed and (scale := next(filter(None, map(RPM_PER_UNIT.get, units)), None)):
            speeds = tuple((*run, abs(survey.estimate_median(column, *run)) * scale) for run in runs)
            signal = replace(signal, rpm=abs(level) * scale, speeds=speeds)
        if is_label and not signal.labels:
            values = [float(column.read(start, start + 1)[0]) for start, _ in runs]
            texts = [column.texts.get(value, f"{value:.15g}".replace("nan", "")) for value in values]
            signal = replace(signal, labels=tuple((*run, t) for run, t in zip(runs, texts, strict=True)))
    return signal


def _add_tachometer(signal: Signal, columns: list[Column], notes: list[str]) -> Signal:
    """Keeps the pulse train with the fewest pulses among those that give a speed, or else the first."""
    tachometers = [
        Tachometer(column.name, find_pulses(column), fields.parse_pulses_per_revolution(column), signal.rpm)
        for column in columns
        if column.role == roles.TACHOMETER and column.fetch and not column.texts
    ]
    if not tachometers:
        return signal
    usable = [tachometer for tachometer in tachometers if tachometer.has_period()] or tachometers[:1]
    tachometer = min(usable, key=lambda tachometer: len(tachometer.pulse_indices))
    signal = replace(signal, tachometer=tachometer, is_rpm_from_tachometer=not signal.speeds)
    if not signal.speeds and tachometer.has_period():
        rpm = tachometer.compute_rpm(signal.sample_rate)
        signal, pulse_count = replace(signal, rpm=rpm), tachometer.pulses_per_revolution
        if rpm != tachometer.nominal_rpm:
            notes.append(
                f"'{tachometer.name}' gives the speed, taking {pulse_count} pulse(s) as one revolution."
            )
    return signal


def _format_names(columns: list[Column]) -> str:
    names = [
        f"{column.name} ({column.unit})" if column.role == roles.DUPLICATE and column.unit else column.name
        for column in columns[:8]
    ]
    return ", ".join(name or "an unnamed column" for name in names) + (", ..." if columns[8:] else "")
