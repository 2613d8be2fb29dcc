"""The training loop. Methods differ only in the loss function that they pass to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from tasks.models.network import Network, seed_global_generators
from tasks.models.tensors import Windows
from tasks.models.transforms import compute_tensor_fingerprints
from tasks.randomness import derive_seed
from tasks.settings import TrainingSettings
from tasks.training.augmentation import augment_batch
from tasks.training.optimiser import Optimiser, ParameterGroup


@dataclass(frozen=True)
class Batch:
    """One mini-batch, as a loss function receives it."""

    samples: Tensor  # (windows, sensors, samples), standardised
    labels: Tensor  # (windows,)
    rows: Tensor  # (windows,): indices into the training set, for looking up targets


@dataclass(frozen=True)
class TrainingResult:
    """A summary of one call of `train_network`."""

    window_count: int  # summed over the steps
    loss: float  # the mean over the steps


type Loss = Callable[[Network, Batch], Tensor]


def compute_cross_entropy(network: Network, batch: Batch) -> Tensor:
    """Returns the batch's mean cross-entropy, which is the default loss."""
    return functional.cross_entropy(network(batch.samples), batch.labels)


def torch_generator(*purpose: object) -> torch.Generator:
    """Creates a generator seeded from `purpose`, on the CPU, so that draws don't depend on the device."""
    return torch.Generator().manual_seed(derive_seed(*purpose))


def _build_batch(network: Network, windows: Windows, rows: Tensor, random: torch.Generator | None) -> Batch:
    """Selects `rows` of `windows`, and augments them unless `random` is None."""
    samples = windows.samples.index_select(0, rows)
    changed = augment_batch(samples, random) if random else None
    if network.spec.model == "spectral":
        fingerprints = windows.get_fingerprints(network.spec.bands)[rows]
        if changed:
            fingerprints[changed] = compute_tensor_fingerprints(samples[changed], network.spec.bands)
        network.cache_fingerprints(samples, fingerprints)
    return Batch(samples, windows.labels[rows], rows)


def compute_learning_rate(settings: TrainingSettings, progress: float) -> float:
    """Returns the scheduled learning rate. `progress` is the fraction of the rounds completed."""
    decay = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1
    return settings.learning_rate * decay


def count_steps(epochs: int, window_count: int, batch_size: int) -> int:
    """Returns the number of optimiser steps in `epochs` passes over `window_count` windows."""
    return epochs * math.ceil(window_count / batch_size)


def _iterate_batch_rows(window_count: int, batch_size: int, random: torch.Generator) -> Iterator[Tensor]:
    """Yields row indices endlessly, reshuffled each epoch. Batch sizes differ by at most one."""
    batch_count = count_steps(1, window_count, batch_size)
    while True:
        yield from torch.randperm(window_count, generator=random).tensor_split(batch_count)


def train_network(
    network: Network,
    windows: Windows,
    settings: TrainingSettings,
    random: torch.Generator,
    *,
    steps: int,
    learning_rate: float,
    loss: Loss = compute_cross_entropy,
    groups: Sequence[ParameterGroup] | None = None,
    after_step: Callable[[], None] | None = None,
) -> TrainingResult:
    """Trains `network` in place for `steps` batches, and leaves it in eval mode.

    `groups` replaces the default of all parameters at `learning_rate`. `after_step` runs after each update.
    """
    optimiser = Optimiser(groups or [(list(network.parameters()), learning_rate)], settings)
    device, is_mixed_precision = windows.samples.device, settings.precision == "bfloat16"
    augmentation_random = random if settings.augment and network.spec.model != "symptoms" else None
    window_count, losses = 0, []
    global_seed = seed_global_generators(random.initial_seed(), device)
    network.train()
    with global_seed if network.uses_global_generator else nullcontext():
        for rows in islice(_iterate_batch_rows(len(windows), settings.batch_size, random), steps):
            batch = _build_batch(network, windows, rows.to(device), augmentation_random)
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed_precision):
                batch_loss = loss(network, batch)
            batch_loss.backward()
            optimiser.apply_gradients()
            if after_step:
                after_step()
            window_count += len(rows)
            losses.append(batch_loss.detach())
    network.eval()
    return TrainingResult(window_count, float(torch.stack(losses).mean()) if losses else 0.0)
