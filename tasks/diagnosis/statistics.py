"""A site's class statistics, its only upload in the first stage. They hold no window and no baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from tasks.data.holdout import get_operating_point, group_clips
from tasks.data.task import UNLABELLED, Clip
from tasks.data.windows import MIN_DISTINCT_WINDOWS, count_distinct_windows, draw_windows, split_validation
from tasks.diagnosis.knowledge import round_to_float16
from tasks.diagnosis.prototypes import Prototypes
from tasks.features.fingerprint import compute_sensor_fingerprints, count_fingerprint_features
from tasks.features.symptoms import SYMPTOMS
from tasks.models.discriminant import MIN_CLASS_ROWS, NOISE_RANGE_DB, Moments, count_noised_copies
from tasks.randomness import create_rng
from tasks.signal.tables import to_float32
from tasks.training.site_data import SiteData

PROTOTYPE_BYTES = 8000  # for the training recordings, and again for the held-out ones
MAX_FRAMES_PER_CLASS, MAX_FRAMES_PER_CLIP = 48, 6
MIN_SCALE = 0.02  # the floor for a feature that hardly varies, such as a band above a slow sensor's range
FEATURE_COUNT = count_fingerprint_features()
TABLE_NAMES = ("prototypes", "held_out")


@dataclass(frozen=True)
class Statistics:
    """One site's statistics. Labels index its `classes`, and so stay valid when other sites add classes."""

    classes: tuple[str, ...]
    moments: dict[int, Moments]  # by sensor
    variance: np.ndarray  # (sensors, features), of windows within a recording; zeros for an absent sensor
    prototypes: Prototypes
    held_out: Prototypes  # of the test recordings, to score a later model while the site is offline

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that are uploaded and stored, with the prototypes' matrices as float16."""
        arrays = {"variance": self.variance}
        for sensor, moments in self.moments.items():
            arrays |= {f"moments.{sensor}.{name}": value for name, value in moments.to_arrays().items()}
        for prefix, table in zip(TABLE_NAMES, (self.prototypes, self.held_out), strict=True):
            # The means of absent sensors are left out, so that other sites' sensors cost nothing.
            for name, value in (vars(table) | {"mean": table.mean[table.present > 0]}).items():
                arrays[f"{prefix}.{name}"] = value.astype(np.float16 if value.ndim > 1 else value.dtype)
        return arrays

    @classmethod
    def from_arrays(cls, classes: Sequence[str], sensors: int, arrays: Mapping[str, np.ndarray]) -> Self:
        """Parses the result of `to_arrays`, for `sensors` sensors.

        Raises ValueError or KeyError if it is invalid.
        """
        moments, moment_shapes = {}, Moments.get_shapes(len(classes), FEATURE_COUNT)
        shapes: dict[str, tuple[int, ...]] = {"variance": (sensors, FEATURE_COUNT)}
        for sensor in range(sensors):
            if f"moments.{sensor}.counts" in arrays:
                moments[sensor] = Moments(*(arrays[f"moments.{sensor}.{name}"] for name in moment_shapes))
                shapes |= {f"moments.{sensor}.{name}": shape for name, shape in moment_shapes.items()}
        for prefix in TABLE_NAMES:
            for name, empty in vars(create_empty_prototypes(sensors)).items():
                shapes[f"{prefix}.{name}"] = (len(arrays[f"{prefix}.label"]), *empty.shape[1:])
            shapes[f"{prefix}.mean"] = (int((arrays[f"{prefix}.present"] > 0).sum()), FEATURE_COUNT)
        for name, array in arrays.items():
            if array.shape != shapes.get(name):
                raise ValueError(f"array {name!r} has shape {array.shape}; expected {shapes.get(name)}")
            _validate_range(name, array, len(classes))
        tables = (_parse_prototypes(arrays, prefix) for prefix in TABLE_NAMES)
        return cls(tuple(classes), moments, arrays["variance"], *tables)


def _validate_range(name: str, array: np.ndarray, class_count: int) -> None:
    match name.rpartition(".")[2]:
        case "variance" | "counts" | "symptoms" if (array < 0).any():
            raise ValueError(f"array {name!r} has the value {array.min()}; expected at least 0")
        case "windows" | "recordings" if (array <= 0).any():
            raise ValueError(f"array {name!r} has the value {array.min()}; expected more than 0")
        case "label" if (invalid := array[~np.isin(array, range(class_count))]).size:
            raise ValueError(f"array {name!r} has the value {invalid[0]}; expected 0 to {class_count - 1}")


def _parse_prototypes(arrays: Mapping[str, np.ndarray], prefix: str) -> Prototypes:
    columns = {
        name: arrays[f"{prefix}.{name}"].astype(int if name in ("label", "domain") else np.float32)
        for name in (column.name for column in fields(Prototypes))
    }
    mean = np.zeros((*columns["present"].shape, FEATURE_COUNT), np.float32)
    mean[columns["present"] > 0] = columns["mean"]
    return Prototypes(**columns | {"mean": mean})


def create_empty_prototypes(sensor_count: int) -> Prototypes:
    """Returns a table of no rows, whose columns have their shapes and dtypes."""
    indices, values = np.zeros(0, np.int32), to_float32([])
    shapes = (sensor_count, FEATURE_COUNT), (sensor_count,), (2, len(SYMPTOMS))
    mean, present, symptoms = (np.zeros((0, *shape), np.float32) for shape in shapes)
    return Prototypes(indices, indices, values, values, mean, present, values, symptoms)


def compute_feature_scale(variances: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the standard deviation as (sensors, features), pooled over the sites that have each sensor."""
    stacked = np.array(variances)
    mean = stacked.sum(0) / stacked.any(2, keepdims=True).sum(0).clip(min=1)
    return round_to_float16(np.sqrt(mean).clip(min=MIN_SCALE))


class SiteStatisticsBuilder:
    """Computes one site's statistics, a recording at a time. `notes` collects warnings for the user."""

    def __init__(self, site: SiteData) -> None:
        self.site, self.splits, self.task, self.settings = site.name, site.splits, site.task, site.settings
        labelled_clips = [clip for clip in site.splits.training if clip.label != UNLABELLED]
        self.training = labelled_clips if site.has_labels else []
        clips = [*self.training, *site.splits.test]
        self.classes = tuple(sorted({clip.label for clip in clips}))
        operating_points = dict.fromkeys(get_operating_point(clip)[1:] for clip in clips)
        self.domains = {point: index for index, point in enumerate(operating_points)}
        self.extractor = site.extractor
        self.notes: list[str] = []

    def draw_windows(self, clips: Sequence[Clip], snr_db: float | None) -> np.ndarray:
        """Returns the standardised windows of `clips`, as (windows, sensors, samples)."""
        task = self.task.replace(classes=self.classes)
        return draw_windows(clips, task, self.settings.seed, snr_db).samples

    def build(self, *, noised_copies: bool) -> Statistics:
        """Computes the statistics. With `noised_copies`, the moments also cover noised copies of windows."""
        sensor_count, snr_db = len(self.task.sensors), self.settings.snr_db
        rows, labels, counts = [], [], np.zeros((len(self.classes), sensor_count), int)
        squares, degrees = np.zeros((sensor_count, FEATURE_COUNT)), np.zeros((sensor_count, 1))
        pairs = []  # each recording's prototypes of its training span and of its validation span
        for clips in group_clips(self.training, lambda clip: clip.label):
            label = self.classes.index(clips[0].label)
            splits = [split_validation(replace(self.splits, training=[clip])) for clip in clips]
            is_shareable = self._find_shareable_sensors([split.training[0] for split in splits])
            class_rows, originals = [], []
            for clip, split in zip(clips, splits, strict=True) if is_shareable.any() else ():
                windows = self.draw_windows(split.training, snr_db) * is_shareable[:, None]
                if not windows.any():
                    continue
                class_rows.append(features := compute_sensor_fingerprints(windows))
                originals.append(windows[:: max(len(clips) * len(windows) // MIN_CLASS_ROWS, 1)])
                symptoms = self._compute_symptoms(clip, len(clips), snr_db)
                prototype = validation = self._build_prototype(split.training[0], features, symptoms)
                squares += (np.square(features - prototype.mean) * prototype.present[:, :, None]).sum(0)
                degrees += (len(features) - 1) * prototype.present.T
                if split.validation:
                    features = compute_sensor_fingerprints(self.draw_windows(split.validation, snr_db))
                    validation = self._build_prototype(split.validation[0], features)
                pairs.append((prototype, validation))
            if class_rows:
                counts[label] = np.concatenate(class_rows).any(2).sum(0)
                if noised_copies:
                    random = create_rng(self.settings.seed, "copies", self.site, clips[0].label)
                    copy_count = count_noised_copies(sum(map(len, class_rows)))
                    copies = _draw_noised_copies(np.concatenate(originals), copy_count, random)
                    class_rows.append(compute_sensor_fingerprints(copies))
                rows += class_rows
                labels += [np.full(len(part), label) for part in class_rows]
        moments = _compute_moments(rows, labels, counts)
        # With too few degrees of freedom within recordings, the within-class variance is used.
        class_variance = np.zeros_like(squares)
        for sensor, sensor_moments in moments.items():
            class_variance[sensor] = sensor_moments.covariance.diagonal()
        variance = np.where(degrees >= 4, squares / degrees.clip(min=1), class_variance).astype(np.float32)
        scale = compute_feature_scale([variance])
        reach = to_float32([first.compute_distances(second, scale)[0, 0] for first, second in pairs])
        empty = create_empty_prototypes(sensor_count)
        training = Prototypes.concatenate([empty, *(prototype for prototype, _ in pairs)])
        max_count = PROTOTYPE_BYTES // (2 * FEATURE_COUNT * sensor_count)
        tables = replace(training, reach=reach), self._build_test_prototypes()
        clustered = (table.cluster(max_count, scale, MIN_DISTINCT_WINDOWS) for table in tables)
        return Statistics(self.classes, moments, variance, *clustered)

    def _find_shareable_sensors(self, clips: Sequence[Clip]) -> np.ndarray:
        """Returns (sensors,): whether `clips` have enough samples that no statistic reveals one window."""
        counts = [count_distinct_windows(clip, self.task.window, self.settings.seed) for clip in clips]
        has_sensor = np.array([[sensor in clip.columns for sensor in self.task.sensors] for clip in clips])
        return counts @ has_sensor >= MIN_DISTINCT_WINDOWS

    def _build_test_prototypes(self) -> Prototypes:
        parts, snr_db = [create_empty_prototypes(len(self.task.sensors))], self.settings.scored_snr_db
        for clips in group_clips(self.splits.test, lambda clip: clip.label):
            for clip in clips:
                capped = replace(clip, window_count=min(clip.window_count, 32))
                features = compute_sensor_fingerprints(self.draw_windows([capped], snr_db))
                symptoms = self._compute_symptoms(clip, len(clips), snr_db)
                parts.append(self._build_prototype(capped, features, symptoms))
        return Prototypes.concatenate(parts)

    def _build_prototype(
        self, clip: Clip, features: np.ndarray, symptoms: np.ndarray | None = None
    ) -> Prototypes:
        present = np.asarray(features.any(2))
        return Prototypes(
            label=np.array([self.classes.index(clip.label)], np.int32),
            domain=np.array([self.domains[get_operating_point(clip)[1:]]], np.int32),
            recordings=to_float32([1]),
            windows=to_float32([count_distinct_windows(clip, self.task.window, self.settings.seed)]),
            mean=to_float32([features.sum(0) / present.sum(0).clip(min=1)[:, None]]),
            present=to_float32([present.any(0)]),
            reach=to_float32([0]),
            symptoms=(np.zeros((2, len(SYMPTOMS)), np.float32) if symptoms is None else symptoms)[None],
        )

    def _compute_symptoms(self, clip: Clip, class_clip_count: int, snr_db: float | None) -> np.ndarray:
        """Returns (2, symptoms): without a baseline, and with one that excludes `clip`. 0 if not measured."""
        symptoms = np.zeros((2, len(SYMPTOMS)), np.float32)
        max_count = int(np.clip(MAX_FRAMES_PER_CLASS // class_clip_count, 1, MAX_FRAMES_PER_CLIP))
        if (frames := self.extractor.extract_frames(clip, max_count, snr_db=snr_db)) is None:
            return symptoms
        rpm, is_contradicted = self.extractor.estimate_rpm(clip, frames)
        if is_contradicted:
            self.notes.append(
                f"{clip.name}: it turns at about {rpm:.0f} r/min, not {clip.machine.rpm:g}. "
                "Its symptoms are left out."
            )
            return symptoms
        symptoms[0] = frames.compute_symptoms(None)[0]
        if baseline := self.extractor.compute_baseline(clip, excluded_clip=clip):
            symptoms[1] = frames.compute_symptoms(baseline)[0]
        return symptoms


def _draw_noised_copies(windows: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Draws `count` of `windows` and applies `augmentation.add_random_noise` to them, but without torch."""
    originals = windows[random.permutation(len(windows))[np.arange(count) % len(windows)]]
    noise_std = (10 ** (-random.uniform(*NOISE_RANGE_DB, (count, 1, 1)) / 20)).astype(np.float32)
    copies = random.standard_normal(originals.shape, np.float32)
    copies *= noise_std
    copies += originals
    copies /= np.where(originals.any(2, keepdims=True), np.sqrt(1 + noise_std**2), np.inf)
    return copies


def _compute_moments(
    rows: list[np.ndarray], labels: list[np.ndarray], counts: np.ndarray
) -> dict[int, Moments]:
    """Returns the moments by sensor. `counts` is (classes, sensors), and excludes the noised copies."""
    if not rows:
        return {}
    features, row_labels, moments = np.concatenate(rows), np.concatenate(labels), {}
    for sensor in np.flatnonzero(counts.any(0)).tolist():
        present = features[:, sensor].any(1)
        sensor_features = features[present, sensor]
        moments[sensor] = Moments.from_features(sensor_features, row_labels[present], counts[:, sensor])
    return moments
