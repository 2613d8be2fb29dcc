"""Runs the fixed features on tensors, so that a network can compute them on its own device."""

from collections.abc import Callable

import torch
from torch import Tensor

from tasks.features.fingerprint import FINGERPRINT_BATCH_SIZE, compute_fingerprint, count_fingerprint_features
from tasks.signal.spectra import compute_short_time_power
from tasks.signal.tables import make_warped_filterbank

SPECTROGRAM_FLOOR = 0.1  # of a standardised window's mean power


def _apply_in_float32(function: Callable[..., Tensor], samples: Tensor, *arguments: int) -> Tensor:
    """Calls `function` without autocast, since bfloat16 would lose the weak bands."""
    if not torch.is_autocast_enabled(samples.device.type):
        return function(samples, *arguments)
    with torch.autocast(samples.device.type, enabled=False):
        return function(samples, *arguments)


def _compute_log_band_power(samples: Tensor, band_count: int, hop_count: int) -> Tensor:
    filterbank = make_warped_filterbank(samples, max(samples.shape[-1] // hop_count, 16), band_count)
    return torch.log(compute_short_time_power(samples, filterbank) + SPECTROGRAM_FLOOR)


def compute_band_frames(samples: Tensor, band_count: int, hop_count: int) -> Tensor:
    """Maps (windows, samples) to log STFT band power, channels-last (windows, bands, 1, hop_count - 1)."""
    log_power = _apply_in_float32(_compute_log_band_power, samples, band_count, hop_count)
    return log_power[:, None].permute(0, 3, 1, 2)


def compute_spectrogram(samples: Tensor) -> Tensor:
    """Maps (windows, samples) to a log-power image of (windows, 1, 64 bands, about 32 frames)."""
    return compute_band_frames(samples, 64, 32).transpose(1, 2)


def average_pool(activations: Tensor) -> Tensor:
    """Averages (rows, channels, height, width) to (rows, channels), with a channels-last, faster gradient."""
    return activations.permute(0, 2, 3, 1).sum((1, 2)) / (activations.shape[2] * activations.shape[3])


def compute_tensor_fingerprints(samples: Tensor, bands: int) -> Tensor:
    """Maps standardised (windows, sensors, samples) to (windows, sensors, features), or zeros if absent."""
    fingerprints = samples.new_zeros(*samples.shape[:2], count_fingerprint_features(bands))
    if len(rows := samples[present := samples.amax(-1) > 0]):
        batches = rows.split(FINGERPRINT_BATCH_SIZE)
        parts = [_apply_in_float32(compute_fingerprint, batch, bands) for batch in batches]
        fingerprints[present] = torch.cat(parts)
    return fingerprints
