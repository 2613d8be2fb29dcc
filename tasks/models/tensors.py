"""Windows as tensors, for training."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from tasks.data.windows import NO_LABEL
from tasks.models.transforms import compute_tensor_fingerprints


@dataclass(frozen=True)
class Windows:
    """A set of standardised windows and their labels, on one device."""

    samples: Tensor  # (windows, sensors, samples); an absent sensor is all zeros
    labels: Tensor
    _fingerprints: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Windows:
        return Windows(self.samples[rows], self.labels[rows])

    @property
    def labelled(self) -> Windows:
        """The windows whose label is not NO_LABEL."""
        return self[self.labels != NO_LABEL]

    @cached_property
    def present(self) -> Tensor:
        """(windows, sensors): which sensors each window has."""
        return self.samples.amax(-1) > 0

    def get_fingerprints(self, bands: int) -> Tensor:
        """Returns the fingerprints as (windows, sensors, features), cached for each band count."""
        if bands not in self._fingerprints:
            self._fingerprints[bands] = compute_tensor_fingerprints(self.samples, bands)
        return self._fingerprints[bands]

    def count_labels(self, class_count: int) -> Tensor:
        """Returns the number of windows in each class, as (class_count,)."""
        return torch.bincount(self.labels[self.labels != NO_LABEL], minlength=class_count)

    def mask_sensors(self, mask: Tensor) -> Windows:
        """Returns a copy with zeros where `mask`, of (sensors,) or (windows, sensors), is False."""
        return Windows(self.samples * mask[..., None].to(self.samples.device), self.labels)
