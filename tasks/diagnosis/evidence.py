"""The measurements of a recording that the decision takes as input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from tasks.array_api import Array

ROW_FIELDS = ("probabilities", "fingerprint", "present", "windows", "level")


@dataclass(frozen=True)
class Evidence:
    """Each field has a row for each window, or for the mean of each group of windows.

    The monitor stores the fields under these names.
    """

    probabilities: Array  # (rows, classes), from the network
    fingerprint: Array  # (rows, sensors, features)
    present: Array  # (rows, sensors): 1 for a live sensor
    windows: Array  # (rows, 1): the number of distinct windows averaged into the row
    level: Array  # (rows, sensors), in dB
    symptoms: Array = None  # (rows, symptoms), if the speed is known
    against_baseline: bool = False  # whether the symptoms are changes from a baseline

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice | np.ndarray) -> Evidence:
        symptoms = None if self.symptoms is None else self.symptoms[rows]
        return replace(self, **{name: getattr(self, name)[rows] for name in ROW_FIELDS}, symptoms=symptoms)

    @classmethod
    def concatenate(cls, parts: Sequence[Evidence]) -> Evidence:
        """Concatenates the rows of `parts`, without their symptoms."""
        columns: list[Array] = [np.concatenate(list(map(attrgetter(name), parts))) for name in ROW_FIELDS]
        return cls(*columns)

    def average(self, members: Array = None) -> Evidence:
        """Averages all rows, or else each group of them. `members` is (groups, rows), and 1 for a member."""

        def sum_rows(values: Array) -> Array:
            return np.sum(values, 0, keepdims=True) if members is None else np.tensordot(members, values, 1)

        weights = self.present * self.windows
        windows, sensor_windows = sum_rows(self.windows), sum_rows(weights)
        normaliser = 1 / np.maximum(sensor_windows, 1e-6)
        return Evidence(
            sum_rows(self.probabilities * self.windows) / np.maximum(windows, 1e-6),
            sum_rows(self.fingerprint * weights[:, :, None]) * normaliser[:, :, None],
            (sensor_windows > 0).astype(np.float32),
            windows,
            sum_rows(self.level * weights) * normaliser,
        )

    def average_groups(self, size: int) -> Evidence:
        """Averages each `size` consecutive rows. A remainder below half of `size` joins the last group."""
        groups = max(round(len(self) / size), 1)
        group = np.minimum(np.arange(len(self)) // size, groups - 1)
        return self.average((np.arange(groups)[:, None] == group).astype(np.float32))
