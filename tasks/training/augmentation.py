"""Data augmentation of standardised windows, as tensors of (windows, sensors, samples)."""

import torch
from torch import Tensor

from tasks.models.discriminant import NOISE_RANGE_DB

SENSOR_DROPOUT = 0.3


def add_random_noise(samples: Tensor, random: torch.Generator) -> Tensor:
    """Adds white noise at an SNR drawn from NOISE_RANGE_DB for each window, and rescales to unit power.

    An absent sensor stays all zeros.
    """
    low, high = NOISE_RANGE_DB
    noise_std = 10 ** (-(low + (high - low) * torch.rand(len(samples), 1, 1, generator=random)) / 20)
    noise = (torch.randn(samples.shape, generator=random) * noise_std).to(samples.device)
    scale = (1 + noise_std**2).rsqrt().to(samples.device) * (samples.amax(-1, keepdim=True) > 0)
    return (samples + noise) * scale


def augment_batch(samples: Tensor, random: torch.Generator) -> slice:
    """Augments a shuffled batch in place, and returns the rows whose waveforms changed.

    Those rows, half of the batch, get a circular shift and noise. In all rows, each sensor is then zeroed
    with probability SENSOR_DROPOUT, but one always remains.
    """
    count, sensor_count, length = len(samples) // 2, *samples.shape[1:]
    shifts = torch.randint(length, (count,), generator=random).to(samples.device)
    rotations = torch.cat([samples[:count]] * 2, 2).unfold(2, length, 1)
    shifted = rotations[torch.arange(count, device=samples.device), :, shifts]
    samples[:count] = add_random_noise(shifted, random)
    if sensor_count > 1:
        present = samples.amax(-1) > 0
        draws = torch.rand(present.shape, generator=random).to(samples.device) * present
        samples *= ((draws > SENSOR_DROPOUT) | (draws == draws.amax(1, keepdim=True)))[:, :, None]
    return slice(count)
