"""One site's recordings and windows. Only a method that trains on the windows loads torch."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tasks.data.task import SERVER, Clip, Splits, Task
from tasks.data.windows import NO_LABEL, count_distinct_windows, draw_windows, split_validation
from tasks.features.frames import OrderFeatureExtractor
from tasks.features.symptom_rows import build_symptom_rows
from tasks.settings import SiteSettings

if TYPE_CHECKING:
    import torch

    from tasks.models.tensors import Windows


class SiteData:
    """One site's data, loaded lazily by calling `load`. The server's `training` is its calibration set."""

    def __init__(self, name: str, task: Task, settings: SiteSettings, load: Callable[[], Splits]) -> None:
        self.name, self.task, self.settings, self._load = name, task, settings, load
        self.reads_symptoms = settings.model == "symptoms"
        self.has_labels = name != SERVER or settings.calibration == "labelled"

    @cached_property
    def splits(self) -> Splits:
        """The clips before validation is split off."""
        return self._load()

    @cached_property
    def extractor(self) -> OrderFeatureExtractor:
        """The order-feature extractor, with this site's healthy training clips as baselines."""
        healthy = [clip for clip in self.splits.training if clip.label == self.task.healthy]
        return OrderFeatureExtractor(
            self.task.sensors, self.task.sample_rate, self.splits.baseline + healthy, self.settings.seed
        )

    @cached_property
    def device(self) -> torch.device:
        """The torch device to train on."""
        from tasks.training.device import prepare_device

        return prepare_device(self.settings)

    @cached_property
    def training_clips(self) -> list[Clip]:
        """The training clips without their validation spans."""
        if self.name != SERVER:
            return split_validation(self.splits).training
        return [] if self.settings.calibration == "none" else self.splits.training

    @cached_property
    def sensors(self) -> list[bool]:
        """For each sensor of the task, whether the site trains on it. All True for `symptoms`."""
        return [
            self.reads_symptoms or any(sensor in clip.columns for clip in self.training_clips)
            for sensor in self.task.sensors
        ]

    def to_tensors(self, samples: np.ndarray, labels: np.ndarray) -> Windows:
        """Moves `samples` of (windows, sensors, samples) and their `labels` to the site's device."""
        import torch

        from tasks.models.tensors import Windows

        return Windows(torch.from_numpy(samples).to(self.device), torch.from_numpy(labels).to(self.device))

    def _draw_tensors(self, clips: list[Clip], *, labelled: bool = True) -> Windows:
        if self.reads_symptoms:
            samples, labels = build_symptom_rows(clips, self.task, self.extractor, self.settings.snr_db)
        else:
            samples, labels, _ = draw_windows(clips, self.task, self.settings.seed, self.settings.snr_db)
        return self.to_tensors(samples, labels if labelled else np.full_like(labels, NO_LABEL))

    @cached_property
    def training(self) -> Windows:
        """The training windows. Without `has_labels`, each label is NO_LABEL."""
        return self._draw_tensors(self.training_clips, labelled=self.has_labels)

    @cached_property
    def validation(self) -> Windows:
        """The validation windows. The server has none."""
        return self._draw_tensors([] if self.name == SERVER else split_validation(self.splits).validation)

    @cached_property
    def distinct_windows(self) -> NDArray[np.float64]:
        """The samples that the training windows cover, over the window length, as (classes, sensors)."""
        task, seed = self.task, self.settings.seed
        counts = np.zeros((len(task.classes), len(task.sensors)))
        for clip in self.training_clips:
            sensors = [task.sensors.index(sensor) for sensor in clip.columns]
            counts[task.classes.index(clip.label), sensors] += count_distinct_windows(clip, task.window, seed)
        return counts.max(1, keepdims=True) if self.reads_symptoms else counts
