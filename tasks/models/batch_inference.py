"""Runs a network over any number of windows, in batches."""

import numpy as np
import torch
from torch import Tensor

from tasks.models.network import Network
from tasks.models.tensors import Windows
from tasks.scores import ConfusionMatrix, compute_confusion_matrix

INFERENCE_BATCH_SIZE = 128


@torch.no_grad()
def compute_features(network: Network, windows: Windows) -> Tensor:
    """Returns the branches' concatenated features, as (windows, sum(network.widths))."""
    if not len(windows):
        return windows.samples.new_zeros(0, sum(network.widths))
    if network.spec.model == "spectral":
        network.cache_fingerprints(windows.samples, windows.get_fingerprints(network.spec.bands))
        return network.encode(windows.samples)[0]
    return torch.cat([network.encode(samples)[0] for samples in windows.samples.split(INFERENCE_BATCH_SIZE)])


def compute_sensor_features(network: Network, samples: np.ndarray) -> list[np.ndarray]:
    """Maps standardised (windows, sensors, samples) to one array of (windows, width) for each sensor."""
    device = next(network.parameters()).device
    windows = Windows(torch.from_numpy(samples).to(device), torch.zeros(len(samples)))
    return [part.cpu().numpy() for part in compute_features(network, windows).split(network.widths, 1)]


@torch.no_grad()
def compute_logits(network: Network, windows: Windows) -> Tensor:
    """Returns the logits, as (windows, classes)."""
    return network.head(compute_features(network, windows), windows.present.float())


def evaluate_network(network: Network, windows: Windows) -> ConfusionMatrix:
    """Returns the confusion matrix of `network` on the labelled `windows`."""
    predicted = compute_logits(network, windows).argmax(1).cpu().numpy()
    return compute_confusion_matrix(windows.labels.cpu().numpy(), predicted, network.spec.classes)
