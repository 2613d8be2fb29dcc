"""A window's fingerprint: its band powers, its impulsiveness and its envelope spectrum.

It describes a machine's resonances as much as its faults. So it separates fault sizes on a machine that was
trained on, but generalises poorly to another.
"""

import numpy as np

from tasks.array_api import Array, get_namespace
from tasks.signal.spectra import compute_hann_band_power, compute_short_time_power, compute_tukey_spectrum
from tasks.signal.tables import make_uniform_filterbank, make_warped_filterbank

BAND_COUNT, IMPACT_BAND_COUNT, ENVELOPE_BIN_COUNT = 80, 8, 16
SHORT_FRAME_LENGTH = 64
FINGERPRINT_BATCH_SIZE = 64  # windows whose spectra still fit the processor's cache
POWER_FLOOR = 1e-4  # 40 dB below a standardised window's mean power
LOG_SCALE = 0.4  # brings log powers to about the range of a normalised activation


def count_fingerprint_features(band_count: int = BAND_COUNT) -> int:
    """Returns the length of a fingerprint with `band_count` band powers."""
    return band_count + 3 * IMPACT_BAND_COUNT + ENVELOPE_BIN_COUNT


def compute_fingerprint(samples: Array, band_count: int = BAND_COUNT) -> Array:
    """Maps standardised (windows, samples) to (windows, features). Each feature is scaled by LOG_SCALE.

    In order, the features are:
    - the log power in `band_count` frequency bands;
    - for the short-time power in each of IMPACT_BAND_COUNT bands: log(arithmetic mean / geometric mean),
      then log(peak / mean), then the standard deviation of its log;
    - the log spectrum of the log envelope, in ENVELOPE_BIN_COUNT bins. Only these shift with the speed.
    """
    xp, spectrum = get_namespace(samples), compute_tukey_spectrum(samples)
    band_power = spectrum @ make_warped_filterbank(samples, spectrum.shape[-1], band_count) + POWER_FLOOR
    impact_bands = make_uniform_filterbank(samples, SHORT_FRAME_LENGTH // 2, IMPACT_BAND_COUNT)
    power = xp.swapaxes(compute_short_time_power(samples, impact_bands) + POWER_FLOOR, 1, 2)
    log_power, log_mean = xp.log(power), xp.log(xp.mean(power, axis=2))
    mean_log = xp.mean(log_power, axis=2)
    deviations, frame_count = log_power - mean_log[:, :, None], power.shape[2]
    impulsiveness = [
        log_mean - mean_log,
        xp.max(log_power, axis=2) - log_mean,
        xp.linalg.vector_norm(deviations, axis=2) / frame_count**0.5,
    ]
    bins = make_uniform_filterbank(samples, min(ENVELOPE_BIN_COUNT, frame_count // 2), ENVELOPE_BIN_COUNT)
    envelope_power = compute_hann_band_power(xp.mean(deviations, axis=1), bins) + 0.1
    return xp.concat([xp.log(band_power), *impulsiveness, xp.log(envelope_power)], axis=1) * LOG_SCALE


def compute_sensor_fingerprints(windows: np.ndarray, band_count: int = BAND_COUNT) -> np.ndarray:
    """Maps standardised (windows, sensors, samples) to (windows, sensors, features), or zeros if absent."""
    present = windows.any(2)
    fingerprints = np.zeros((*present.shape, count_fingerprint_features(band_count)), np.float32)
    if len(rows := windows[present]):
        batches = np.split(rows, range(FINGERPRINT_BATCH_SIZE, len(rows), FINGERPRINT_BATCH_SIZE))
        fingerprints[present] = np.concatenate([compute_fingerprint(batch, band_count) for batch in batches])
    return fingerprints
