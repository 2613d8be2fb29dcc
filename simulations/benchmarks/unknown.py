"""Measures `unknown`: each kind of fault in turn is withheld from all sites, and other rigs are diagnosed.

Two sites share the first 70% of each recording. The last 30% is diagnosed, with no options and then with the
speed, the bearing and a baseline.
"""

import csv
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import typer

from simulations.benchmarks.commands import ensure_run
from tasks.datasets import Dataset, load_dataset
from tasks.inference.diagnoser import Diagnoser
from tasks.inference.model_file import ModelFile
from tasks.inference.recordings import RecordingSpec

RIGS = ("cwru", "hit-sm", "adi-cbm")
SPANS = {"north": (0, 0.35), "south": (0.35, 0.7), "test": (0.7, 1)}  # as fractions of a recording


@dataclass(frozen=True)
class Recording:
    """The first sensor of one public recording."""

    rig: Dataset
    label: str
    rpm: float | None
    samples: np.ndarray

    def get_span(self, name: str) -> np.ndarray:
        """Returns the samples of one of SPANS."""
        start, stop = (round(fraction * len(self.samples)) for fraction in SPANS[name])
        return self.samples[start:stop]


def strip_fault_size(label: str) -> str:
    """Returns the kind of fault: `label` without its size, which is a number or else L or H."""
    return re.sub(r"\d+$|^[LH](?=[IO]R)", "", label)


def load_recordings(rig_name: str, data_directory: str | None) -> Iterator[Recording]:
    """Reads a rig's recordings, but for CWRU's at 1 hp."""
    rig = load_dataset(rig_name)
    for row in rig.recordings:
        if row.condition != "1hp":
            signal = rig.read_file(path := rig.locate_file(row, data_directory))
            column = rig.find_channel_index(next(iter(rig.sensors)), path, signal.channels)
            label = "healthy" if row.label in ("N", "Normal") else row.label
            yield Recording(rig, label, row.rpm, signal.read(0, signal.length, [column])[0])


def train_model(recordings: list[Recording], seed: int) -> ModelFile:
    """Trains the default strategy on the sites north and south."""
    rows: list[list[object]] = [["path", "label", "site", "sample_rate", "rpm", "bearing"]]
    with tempfile.TemporaryDirectory() as directory:
        for (index, recording), site in product(enumerate(recordings), ("north", "south")):
            np.save(path := Path(directory, f"{site}-{index}.npy"), recording.get_span(site))
            rig = recording.rig
            rows.append([path.name, recording.label, site, rig.sample_rate, recording.rpm, rig.bearing])
        with (manifest := Path(directory, "manifest.csv")).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        ensure_run(Path(directory, "run"), {"data": manifest, "seed": seed, "export": "true"})
        return ModelFile(Path(directory, "run", "model.onnx"))


def diagnose_recording(model: ModelFile, recording: Recording, baseline: Recording | None = None) -> str:
    """Returns the label of the test span. With a `baseline`, the model also gets speed and bearing."""
    rig, diagnoser = recording.rig, Diagnoser(model, sample_rate=recording.rig.sample_rate)
    if baseline:
        spans = [baseline.get_span("north")]
        diagnoser = Diagnoser(
            model, sample_rate=rig.sample_rate, rpm=recording.rpm, bearing=rig.bearing, baseline=spans
        )
    return diagnoser.diagnose(RecordingSpec(recording.get_span("test"))).label


def evaluate_fold(
    recordings: list[Recording], other_recordings: list[Recording], withheld_kind: str, seed: int
) -> Iterator[tuple[str, str, str]]:
    """Trains on one rig without `withheld_kind`. Yields each diagnosis as (case, answer, expected label)."""
    model = train_model([row for row in recordings if strip_fault_size(row.label) != withheld_kind], seed)
    for recording in recordings:
        label = recording.label
        case = "A withheld fault" if strip_fault_size(label) == withheld_kind else "A known class"
        baseline = next(row for row in recordings if row.label == "healthy" and row.rpm == recording.rpm)
        yield f"{case}, with no options", diagnose_recording(model, recording), label
        yield (
            f"{case}, with speed, bearing and baseline",
            diagnose_recording(model, recording, baseline),
            label,
        )
    for recording in other_recordings:
        answer = strip_fault_size(diagnose_recording(model, recording))
        yield "Another rig, with no options", answer, strip_fault_size(recording.label)


def main(data_dir: str | None = None, seeds: int = 5) -> None:
    """Prints how many recordings got each kind of answer, summed over rigs, withheld faults and seeds."""
    rigs = {name: list(load_recordings(name, data_dir)) for name in RIGS}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for seed, (name, recordings) in product(range(seeds), rigs.items()):
        other_recordings = [recording for other in RIGS if other != name for recording in rigs[other]]
        for kind in sorted({strip_fault_size(recording.label) for recording in recordings} - {"healthy"}):
            for case, answer, expected in evaluate_fold(recordings, other_recordings, kind, seed):
                error = answer if answer in ("unknown", "healthy") else "another fault"
                counts[case]["right" if answer == expected else error] += 1
    for case, outcomes in sorted(counts.items()):
        shares = ", ".join(f"{name} {count / outcomes.total():.1%}" for name, count in outcomes.most_common())
        print(f"{case} ({outcomes.total()} answers): {shares}")


if __name__ == "__main__":
    typer.run(main)
