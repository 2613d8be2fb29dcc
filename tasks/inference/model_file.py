"""Opens an exported model, and runs it."""

import copy
import math
from pathlib import Path
from typing import Self

import numpy as np

from tasks.array_api import Array
from tasks.data.rates import list_window_rates, select_main_rate_sensors
from tasks.diagnosis.knowledge import DiagnosisParameters
from tasks.errors import FedslimError
from tasks.features.symptoms import SYMPTOMS, Baseline
from tasks.inference.metadata import ModelCard
from tasks.inference.runtime import open_session

BASELINE_ARRAYS = ("baseline_mean", "baseline_spread")


class ModelFile:
    """An ONNX file in a runtime session. Raises FedslimError if fedslim did not export it.

    A model may have a group of channels for each of several rates. `card`, `knowledge` and `run` cover one
    group: that of the main rate, or the one that `select_rate` chose. `sensors` is its slice of the channels.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FedslimError(
                f"{path}: no such model. Give the model.onnx of a run first, then the recordings."
            )
        try:
            self._session = open_session(path, threads=1)  # batches run in parallel instead
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            raise FedslimError(f"{path}: this is not an ONNX model that can be run ({error}).") from error
        self.path, self.card = path, ModelCard.from_props(self._session.get_modelmeta().custom_metadata_map)
        self.reads_symptoms = self._session.get_inputs()[0].name == "symptoms"
        self._check_shapes()
        self.knowledge: DiagnosisParameters | None = None
        self.baseline: Baseline | None = None
        if self.card.knowledge:
            self._read_knowledge()
        self._full_card, self._full_knowledge = self.card, self.knowledge
        self._restrict_to_rate(0)

    def _restrict_to_rate(self, rate_index: int) -> None:
        card = self._full_card
        channels = select_main_rate_sensors(card.channels, card.slow_rates)
        rate = list_window_rates(card.sample_rate, card.slow_rates)[rate_index]
        self.sensors = slice(rate_index * len(channels), (rate_index + 1) * len(channels))
        self.card = card.model_copy(update={"channels": channels, "sample_rate": rate})
        self.knowledge = self._full_knowledge and self._full_knowledge.select_sensors(self.sensors)

    def select_rate(self, rate: float) -> Self:
        """Returns a view of the channels at `rate` Hz if that is a slow rate, or else the model itself."""
        if rate not in (rates := [slow.rate for slow in self.card.slow_rates]):
            return self
        view = copy.copy(self)
        view._restrict_to_rate(1 + rates.index(rate))
        return view

    def pad_input(self, samples: Array) -> Array:
        """Pads (windows, sensors, samples) with zeros for the channels at the other rates."""
        if not self.card.slow_rates:
            return samples
        offsets = range(0, len(self._full_card.channels), len(self.card.channels))
        return np.concatenate([samples * float(offset == self.sensors.start) for offset in offsets], 1)

    def _check_shapes(self) -> None:
        card, ports = self.card, self._session.get_inputs() + self._session.get_outputs()
        shapes = {port.name: port.shape[1:] for port in ports}
        expected_shapes = {"samples": [len(card.channels), card.window], "probabilities": [len(card.classes)]}
        if self.reads_symptoms:
            expected_shapes = {"symptoms": [len(SYMPTOMS)], "probabilities": [len(card.classes)]}
        for name, expected in expected_shapes.items():
            if name not in shapes:
                raise FedslimError(f"{self.path}: the graph has no input or output '{name}'.")
            sizes = zip(shapes[name], expected, strict=False)
            if any(isinstance(actual, int) and actual != size for actual, size in sizes):
                raise FedslimError(f"{self.path}: '{name}' has rows of {shapes[name]}; expected {expected}.")

    def _read_knowledge(self) -> None:
        shapes = self.card.knowledge
        zeros = np.zeros((1, len(self.card.channels), self.card.window), np.float32)
        try:
            [flat] = self._session.run(["knowledge"], {"samples": zeros})
            parts = np.split(flat, np.cumsum(list(map(math.prod, shapes.values())))[:-1])
            arrays = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
            if BASELINE_ARRAYS[0] in arrays:
                self.baseline = Baseline(*map(arrays.pop, BASELINE_ARRAYS))
            self.knowledge = DiagnosisParameters(**arrays)
        except Exception as error:
            raise FedslimError(f"{self.path}: 'knowledge' does not fit the metadata ({error}).") from error

    def run(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Maps raw (windows, sensors, samples) to probabilities and fingerprints.

        They are (windows, classes) and (windows, sensors, features), with 0 features without `knowledge`.
        """
        feed = {"samples": self.pad_input(samples)}
        if self.knowledge is None:
            return self._session.run(["probabilities"], feed)[0], samples[:, :, :0]
        probabilities, fingerprints = self._session.run(["probabilities", "fingerprint"], feed)
        return probabilities, fingerprints[:, self.sensors]

    def classify_symptoms(self, symptoms: np.ndarray) -> np.ndarray:
        """Runs a `symptoms` model: maps (rows, symptoms) to probabilities of (rows, classes)."""
        return self._session.run(["probabilities"], {"symptoms": symptoms.astype(np.float32)})[0]
