"""Diagnosing recordings from Python."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from tasks.errors import FedslimError
from tasks.inference.diagnoser import Diagnoser, Diagnosis
from tasks.inference.model_file import ModelFile
from tasks.inference.recordings import list_recording_specs
from tasks.readers.arrays import Samples

if TYPE_CHECKING:
    from tasks.monitoring.history import History

type PathLike = str | os.PathLike[str]


class MachineOptions(TypedDict, total=False):
    """What is known about a machine and its recordings. All of it is optional.

    Attributes:
        sample_rate: In Hz. An array needs it, and for a file it overrides what the file states.
        channels: The sensors to use, each as `SENSOR` or `SENSOR=COLUMN`. By default all, by name.
        rpm: The shaft's nominal speed.
        bearing: A designation such as "6205", or the bearing's orders or geometry.
        baseline: Healthy recordings of the machine: a file, folder, manifest or array, or a list of them.
    """

    sample_rate: float | None
    channels: str | Sequence[str]
    rpm: float | None
    bearing: str | None
    baseline: Any


def _get_baseline_sources(options: MachineOptions) -> Sequence[object]:
    """Returns the option `baseline` as a list. A list of numbers is one recording."""
    baseline = options.get("baseline")
    if isinstance(baseline, list | tuple) and not (baseline and isinstance(baseline[0], int | float)):
        return baseline
    return [] if baseline is None else [baseline]


class Model:
    """An exported model. Get one from `fedslim.load`."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, ModelFile(path)
        card = self._file.card
        self.classes, self.channels, self.sample_rate = card.classes, card.channels, card.sample_rate

    def _build_diagnoser(self, options: MachineOptions) -> Diagnoser:
        return Diagnoser(self._file, **options | {"baseline": _get_baseline_sources(options)})

    def diagnose(self, recording: PathLike | Samples, **options: Unpack[MachineOptions]) -> Diagnosis:
        """Diagnoses one recording.

        It is a file; an array of one channel, or of several either way round; or named channels, as a dict of
        arrays or a DataFrame.
        """
        listed = list_recording_specs(recording)
        if len(listed) > 1:
            raise FedslimError(f"{recording} holds {len(listed)} recordings. Use `diagnose_all`.")
        return self._build_diagnoser(options).diagnose(listed[0])

    def diagnose_all(
        self, *recordings: PathLike | Samples, **options: Unpack[MachineOptions]
    ) -> list[Diagnosis]:
        """Diagnoses files, arrays, and all that is in folders or manifests. The baseline is read once."""
        diagnoser = self._build_diagnoser(options)
        return [
            diagnoser.diagnose(listed)
            for recording in recordings
            for listed in list_recording_specs(recording)
        ]

    def export(self, out: PathLike, **options: Unpack[MachineOptions]) -> Model:
        """Writes one machine's own ONNX file, with its speed, bearing and baseline built in, and opens it."""
        from tasks.export.machine_export import write_machine_file

        write_machine_file(self._build_diagnoser(options), Path(out).expanduser())
        return Model(Path(out).expanduser())

    def monitor(
        self,
        snapshots: PathLike,
        *,
        out: PathLike,
        baseline_first: int | None = None,
        trust_baseline: bool = False,
        restart_at: str | datetime | None = None,
        timeout: float | None = None,
        unit: str | None = None,
        full_scale: str | float | None = None,
        sensitivity: str | None = None,
        **options: Unpack[MachineOptions],
    ) -> History:
        """Gives each snapshot in a folder or a manifest a verdict, and writes a page and a table into `out`.

        Called again with the same `out`, it adds the snapshots that are new to the history there.

        Args:
            baseline_first: Without a `baseline`, how many of the first snapshots serve as one. By default 20.
            trust_baseline: Takes the baseline as healthy even if the model finds a fault in it.
            restart_at: The time of a repair. It clears the state, and a new baseline begins there.
            timeout: The hours after which a silent logger or a lost signal is reported. By default, learned.
            unit: That of the samples, such as "g", where the files state none.
            full_scale: What the largest value of an audio file stands for, such as "16 g" or "5 V".
            sensitivity: The sensor's, such as "100 mV/g", for samples in volts or counts.
        """
        from fedslim_app.monitoring import run_monitor
        from tasks.monitoring.monitor import MonitorOptions

        return run_monitor(
            self._build_diagnoser(options | {"baseline": None}),
            Path(snapshots).expanduser(),
            Path(out).expanduser(),
            MonitorOptions(
                baseline=_get_baseline_sources(options),
                baseline_first=baseline_first,
                trust_baseline=trust_baseline,
                restart_at=restart_at,
                timeout=timeout,
                unit=unit,
                full_scale=full_scale,
                sensitivity=sensitivity,
            ),
        )

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, classes={self.classes})"


def load(path: PathLike) -> Model:
    """Opens a run folder's model, or an exported ONNX file."""
    file = Path(path).expanduser()
    if file.is_dir() and not (file := file / "model.onnx").is_file():
        raise FedslimError(
            f"{file.parent} holds no model.onnx. A run writes one when it ends, unless `export` is off."
        )
    return Model(file)


def monitor(model: PathLike | Model, snapshots: PathLike, **options: Any) -> History:
    """Does what `fedslim monitor` does. It takes the keywords of `Model.monitor`."""
    return (model if isinstance(model, Model) else load(model)).monitor(snapshots, **options)
