"""Matches a recording's channels to a model's sensors."""

import re
from collections.abc import Sequence

from tasks.errors import FedslimError, build_unknown_name_error
from tasks.readers import Signal
from tasks.readers.names import find_matching_names


class ChannelMapper:
    """Maps a model's `sensors` to a signal's channels, by name or as `selections` request.

    `selections` is the value of --channels. Each item is `SENSOR`, `COLUMN` or `SENSOR=COLUMN`.
    """

    def __init__(self, sensors: Sequence[str], selections: str | Sequence[str] = ()) -> None:
        self.sensors = sensors
        self.requested: dict[int, str] = {}  # column name by sensor index
        for selection in selections.split(",") if isinstance(selections, str) else selections:
            if selection.strip():
                self._add_selection(selection)

    def _add_selection(self, selection: str) -> None:
        sensors = self.sensors
        name, separator, column = (part.strip() for part in selection.partition("="))
        matches = find_matching_names(name, sensors)
        if not separator and len(matches) == 1:
            column = sensors[matches[0]]
        elif not separator and not matches:
            # A column name selects the only sensor, or the sensor whose name it contains.
            matches = [index for index, sensor in enumerate(sensors) if find_matching_names(sensor, [name])]
            column, matches = name, [0] if len(sensors) == 1 else matches
        if len(matches) != 1:
            raise build_unknown_name_error("sensor", name, sensors)
        if not column:
            raise FedslimError(f"--channels '{selection}' names no column. Write SENSOR or SENSOR=COLUMN.")
        if matches[0] in self.requested:
            raise FedslimError(f"--channels gives the model's sensor '{sensors[matches[0]]}' more than once.")
        self.requested[matches[0]] = column

    @property
    def column_names(self) -> Sequence[str]:
        """The names of the columns to read from a file."""
        return list(self.requested.values()) or self.sensors

    def map_columns(self, signal: Signal, notes: list[str]) -> dict[int, int]:
        """Returns the channel index by sensor index, for each sensor that `signal` has. Extends `notes`."""
        columns = self._map_requested(signal, notes) if self.requested else self._map_by_name(signal, notes)
        if len(set(columns.values())) < len(columns):
            name = signal.channels[max(columns.values(), key=list(columns.values()).count)]
            raise FedslimError(f"{signal.path}: '{name}' matches two sensors. {self.format_hint(signal)}")
        return columns

    def _map_by_name(self, signal: Signal, notes: list[str]) -> dict[int, int]:
        if len(self.sensors) == len(signal.channels) == 1:
            return {0: 0}
        present = [name for name in self.sensors if find_matching_names(name, signal.channels)]
        if present and (absent := [name for name in self.sensors if name not in present]):
            notes.append(f"It has no {', '.join(absent)}, so only {', '.join(present)} is used.")
        return {self.sensors.index(name): signal.find_channel_index(name) for name in present}

    def _map_requested(self, signal: Signal, notes: list[str]) -> dict[int, int]:
        columns = list(self.requested.values())
        are_sensor_names = all(self.sensors[sensor] == column for sensor, column in self.requested.items())
        has_match = any(find_matching_names(column, signal.channels) for column in columns)
        if len(columns) == len(signal.channels) and are_sensor_names and not has_match:
            if len(self.sensors) == 1:
                return {0: 0}
            if all(re.fullmatch(r"ch\d+", name) for name in signal.channels):
                notes.append(f"Its channels have no names, and are taken in order as {', '.join(columns)}.")
                return {sensor: index for index, sensor in enumerate(self.requested)}
        try:
            return {sensor: signal.find_channel_index(column) for sensor, column in self.requested.items()}
        except FedslimError as error:
            raise FedslimError(f"{error} Map them with --channels SENSOR=COLUMN.") from error

    def format_hint(self, signal: Signal) -> str:
        """Returns the sentences that list both sets of names and show a valid --channels."""
        return (
            f"The model has {', '.join(self.sensors)}; the file has {', '.join(signal.channels)}. "
            f"Map them, as in --channels '{self.sensors[0]}={signal.channels[0]}'."
        )
