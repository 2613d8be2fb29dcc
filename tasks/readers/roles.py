"""Classifies each column, as a sensor, time, speed, label and so on, by its name, unit and samples."""

import re
from collections.abc import Sequence

import numpy as np

from tasks.errors import FedslimError
from tasks.readers import timestamps, waveforms
from tasks.readers.names import normalize_name, normalize_words
from tasks.readers.survey import find_change_rows, is_integral, is_rising
from tasks.readers.table import Column
from tasks.readers.tachometer import find_pulses, is_periodic
from tasks.readers.units import parse_time_unit

# Each role is worded to follow "holds".
SENSOR, SPEED, LABEL, SETTING, TEXT = "a sensor", "the speed", "a label", "a setting", "text"
TIME, CLOCK, COUNTER, INDEX = "time", "the time of day", "a row counter", "an index"
GYRO, OTHER = "a gyro or magnetometer", "no vibration, sound or current"
TACHOMETER, FLAG, TREND, EVENT_COUNTER = "tachometer pulses", "a flag", "a slow trend", "a counter"
DURATION, DATE, DUPLICATE = "a duration", "the date or time zone", "the same sensor in another unit"
SPECTRUM = "a spectrum, not a waveform"
AXES = (CLOCK, TIME, COUNTER)
# Roles that one recording's samples may show and the next one's may not, as when the shaft stops.
SAMPLE_ROLES = (TACHOMETER, FLAG, TREND)
# The last of these words in a name decides: `accel_temp` is a temperature.
_NAME_PATTERNS = {
    SENSOR: r"acc(el\w*|[xyz])?|vib\w*|mic|microphone|sound|audio|current|load (side|end|zone|cell)",
    SPEED: r"rpm|speed|drehzahl",
    LABEL: r"labels?|class(es)?|target|fault|category|diagnosis|anomaly",
    SETTING: r"load|setpoint|setting|throttle|gain|range|gear|freq|frequency|sampl(e|ing) ?rate|fs",
    GYRO: r"gyr\w*|angular \w+|mag(n\w*|[xyz])?|^[gm] ?[xyz]$",
    INDEX: r"index|idx|unnamed",
    TACHOMETER: r"tach\w*|key ?phasor|pulses?|trig(ger)?|encoder|once per rev\w*|\d*[pc]pr",
    OTHER: r"temp|temperat\w+|thermo\w*|angle|roll|pitch|yaw|quat\w*"
    r"|humidity|batt\w*|v ?bat|rssi|latitude|longitude|altitude|crc|checksum",
}
_NAME_ROLES = list(_NAME_PATTERNS)
_NAME = re.compile("|".join(rf"\b(?P<r{i}>{pattern})\b" for i, pattern in enumerate(_NAME_PATTERNS.values())))
_UNIT_PATTERNS = {
    SENSOR: re.compile(r"[mμu]?g(n|['\u2019]?s)?|[mμu]m|mils?|([mcμu]?m|in|ft)/s.*|ips|pa"),
    SPEED: re.compile(r"rpm|(r|rev|1|u)/min"),
    GYRO: re.compile(r"m?dps|(deg|°|rad)/s|[μum]t|gauss"),
    OTHER: re.compile(r"°.?|deg.*|celsius|kelvin|%rh|hpa"),
}
_AXIS_NAME = re.compile(r"(a ?)?[xyz]( axis)?( \d+)?|axis [xyz]|horizontal|vertical|axial|radial")
# These words outweigh the rest of a name only if the samples are integers.
_FLAG_NAME = re.compile(
    r"\b(flags?|ready|d?rdy|(in)?valid|ok|err(or)?s?|over(flow|run|load|range)|ovf|clip(ped|ping)?|saturated"
    r"|alarm|warning|enabled?|active|running|busy|sync|pps|heartbeat|led|button|relay|marker|event|interrupt"
    r"|irq|fifo|gpio|digital|quality)( \w+)?$|^(is|has) "
)
_STATE_NAME = re.compile(
    r"\b(id|run|test|trial|file|batch|segment|state|status|mode|condition|year|month|day|hour"
    r"|block|burst|shot|record(ing)?|snapshot|window|experiment|measurement|session)\b"
)
_COUNTER_NAME = re.compile(r"\b(counter|cnt|seq|sequence|packets?|pkt|dropped|lost|revs|revolutions)\b")
_DURATION_NAME = re.compile(
    r"\b(dt|delta t(ime)?|interval|period|latency|duration|jitter|uptime|millis|micros)( \w?s)?$"
    r"|(?<!\bm)(?<!\bmm)(?<!\bin)(?<!\bper) ([mμun]s|[mμun]?secs?|\w*seconds)$"
)
_BOOLEANS = {"true", "false", "yes", "no", "on", "off", "high", "low", "t", "f", "y", "n", "none", ""}
_TIME_NAME = re.compile(r"(time ?(stamp)?|date ?time|date|x value|zeit|tiempo|temps)( \w?s)?")
_RISING_TIME_NAME = re.compile(r"\b(t|x|ts|times?|timestamps?|zeit\w*|elapsed|clock|epoch)\b")
_MIN_MEAN_RUN_LENGTH = 128  # rows for each change, in a column that holds one value after another


def get_named_role(name: str, unit: str = "") -> str:
    """Returns the role that a name and a unit state, or "" if they state none."""
    last_matches = list(_NAME.finditer(normalize_words(name)))[-1:]
    name_roles = [_NAME_ROLES[int(str(match.lastgroup)[1:])] for match in last_matches]
    unit_key = normalize_name(unit)
    unit_roles = [role for role, pattern in _UNIT_PATTERNS.items() if unit and pattern.fullmatch(unit_key)]
    if (name_roles, unit_roles[:1]) == ([SPEED], [GYRO]):
        return SPEED
    return [*unit_roles, *name_roles, OTHER if unit_key in ("%", "hz") else ""][0]


def get_seconds_per_unit(column: Column) -> float:
    """Returns the unit of time that a column's unit, or the end of its name, states; 0 if there is none."""
    return parse_time_unit(column.unit or column.words.rpartition(" ")[2])


def assign_roles(columns: Sequence[Column]) -> None:
    """Sets the role of every column that its reader gave none."""
    for column in columns:
        peers = [peer for peer in columns if peer.length == column.length]
        if not column.role:
            column.role = find_role(column, peers)
        elif column.role == SENSOR and len(peers) > 1:  # An audio channel may carry a tachometer.
            column.role = _find_logic_role(column, waveforms.read_first_block(column)) or SENSOR
    # Samples alone never rule out a file's last sensor.
    if not any(column.role in (SENSOR, GYRO) for column in columns):
        for column in columns:
            if column.role in SAMPLE_ROLES and not column.texts and not _find_declared_role(column):
                column.role = SENSOR


def find_role(column: Column, peers: Sequence[Column]) -> str:
    """Returns a column's role. `peers` are the columns of its length; those before it have their roles."""
    key, role, head = column.words, _find_declared_role(column), column.head
    steps = np.diff(head)
    change_count = int(np.count_nonzero(steps))
    is_steady = 0 < len(head) >= _MIN_MEAN_RUN_LENGTH * change_count
    if column.texts:
        return _find_text_role(column, peers, role, is_steady)
    if role in ("", FLAG) and len(peers) > 1 and not _FLAG_NAME.search(key):
        if _is_short_counter(column, peers):
            return EVENT_COUNTER
        _reject_interleaved_rows(column, is_steady)
    if _TIME_NAME.fullmatch(key):
        return TIME
    if is_rising(head) and (axis_role := _find_axis_role(column, peers, role, steps)):
        return axis_role
    if not role and _AXIS_NAME.fullmatch(key):
        return SENSOR
    if not role and len(peers) > 1:
        return _find_sample_role(column, is_steady)
    if role == SPEED and not normalize_name(column.unit).endswith(("rpm", "min", "hz", "/s")):
        samples = waveforms.read_first_block(column)
        # Logic levels are a few volts; a speed that alternates between two set points is not.
        if samples.max(initial=0) < 30 and _find_logic_role(column, samples) == TACHOMETER:
            return TACHOMETER
    if role == FLAG and is_steady and waveforms.are_operating_state_changes(find_change_rows(column)):
        return SETTING
    if not is_steady and " " in key and len(head):
        # Part of a name, as in `outer_fault_1` or `vibration_speed`, doesn't outweigh a waveform's values.
        is_alternating = role in (SPEED, SETTING) and head.std() > abs(head.mean())
        if is_alternating or (role == LABEL and not is_integral(head)):
            return SENSOR
    return role or SENSOR


def _find_declared_role(column: Column) -> str:
    """Returns the role that the name and unit state, counting words that apply only to integers."""
    key, role = column.words, get_named_role(column.name, column.unit)
    if role not in ("", SENSOR, TACHOMETER) or not (key or column.unit):
        return role
    if get_named_role("", column.unit) == SENSOR:
        return SENSOR
    is_duration = _DURATION_NAME.search(key) or 0 < parse_time_unit(column.unit) <= 1
    if is_duration and role != SENSOR and len(column.head) and np.mean(column.head < 0) < 0.1:
        return DURATION
    is_counter_name = _COUNTER_NAME.search(key) or (role == TACHOMETER and key.endswith("count"))
    is_flag_name = _FLAG_NAME.search(key) or re.search(r"\b(state|status|mode)( \w+)?$", key)
    if (is_counter_name or is_flag_name) and is_integral(head := column.head) and head.min(initial=0) >= 0:
        if is_counter_name and role != SENSOR:
            return EVENT_COUNTER
        # Sensors in unsigned counts are integers too, but take many values.
        if is_flag_name and role != TACHOMETER and len(np.unique(head)) <= (2 if role else 32):
            return FLAG
    return role


def _find_text_role(column: Column, peers: Sequence[Column], role: str, is_steady: bool) -> str:
    texts = column.texts.values()
    if role == LABEL:
        return LABEL
    is_date = all(timestamps.DATE.fullmatch(text) or timestamps.parse_zone(text) for text in texts)
    if is_date and any(peer.role == CLOCK for peer in peers):
        return DATE
    if not is_steady and (role == FLAG or all(normalize_name(text) in _BOOLEANS for text in texts)):
        return FLAG
    if not role and len(peers) > 1:
        _reject_interleaved_rows(column, is_steady)
    return TEXT if len(texts) > 16 and not is_steady else SETTING


def _is_short_counter(column: Column, peers: Sequence[Column]) -> bool:
    """Returns whether a column counts modulo 8 or 16 beside a waveform that is no mix of several sensors."""
    head = column.head
    if len(head) < 1024 or head[1] - head[0] not in (1, -7, -15):
        return False
    if (period := int(head.max()) + 1) not in (8, 16) or np.mean(np.diff(head) % period == 1) < 0.99:
        return False
    other_heads = (peer.head for peer in peers if peer is not column and not is_rising(peer.head))
    return any(waveforms.is_single_stream(other_head, period) for other_head in other_heads)


def _reject_interleaved_rows(column: Column, is_steady: bool) -> None:
    """Raises if the column identifies which of several sensors each row belongs to."""
    head = column.head
    value_count = len(set(head[:256].tolist()))
    if not 1 < value_count <= min(16, len(head) / 4) or not is_integral(head):
        return
    change_rate = np.mean(head[1:] != head[:-1])
    # A tone that is locked to the sampling rate repeats too, but has both signs.
    repeat_rate = np.mean(head[value_count:] == head[:-value_count])
    is_cycle = change_rate > 0.95 and head.min() >= 0 and repeat_rate > 0.95
    is_key = re.search(r"\bid$|^(sensor|channel|axis)$", column.words) and head.max() < 16 and not is_steady
    if is_cycle or is_key or (column.texts and change_rate > 0.25):
        raise FedslimError(f"its rows interleave {value_count} sensors. Save one sensor a column.")


def _find_axis_role(column: Column, peers: Sequence[Column], role: str, steps: np.ndarray) -> str:
    """Returns the role of a rising column that orders the rows, or "" if it is a drifting measurement."""
    key, head, increments = column.words, column.head, steps[steps > 0]
    is_leading = all(
        peer.role != SENSOR or 2 * len(peer.head) < len(head) for peer in peers[: peers.index(column)]
    )
    # A timer that is reset every few rows, such as the time since the last pulse, orders nothing.
    is_timer = not is_leading and np.count_nonzero(steps < 0) > 8 + len(steps) // waveforms.MIN_SETTING_LENGTH
    if (_RISING_TIME_NAME.search(key) or get_seconds_per_unit(column)) and not is_timer:
        return TIME
    if len(peers) < 2 or role == SPEED:
        return ""
    # A clock advances on most rows, or by even ticks. A drifting measurement does neither.
    is_ticking = (
        50 * len(increments) > len(steps) + 800 and np.mean(increments < 4 * np.median(increments)) > 0.9
    )
    if not is_ticking and len(increments) <= max(0.9 * len(steps), 3):
        return ""
    if is_leading and (re.match(r"freq|hz$|f$", key) or normalize_name(column.unit) in ("hz", "khz")):
        raise FedslimError(f"its rows go by '{column.name}', so it holds {SPECTRUM}.")
    if not is_leading and not (is_ticking and role in ("", EVENT_COUNTER, DURATION)):
        return ""
    if is_leading and not key and not _is_wrapping_counter(head, steps):
        return TIME
    if not is_integral(head):
        return INDEX
    if is_leading and role != EVENT_COUNTER:
        return COUNTER
    # Only a counter with a constant step shows lost rows, and only if its restarts can be told from wraps.
    median_step, falls = np.median(steps), steps[steps < 0]
    is_ambiguous = len(falls) and (is_timer or 256 < 1 - falls.min() <= waveforms.MIN_SETTING_LENGTH)
    has_constant_step = median_step > 0 and np.mean(steps == median_step) > 0.9
    return COUNTER if has_constant_step and not is_ambiguous else EVENT_COUNTER


def _is_wrapping_counter(head: np.ndarray, steps: np.ndarray) -> bool:
    return bool(np.count_nonzero(steps < 0) > 1 and np.median(steps) == 1 and is_integral(head))


def _find_sample_role(column: Column, is_steady: bool) -> str:
    """Returns the role of a column whose name and unit state none."""
    head, is_state_name = column.head, _STATE_NAME.search(column.words)
    if is_steady and is_state_name:
        return SETTING
    samples = head if len(head) == column.length else waveforms.read_first_block(column)
    logic_role = _find_logic_role(column, samples)
    if logic_role == TACHOMETER:
        return FLAG if is_state_name else TACHOMETER
    if is_integral(head[:64]) and waveforms.is_event_counter(head):
        return EVENT_COUNTER
    change_rows = find_change_rows(column) if is_steady else []
    # A column that never changes may be a dead sensor, but one that holds value after value is a setting.
    is_stepped = 0 < len(change_rows) * _MIN_MEAN_RUN_LENGTH <= column.length
    if is_stepped and not waveforms.is_oscillating(samples):
        if not waveforms.are_operating_state_changes(change_rows):
            return FLAG if logic_role or waveforms.is_status_code(column) else TREND
        # A setting is an integer or changes by a large step; a thermometer moves by its resolution.
        step_sizes = np.abs(np.diff(samples.astype(np.float64)))
        is_creeping = not is_integral(samples) and step_sizes.max(initial=0) < 0.02 * np.abs(samples).min()
        return TREND if is_creeping and len(change_rows) > 1 else SETTING
    if logic_role or waveforms.is_status_code(column):
        return FLAG
    return TREND if waveforms.is_slow_trend(column, samples) else SENSOR


def _find_logic_role(column: Column, samples: np.ndarray) -> str:
    """Returns TACHOMETER for a periodic logic signal, FLAG for an aperiodic one, and otherwise ""."""
    if not waveforms.is_logic_signal(samples, allow_spikes=True):
        return ""
    pulse_indices, is_wide = find_pulses(column), waveforms.is_logic_signal(samples, allow_spikes=False)
    # A few glitches may be evenly spaced by chance.
    if is_periodic(pulse_indices) and (is_wide or len(pulse_indices) > 5):
        return TACHOMETER
    # A logic signal rests near zero, unlike two adjacent codes of a converter or both of its rails.
    minimum, maximum = float(samples.min()), float(samples.max())
    return FLAG if is_wide and maximum > max(3 * abs(minimum), 0.25) else ""
