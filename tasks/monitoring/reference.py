"""What the baseline teaches about a machine at one speed. It is stored, so the baseline is read once."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tasks.data.task import Clip
from tasks.diagnosis.clips import Segments
from tasks.diagnosis.evidence import Evidence
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.features.frames import OrderFeatureExtractor
from tasks.features.symptoms import Baseline
from tasks.inference.model_file import ModelFile
from tasks.inference.streaming import StreamingDiagnoser
from tasks.monitoring.envelope import MAX_LOOKBACK, measure_orders
from tasks.monitoring.limits import Limits, collect_indicators
from tasks.monitoring.snapshot import Snapshot
from tasks.monitoring.spectrum import compute_median_lines, is_same_rate

SAME_SPEED = 0.05  # limits hold for speeds within this share of the baseline's


class StoredDiagnoser(StreamingDiagnoser):
    """Diagnoses from evidence that was stored, where `StreamingDiagnoser` would read samples."""

    def __init__(self, model: ModelFile, sensors: Sequence[str], rate: float) -> None:
        super().__init__(model, OrderFeatureExtractor(sensors, rate, []))

    def compute_segments(self, clip: Clip) -> Segments:
        return Segments(cast(Evidence, clip), np.empty(0))

    def add_baseline(self, healthy: list[Evidence]) -> DiagnosisParameters | None:
        if not (self.knowledge and healthy):
            return self.knowledge
        return self.knowledge.add_baseline(
            *self.compute_baseline_prototypes(cast(list[Clip], healthy), self.knowledge.scale)
        )


@dataclass(frozen=True, eq=False)
class Reference:
    sensors: tuple[str, ...]
    names: tuple[str, ...]  # the files' own, or "" for a sensor that the baseline lacks
    rate: float
    model_rate: float
    rpm: float | None
    step: float
    averaged: bool  # whether its snapshots are short
    lines: np.ndarray
    limits: Limits
    baseline: Baseline | None
    knowledge: DiagnosisParameters | None

    @classmethod
    def from_snapshots(cls, snapshots: Sequence[Snapshot], model: ModelFile) -> Reference:
        first = snapshots[0]
        averaged = 2 * sum("samples" in item.arrays for item in snapshots) > len(snapshots)
        measured = [
            measure_orders(item, snapshots[max(at - MAX_LOOKBACK, 0) : at]).measured
            if averaged == ("samples" in item.arrays)
            else None
            for at, item in enumerate(snapshots)
        ]
        measurements = [item for item in measured if item is not None]
        speeds = [item.rpm for item in snapshots if item.rpm]
        return cls(
            first.sensors,
            tuple(max(names) for names in zip(*(item.names for item in snapshots), strict=True)),
            first.rate,
            first.model_rate,
            float(np.median(speeds)) if speeds else None,
            float(np.median([item.step for item in snapshots])),
            averaged,
            compute_median_lines([item.arrays["profile"].astype(np.float32) for item in snapshots]),
            Limits.from_readings(
                np.stack([collect_indicators(*pair) for pair in zip(snapshots, measured, strict=True)])
            ),
            Baseline.from_measurements(np.stack(measurements)) if measurements else None,
            StoredDiagnoser(model, first.sensors, first.model_rate).add_baseline(
                [item.evidence for item in snapshots if item.evidence]
            ),
        )

    def pack_fields(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        parts = {"limits": self.limits, "baseline": self.baseline, "knowledge": self.knowledge}
        arrays = {
            f"{build_part}.{key}": v
            for build_part, item in parts.items()
            if item
            for key, v in vars(item).items()
        }
        facts = {key: value for key, value in vars(self).items() if key not in (*parts, "lines")}
        return facts, arrays | {"lines": self.lines}

    @classmethod
    def from_packed_fields(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Reference:
        def build_part(name: str, kind: type) -> Any:
            item = {key.partition(".")[2]: v for key, v in arrays.items() if key.startswith(f"{name}.")}
            return kind(**item) if item else None

        return cls(
            **facts,
            lines=arrays["lines"],
            limits=build_part("limits", Limits),
            baseline=build_part("baseline", Baseline),
            knowledge=build_part("knowledge", DiagnosisParameters),
        )


def compute_speed_gap(first: float | None, second: float | None) -> float:
    """Returns the share by which two speeds differ. A speed that is not stated is taken to be the same."""
    return abs(math.log(first / second)) if first and second else 0


def fit_references(snapshots: Sequence[Snapshot], model: ModelFile) -> list[Reference]:
    """Learns one reference for each stated speed, from the snapshots with the commonest sensors and rate."""
    [((sensors, rate), _)] = Counter(
        (item.sensors, float(f"{item.rate:.3g}")) for item in snapshots
    ).most_common(1)
    groups: list[list[Snapshot]] = []
    for item in snapshots:
        if item.sensors == sensors and is_same_rate(item.rate, rate):
            group = next(
                (group for group in groups if compute_speed_gap(group[0].rpm, item.rpm) <= SAME_SPEED), []
            )
            groups += [] if group else [group]
            group.append(item)
    return [Reference.from_snapshots(group, model) for group in sorted(groups, key=len, reverse=True)]
