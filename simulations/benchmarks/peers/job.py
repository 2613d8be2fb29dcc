"""What every peer shares: the reference job's hyperparameters, its plain network, and its windows."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SITE_COUNT, EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE = 3, 5, 64, 1e-3
ROUND_COUNT = int(os.environ.get("REFERENCE_ROUNDS", "10"))


class Cnn(nn.Sequential):
    """Maps windows of shape (window_count, 1, sample_count) to the logits of ten classes."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv1d(1, 16, 64, 8, 28, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(16, 32, 5, padding=2, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(32, 64, 3, padding=1, bias=False), nn.BatchNorm1d(64), nn.ReLU()),
            *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        )


def load_windows(name: str) -> tuple[Tensor, Tensor]:
    """Returns the stored samples and labels of `name`: `train0`, `validation0`, ... or `test`."""
    with np.load(os.environ["REFERENCE_WINDOWS"]) as stored:
        return torch.from_numpy(stored[f"{name}.samples"]), torch.from_numpy(stored[f"{name}.labels"])


def train_network(network: nn.Module, samples: Tensor, labels: Tensor) -> None:
    """Trains for EPOCH_COUNT epochs with a new Adam optimiser."""
    loader = DataLoader(TensorDataset(samples, labels), BATCH_SIZE, shuffle=True)
    optimiser = torch.optim.Adam(network.train().parameters(), LEARNING_RATE)
    for _ in range(EPOCH_COUNT):
        for inputs, targets in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(inputs), targets).backward()
            optimiser.step()


@torch.no_grad()
def compute_accuracy(network: nn.Module, samples: Tensor, labels: Tensor) -> float:
    """Returns the fraction of windows that are classified correctly."""
    predicted = torch.cat([network.eval()(batch).argmax(1) for batch in samples.split(BATCH_SIZE)])
    return float((predicted == labels).float().mean())


def write_result(network: nn.Module) -> None:
    """Writes the test accuracy as JSON to the path in REFERENCE_RESULT."""
    result = json.dumps({"accuracy": compute_accuracy(network, *load_windows("test"))})
    Path(os.environ["REFERENCE_RESULT"]).write_text(result)
