"""Order-domain features of a frame. They are relative to the shaft's speed, and so comparable.

A bearing's geometry fixes its fault orders (BPFO, BPFI, BSF). The log envelope of each of several frequency
bands is transformed, and its spectrum is sampled at those orders and their harmonics.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tasks.array_api import Array
from tasks.kinematics.machine import Bearing
from tasks.power_spectrum import compute_power_spectrum
from tasks.signal.spectra import DB_PER_LOG_POWER, split_overlapping_frames, standardise_with_level
from tasks.signal.tables import cache_table, make_hann_dft_matrix, make_hann_window, make_range, to_float32

FRAME_TURNS, FRAME_SECONDS = 48, 1.0  # a frame lasts for the longer of these, if the recording does
MIN_TURNS = 8
MAX_FRAME_SAMPLES = 5_000_000  # bounds memory; a whole frame at 30 r/min and 51.2 kHz fits
MIN_SAMPLES_PER_TURN = 16
HARMONIC_COUNT = 4
HARMONICS = tuple(range(1, HARMONIC_COUNT + 1))
SPEED_RANGE = 0.06  # the largest relative deviation of the true speed from the nominal one
SLIP_RANGE = 0.01  # and of a bearing line from its kinematic order
# The BPFO and BPFI orders of bearings with 7 to 11 balls, which are searched if no bearing is given.
OUTER_RANGE, INNER_RANGE = (2.6, 4.3), (4.4, 6.6)
NOISE_LOG_SNR = 1.5  # the typical maximum of `compute_log_snr` in a search over noise
# The lower and upper edge of each demodulation band, as fractions of the Nyquist frequency.
ENVELOPE_BANDS = to_float32(
    [(start / parts, (start + 1) / parts) for parts in (1, 2, 4) for start in np.arange(0, parts - 0.9, 0.5)]
)
SHAPE_BAND_COUNT = 16
CHUNK_SAMPLES = 1 << 19  # the short spectra of a longer frame are computed in chunks, to bound memory

# The column indices of `extract_order_features`.
LEVEL, SPEED, ROTATION, OUTER, INNER, BALL, MODULATION, KURTOSIS, ENVELOPE_VARIATION, ELECTRICAL = range(10)
SHAFT_LINES = slice(ELECTRICAL + 1, ELECTRICAL + 1 + HARMONIC_COUNT)
SHAPE = slice(SHAFT_LINES.stop, SHAFT_LINES.stop + SHAPE_BAND_COUNT)
COLUMN_COUNT = SHAPE.stop


def compute_frame_length(rate: float, rpm: float) -> int:
    """Returns a frame's length in samples. It exceeds MAX_FRAME_SAMPLES only where MIN_TURNS turns do."""
    length = round(max(FRAME_TURNS * 60 / rpm, FRAME_SECONDS) * rate)
    return min(length, max(MAX_FRAME_SAMPLES, math.ceil(MIN_TURNS * 60 / rpm * rate)))


@dataclass(frozen=True)
class Framing:
    """The analysis sizes for frames of `length` samples at `rate` Hz, on a shaft at a nominal `rpm`."""

    rate: float
    rpm: float
    bearing: Bearing | None
    length: int

    @cached_property
    def samples_per_turn(self) -> float:
        return self.rate * 60 / self.rpm

    @property
    def turn_count(self) -> float:
        return self.length / self.samples_per_turn

    @cached_property
    def max_order(self) -> float:
        """The highest order that the envelope must resolve."""
        return max(24, 1.1 * HARMONIC_COUNT * self.bearing.inner + 1) if self.bearing else 24

    @cached_property
    def hop(self) -> int:
        """The STFT hop in samples. It is capped to keep the DFT matrix small; pooling decimates further."""
        return int(np.clip(round(self.samples_per_turn / (2 * self.max_order)), 1, 42))

    @cached_property
    def hops_per_segment(self) -> int:
        """The STFT window's length in hops."""
        return max(3, 6 // self.hop)

    @cached_property
    def pool_size(self) -> int:
        """The number of STFT segments that are averaged into one envelope sample."""
        return max(int(self.samples_per_turn / self.hop / (2 * self.max_order)), 1)

    @cached_property
    def envelope_length(self) -> int:
        """The number of envelope samples in a frame."""
        return (self.length // self.hop - self.hops_per_segment + 1) // self.pool_size

    @cached_property
    def fft_size(self) -> int:
        """The envelope's length after zero padding."""
        return 1 << math.ceil(math.log2(1.7 * self.envelope_length))

    @cached_property
    def bins_per_order(self) -> float:
        return self.fft_size * self.hop * self.pool_size / self.samples_per_turn


@cache_table
def _make_envelope_filterbank(like: Array, bin_count: int) -> Array:
    """Returns (bins, bands) weights that average the bins of each of ENVELOPE_BANDS."""
    start = np.floor(ENVELOPE_BANDS[:, 0] * bin_count)
    stop = np.maximum(np.floor(ENVELOPE_BANDS[:, 1] * bin_count), start + 1)
    centres = make_range(like, bin_count)[:, None] + 0.5
    return ((centres > start) & (centres < stop)).astype(np.float32) / (stop - start)


@cache_table
def _make_shape_filterbank(like: Array, fft_size: int, samples_per_turn: float) -> Array:
    """Returns (bins, bands) weights that sum log-spaced bands, from order 4 to 0.4 x the sample rate."""
    edges = np.geomspace(4 / samples_per_turn, 0.4, SHAPE_BAND_COUNT + 1, dtype=np.float32) * fft_size
    bins = make_range(like, fft_size // 2 + 1)[:, None]
    return np.clip(np.minimum(bins + 0.5, edges[1:]) - np.maximum(bins - 0.5, edges[:-1]), 0, 1)


def _make_grid(like: Array, first: float, last: float, count: int) -> Array:
    """Returns `np.linspace(first, last, count)` as a formula, which an exported graph stores compactly."""
    return first + make_range(like, count) * ((last - first) / (count - 1))


def _compute_short_spectra(samples: Array, framing: Framing) -> tuple[Array, Array]:
    """Returns the STFT power as (frames, times, bins), and the low-passed signal as (frames, times, 1)."""
    size, pool_size = framing.hop * framing.hops_per_segment, framing.pool_size
    segments = split_overlapping_frames(samples, framing.hop, framing.hops_per_segment)
    squares = np.square(segments @ make_hann_dft_matrix(samples, size, size // 2))
    power, window = squares[..., : size // 2] + squares[..., size // 2 :], make_hann_window(samples, size)
    low_passed = segments @ (window / np.sum(window, 0))[:, None]
    if pool_size > 1:
        power, low_passed = (
            np.mean(values.reshape(-1, values.shape[1] // pool_size, pool_size, values.shape[2]), 2)
            for values in (power, low_passed)
        )
    return power, low_passed


def compute_order_spectra(frames: Array, framing: Framing) -> tuple[Array, Array]:
    """Returns the order spectra of standardised (frames, samples), and each frame's envelope variation.

    The spectra are power, as (frames, bins, columns), with `framing.bins_per_order` bins in each order. There
    is a column for the log envelope of each of ENVELOPE_BANDS. The last column is the signal's spectrum, in
    which a line's value is its fraction of the total power.
    """
    count, stride = framing.envelope_length, framing.hop * framing.pool_size
    chunk_length, length = max(CHUNK_SAMPLES // stride, 1) * stride, count * stride
    segment_length = framing.hop * framing.hops_per_segment
    overlap = segment_length - framing.hop
    chunks = [
        _compute_short_spectra(frames[:, start : min(start + chunk_length, length) + overlap], framing)
        for start in range(0, length, chunk_length)
    ]
    power, low_passed = (np.concatenate(parts, 1) for parts in zip(*chunks, strict=True))
    filterbank = _make_envelope_filterbank(frames, segment_length // 2)
    # The bins are whitened, so that a strong band without impacts does not mask a weak one with them.
    envelopes = np.log((power / (np.mean(power, 1, keepdims=True) + 1e-12)) @ filterbank + 0.05)
    means = np.mean(envelopes, 1, keepdims=True)
    taper = np.sin((make_range(frames, count)[:, None] + 0.5) * (math.pi / count))
    columns = np.concatenate([envelopes - means, low_passed * taper * (math.sqrt(8) / count)], 2) * taper
    spectra = compute_power_spectrum(np.swapaxes(columns, 1, 2), framing.fft_size)
    return np.swapaxes(spectra, 1, 2), -np.min(means[:, 0, :4], 1)


def compute_log_snr(power: Array, framing: Framing) -> Array:
    """Computes log(1 + power / noise floor) for `power` of (frames, bins, columns).

    The noise floor is estimated from the geometric mean of the bins within one order on either side.
    """
    log_power, bin_count, radius = np.log(power + 1e-12), power.shape[1], int(framing.bins_per_order)
    sums, bins = np.cumsum(log_power, 1), make_range(power, bin_count)
    first, last = np.maximum(bins - radius, 0), np.minimum(bins + radius, bin_count - 1)
    total = np.take(sums, last.astype(np.int64), 1) - np.take(sums, first.astype(np.int64), 1)
    # For exponentially distributed power, the mean log is the log mean less Euler's constant.
    log_floor = total / (last - first)[:, None] + np.euler_gamma
    return np.log(1 + np.exp(log_power - log_floor))


@dataclass(frozen=True)
class _OrderSpectrum:
    """Spectra of (frames, bins, columns), which can be sampled at different orders in each frame."""

    values: Array
    framing: Framing

    def sample_orders(self, orders: Array) -> Array:
        """Maps `orders` of (frames, n) to the nearest bins' values, as (frames, n, columns)."""
        bins = np.minimum(np.rint(orders * self.framing.bins_per_order), self.values.shape[1] - 1)
        return np.take_along_axis(self.values, bins.astype(np.int64)[:, :, None], 1)

    def apply_comb(self, orders: Array, multiples: tuple[float, ...] = HARMONICS) -> Array:
        """Returns (frames, n): the weighted mean over each order's `multiples`, in the strongest column."""
        factors, order_count = to_float32(multiples), orders.shape[1]
        lines = self.sample_orders((orders[:, :, None] * factors).reshape(-1, order_count * len(factors)))
        lines, weights = lines.reshape(-1, order_count, len(factors), lines.shape[-1]), factors**-0.5
        return np.max(np.sum(lines * (weights / weights.sum())[:, None], 2), 2)


def _estimate_speed_ratio(envelope: _OrderSpectrum, signal: _OrderSpectrum, bearing: Bearing | None) -> Array:
    """Returns true speed / nominal speed as (frames, 1): the ratio that maximises the expected lines' SNR."""
    ratios = _make_grid(envelope.values, 1 - SPEED_RANGE, 1 + SPEED_RANGE, 61)
    # A row for each frame. These become indices, so they must stay finite where the samples aren't.
    candidates = (envelope.values[:, 0, :1] > 0).astype(np.float32) * 0 + ratios
    # The third harmonic is excluded: BPFO often lies beside it, and would bias the estimate.
    scores = signal.apply_comb(candidates, (1, 2, 4)) / 2
    if bearing:  # without one, a fault's envelope sidebands would be mistaken for shaft harmonics
        outer, inner = (envelope.apply_comb(candidates * order) for order in (bearing.outer, bearing.inner))
        scores = scores + (envelope.apply_comb(candidates, (1, 2, 4)) + np.maximum(outer, inner)) / 2
    # A prior centred on the nominal speed. It reads `candidates` and not `ratios`, because OpenVINO
    # broadcasts a constant along the wrong axis when it directly follows a reduction.
    penalty = np.square((candidates - 1) / SPEED_RANGE) * (1 if bearing else 0.5)
    return np.take(ratios, np.argmax(scores - penalty, 1), 0)[:, None]


def _clip_shaft_harmonics(envelope: _OrderSpectrum, speed: Array) -> _OrderSpectrum:
    """Clips the shaft's harmonics to the noise level, if the frame resolves them from a line 1% away."""
    framing, values = envelope.framing, envelope.values
    if framing.turn_count < 30:
        return envelope
    orders = make_range(speed, values.shape[1]) / (speed * framing.bins_per_order)
    is_synchronous = (np.abs(orders - np.rint(orders)) < 1 / framing.turn_count)[:, :, None]
    return _OrderSpectrum(np.where(is_synchronous, np.minimum(values, NOISE_LOG_SNR), values), framing)


def _measure_bearing_lines(envelope: _OrderSpectrum, speed: Array, bearing: Bearing | None) -> list[Array]:
    """Returns the log SNR at BPFO, BPFI and 2 x BSF, each as (frames,)."""
    clipped = _clip_shaft_harmonics(envelope, speed)
    slipped = speed * _make_grid(speed, 1 - SLIP_RANGE, 1 + SLIP_RANGE, 13)
    if bearing:
        fault_orders = bearing.outer, bearing.inner, bearing.ball
        return [np.max(clipped.apply_comb(slipped * order), 1) for order in fault_orders]
    shaft_snr, races = np.maximum(envelope.apply_comb(speed, (1, 2, 4, 7, 8, 11)) - NOISE_LOG_SNR, 0), []
    for (first, last), integer_order in ((OUTER_RANGE, 3), (INNER_RANGE, 5)):
        # A row for each frame, for the same reason as the penalty in `_estimate_speed_ratio`.
        orders = speed * 0 + _make_grid(speed, first, last, round((last - first) / 0.006))
        is_asynchronous = (np.abs(orders - np.rint(orders)) > 0.03).astype(np.float32)
        snr = clipped.apply_comb(speed * orders) * is_asynchronous
        if integer_order == 5:  # 2 x BPFO lies in this range too, but has a line at half its order
            snr = snr - np.maximum(envelope.apply_comb(speed * orders, (0.5, 1.5)) - NOISE_LOG_SNR, 0)
        # Eight balls give orders near 3 and 5. These count as far as they exceed the other shaft harmonics.
        near_integer_snr = envelope.apply_comb(slipped * integer_order) - shaft_snr
        # The offset corrects for the higher maximum of a wide search in noise.
        races.append(np.max(np.concatenate([snr, near_integer_snr], 1), 1) - 0.35)
    return [*races, races[0] * 0 + NOISE_LOG_SNR]


def _measure_tone_levels(power: _OrderSpectrum, speed: Array) -> list[Array]:
    """Returns the levels in dB of the electrical line and of each shaft harmonic, each as (frames,)."""
    resolution = 1 / power.framing.turn_count
    offsets = _make_grid(speed, -0.5 * resolution, 0.5 * resolution, 3)
    # Twice the supply frequency: that of the mains, or of an inverter that drives a 2-pole or 4-pole motor.
    mains = speed * 0 + to_float32([100, 120]) * (60 / power.framing.rpm)
    inverter = [speed * _make_grid(speed, 2.06, 2.12, 5), speed * _make_grid(speed, 4.1, 4.24, 9)]
    return [
        np.log(np.max(power.sample_orders(orders), (1, 2)) + 1e-9) * DB_PER_LOG_POWER
        for orders in (np.concatenate([mains, *inverter], 1), *(speed * n + offsets for n in HARMONICS))
    ]


def extract_order_features(frames: Array, framing: Framing, *, pooled: bool = False) -> Array:
    """Maps raw (frames, samples) to (frames, COLUMN_COUNT).

    With `pooled`, the frames' spectra are averaged first and one row is returned, which suits short frames.

    The columns are:
    - LEVEL: the frame's power in dB;
    - SPEED: true speed / nominal speed;
    - ROTATION, OUTER, INNER, BALL: the log SNR of the harmonics of the shaft, BPFO, BPFI and 2 x BSF;
    - MODULATION: the envelope's log SNR at order 1;
    - KURTOSIS: log(kurtosis / 3);
    - ENVELOPE_VARIATION: about log(arithmetic mean / geometric mean) of the most impulsive wide band's power;
    - ELECTRICAL, SHAFT_LINES, SHAPE: the line at twice the supply frequency, the shaft's harmonics and
      log-spaced bands, in dB relative to the frame's power.
    """
    frames, level = standardise_with_level(frames)
    power, variation = compute_order_spectra(frames, framing)
    kurtosis = np.log(np.mean(np.square(np.square(frames)), 1) / 3 + 1e-12)
    size = 1 << int(math.log2(max(min(4 * framing.samples_per_turn, framing.length / 4, 2048), 16)))
    window = make_hann_window(frames, size)
    welch = np.mean(compute_power_spectrum(split_overlapping_frames(frames, size, 1) * window, size), 1)
    if pooled:
        level, power, variation, kurtosis, welch = (
            np.mean(values, 0, keepdims=True) for values in (level, power, variation, kurtosis, welch)
        )
    band_power = welch @ _make_shape_filterbank(frames, size, framing.samples_per_turn) * (2 / size)

    snr = compute_log_snr(power, framing)
    envelope, signal = _OrderSpectrum(snr[:, :, :-1], framing), _OrderSpectrum(snr[:, :, -1:], framing)
    speed = _estimate_speed_ratio(envelope, signal, framing.bearing)
    rotation = np.maximum(envelope.apply_comb(speed), signal.apply_comb(speed))[:, 0]
    bearing_lines = _measure_bearing_lines(envelope, speed, framing.bearing)
    modulation = envelope.apply_comb(speed, (1,))[:, 0]
    tones = _measure_tone_levels(_OrderSpectrum(power[:, :, -1:], framing), speed)
    columns = [level, speed[:, 0], rotation, *bearing_lines, modulation, kurtosis, variation, *tones]
    return np.concatenate([np.stack(columns, 1), np.log(band_power + 1e-9) * DB_PER_LOG_POWER], 1)
