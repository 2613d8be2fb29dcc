"""A trained network as plain arrays. The `spectral` and `symptoms` ones run and export without torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tasks.array_api import Array
from tasks.features.fingerprint import BAND_COUNT, compute_sensor_fingerprints
from tasks.models.spec import DENSE_MODELS, ModelSpec

if TYPE_CHECKING:
    from tasks.models.network import Network

type Weights = Mapping[str, np.ndarray]
# Adds a weight matrix of (outputs, inputs) to a graph, untransposed so that int8 scales stay per output.
type ConstantConverter = Callable[[np.ndarray], Array]
BATCH_NORM_EPSILON = 1e-5


@dataclass
class StoredNetwork:
    """A network's spec and weights, with the part of `Network`'s interface that needs no torch."""

    spec: ModelSpec
    weights: dict[str, np.ndarray]
    _module: Network | None = field(default=None, repr=False)

    @classmethod
    def from_network(cls, network: Network | StoredNetwork) -> StoredNetwork:
        """Copies a torch network's weights. A `StoredNetwork` is returned as it is."""
        if isinstance(network, StoredNetwork):
            return network
        return cls(network.spec, network.to_arrays(), network)

    @property
    def parameter_count(self) -> int:
        return sum(value.size for value in self.weights.values())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the weights by name, without copying."""
        return self.weights

    def load(self, arrays: Weights) -> StoredNetwork:
        """Replaces all weights with `arrays`."""
        self.weights, self._module = dict(arrays), None
        return self

    def to_module(self) -> Network:
        """Returns the torch network, which is built on the CPU at the first call."""
        if self._module is None:
            import torch

            from tasks.models.network import build_network

            self._module = build_network(self.spec, torch.device("cpu")).load(self.weights)
        return self._module

    def compute_features(self, inputs: np.ndarray, cached: np.ndarray | None = None) -> list[np.ndarray]:
        """Maps standardised (windows, sensors, samples) to one array of (windows, width) for each sensor.

        `cached` has the fingerprints of `inputs` for the default band count, if the caller has them.
        """
        if self.spec.model not in DENSE_MODELS:
            from tasks.models.batch_inference import compute_sensor_features

            return compute_sensor_features(self.to_module(), inputs)
        if self.spec.model == "spectral":
            if cached is None or self.spec.bands != BAND_COUNT:
                cached = compute_sensor_fingerprints(inputs, self.spec.bands)
            inputs = cached
        return [apply_dense_branch(self, sensor, inputs[:, sensor]) for sensor in range(inputs.shape[1])]

    def predict_probabilities(self, inputs: np.ndarray, cached: np.ndarray | None = None) -> np.ndarray:
        """Returns probabilities of (windows, classes). The arguments are those of `compute_features`."""
        present = inputs.any(2).astype(np.float32)
        return softmax(compute_head_logits(self, self.compute_features(inputs, cached), present))


def softmax(logits: Array) -> Array:
    """Applies softmax to (rows, classes). Unlike SciPy's, it can be traced into an ONNX graph."""
    exponentials = np.exp(logits - np.max(logits, 1, keepdims=True))
    return exponentials / np.sum(exponentials, 1, keepdims=True)


def fold_batch_norm(weights: Weights, block: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weights and biases of the block whose key prefix is `block`, with BatchNorm merged in."""
    matrix, variance = weights[f"{block}.linear.weight"], weights[f"{block}.norm.running_var"]
    scale = weights[f"{block}.norm.weight"] / np.sqrt(variance + BATCH_NORM_EPSILON)
    biases = weights[f"{block}.norm.bias"] - scale * weights[f"{block}.norm.running_mean"]
    return matrix * scale.reshape(-1, *[1] * (matrix.ndim - 1)), biases


def apply_dense_branch(
    network: StoredNetwork, sensor: int, inputs: Array, to_constant: ConstantConverter = np.asarray
) -> Array:
    """Runs one sensor's `DenseBranch` in NumPy: maps (rows, fixed features) to (rows, width)."""
    hidden, depth = inputs, len(network.spec.widths[sensor])
    for block in range(depth):
        matrix, biases = fold_batch_norm(network.weights, f"branches.{sensor}.blocks.{block}")
        hidden = np.maximum(hidden @ np.swapaxes(to_constant(matrix), 0, 1) + biases, 0)
    return np.concatenate([inputs, hidden], 1) if depth else inputs


def compute_head_logits(
    network: StoredNetwork, features: list[Array], present: Array, to_constant: ConstantConverter = np.asarray
) -> Array:
    """Runs the head in NumPy: maps each sensor's (rows, width) to logits of (rows, classes).

    `present` is (rows, sensors), and 0 for an absent sensor.
    """
    weights, head = network.weights, network.spec.head

    def apply_layer(name: str, inputs: Array) -> Array:
        matrix = to_constant(weights[f"head.{name}.weight"])
        return inputs @ np.swapaxes(matrix, 0, 1) + weights[f"head.{name}.bias"]

    if head != "fitted":
        hidden = features[0]
        if len(features) > 1:
            hidden = np.concatenate([part * present[:, i : i + 1] for i, part in enumerate(features)], 1)
        if head == "hidden":
            hidden = np.maximum(apply_layer("hidden", hidden), 0)
        return apply_layer("output", hidden)
    if len(features) == 1:
        return apply_layer("sensors.0", features[0])
    total = 0.0
    for sensor, sensor_features in enumerate(features):
        logits = apply_layer(f"sensors.{sensor}", sensor_features)
        shifted = logits - np.max(logits, 1, keepdims=True)
        log_probs = shifted - np.log(np.sum(np.exp(shifted), 1, keepdims=True))
        log_probs = np.where(weights["head.known"][sensor] > 0, log_probs, weights["head.fallback"])
        total = total + log_probs * present[:, sensor : sensor + 1]
    return total
