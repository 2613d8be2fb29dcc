"""Envelope spectra over time: one row for each snapshot, and the averaging of snapshots that are short."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tasks.features import orders
from tasks.features.orders import MIN_TURNS, NOISE_LOG_SNR, Framing
from tasks.kinematics.machine import Bearing
from tasks.monitoring.spectrum import is_same_rate

if TYPE_CHECKING:
    from tasks.monitoring.snapshot import Snapshot

ROW_POINTS, ROW_SCALE = 240, 32  # a row holds each line's height times this, in a byte
GROUP_TURNS = orders.FRAME_TURNS / 2
MAX_LOOKBACK = 48  # how many snapshots back those that are averaged may lie
# Averaging lowers the height that a search finds in noise to about 0.7, and a short frame lowers the lines.
# This puts both on a long frame's scale.
AVERAGED_SCALE = NOISE_LOG_SNR / 0.7


def get_max_order(bearing: Bearing | None) -> float:
    """Returns where a row ends: past the third harmonic of the inner race's line."""
    return 3.3 * bearing.inner if bearing else 24


def compute_envelope_row(power: np.ndarray, framing: Framing, scale: float = 1) -> np.ndarray:
    """Reduces spectra of (sensors, bins, bands) to the highest line in each small step of order."""
    heights = np.r_[orders.compute_log_snr(power, framing).max((0, 2)), 0]
    edges = np.linspace(0, get_max_order(framing.bearing) * framing.bins_per_order, ROW_POINTS + 1)
    highest = np.maximum.reduceat(heights, np.minimum(np.rint(edges).astype(int), len(heights) - 1))[:-1]
    return np.clip(highest * scale * ROW_SCALE, 0, 255).astype(np.uint8)


class Orders(NamedTuple):
    """What a snapshot shows in orders of the shaft. Either part is None if it can't be told."""

    measured: np.ndarray | None = None  # (sensors, COLUMNS)
    envelope: np.ndarray | None = None


def measure_orders(snapshot: Snapshot, previous_snapshots: Sequence[Snapshot]) -> Orders:
    """Returns a snapshot's own measurement or, if it is short, that of its average with earlier ones.

    Samples are never joined, since the phase is lost between snapshots. Alternate snapshots form two groups,
    and the lower of the two measurements counts. So one odd snapshot, which lies in only one, has no effect.
    """
    if "samples" not in snapshot.arrays:
        return Orders(snapshot.arrays.get("measured"), snapshot.arrays.get("envelope"))
    live, length = snapshot.live, snapshot.arrays["samples"].shape[1]
    compatible = [item for item in (snapshot, *reversed(previous_snapshots)) if _can_average(item, snapshot)]
    compatible = compatible[: 2 * math.ceil(GROUP_TURNS / snapshot.get_framing(length).turn_count)]
    framing = snapshot.get_framing(min(item.arrays["samples"].shape[1] for item in compatible))
    if len(compatible) // 2 * framing.turn_count < MIN_TURNS:
        return Orders()
    frames = np.stack([item.arrays["samples"][live, : framing.length] for item in compatible], 1).astype(
        np.float32
    )
    gains = 10 ** (np.stack([item.arrays["level"][live] for item in compatible], 1)[:, :, None] / 20)
    measured = np.full((len(live), orders.COLUMN_COUNT), np.nan, np.float32)
    measured[live] = [
        np.minimum(
            *(orders.extract_order_features(item[first::2], framing, pooled=True)[0] for first in (0, 1))
        )
        for item in frames * gains
    ]
    measured[:, orders.OUTER : orders.MODULATION + 1] *= AVERAGED_SCALE
    power = np.stack(
        [orders.compute_order_spectra(item[::2], framing)[0][:, :, :-1].mean(0) for item in frames]
    )
    return Orders(measured, compute_envelope_row(power, framing, AVERAGED_SCALE))


def _can_average(other: Snapshot, snapshot: Snapshot) -> bool:
    return (
        "samples" in other.arrays
        and other.sensors == snapshot.sensors
        and is_same_rate(other.rate, snapshot.rate)
        and abs((other.rpm or 0) / (snapshot.rpm or 1) - 1) < 0.03
        and other.arrays["samples"].shape[1] >= 0.9 * snapshot.arrays["samples"].shape[1]
        and bool(other.live[snapshot.live].all())
    )
