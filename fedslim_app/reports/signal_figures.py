"""Figures of one recording: its waveform, its spectrum and its envelope spectrum."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from fedslim_app.reports import drawing
from fedslim_app.reports.drawing import BLUE, COLOURS, GREY, ORANGE, Chart, render_chart
from tasks.data.task import Clip
from tasks.features import orders
from tasks.features.frames import OrderFeatureExtractor
from tasks.power_spectrum import compute_periodogram
from tasks.readers import Signal

RECORDING, BASELINE = "Recording", "Baseline"  # the keys of `clips`, and the legend's labels
LINE_STYLES: dict[str, dict[str, Any]] = {
    RECORDING: {"color": BLUE, "zorder": 4},
    BASELINE: {"color": GREY, "zorder": 3},
}
FAULT_COLOURS = {"Outer race": ORANGE, "Inner race": COLOURS[2], "Ball": COLOURS[3]}
MAX_ENVELOPE_FRAMES, MAX_SPECTRUM_SEGMENTS = 16, 32
WAVEFORM_BINS, MAX_SAMPLES_PER_BIN, DETAIL_REVOLUTIONS = 1200, 20_000, 8
HANN_MEAN_SQUARE = 3 / 8
ASSUMED_RPM = 1500  # sets only the ranges of the axes, where no speed is known


def plot_waveforms(signal: Signal, column: int, onset: float | None, rpm: float | None) -> list[Chart]:
    """Plots one channel in full, and DETAIL_REVOLUTIONS of it from `onset`, which is in seconds."""
    rate, overview, detail = signal.sample_rate or 1, drawing.create_wide_axes(), drawing.create_wide_axes()
    edges = np.linspace(0, signal.length, min(WAVEFORM_BINS, signal.length // 2) + 1).astype(int)
    bins = (
        signal.read(start, min(stop, start + MAX_SAMPLES_PER_BIN), [column])[0]
        for start, stop in pairwise(edges)
    )
    minima, maxima = np.transpose([(samples.min(), samples.max()) for samples in bins])
    overview.fill_between(edges[:-1] / rate, minima, maxima, color=BLUE, linewidth=0.4)
    caption = "The whole recording."
    if onset:
        overview.axvline(onset, color=ORANGE)
        caption += " The line marks where the finding starts."
    start, length = round((onset or 0) * rate), round(DETAIL_REVOLUTIONS * 60 / (rpm or ASSUMED_RPM) * rate)
    samples = signal.read(start, start + length, [column])[0]
    detail.plot((start + np.arange(len(samples))) / rate, samples, color=BLUE, linewidth=0.5)
    for axes in (overview, detail):
        axes.set(xlabel="Time in s", ylabel=drawing.truncate_label(signal.channels[column]), xmargin=0)
    detail_caption = f"{DETAIL_REVOLUTIONS} turns of the shaft." if rpm else ""
    return [
        render_chart(overview, "waveform", "Waveform", caption),
        render_chart(detail, "waveform-detail", "Waveform, in detail", detail_caption),
    ]


def compute_psd(extractor: OrderFeatureExtractor, clip: Clip, sensor: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns frequencies in Hz and the one-sided power spectral density in dB, without the first two bins.

    It is Welch's estimate with a Hann window, on at most MAX_SPECTRUM_SEGMENTS segments of the clip.
    """
    rate = extractor.get_native_rate(clip)
    recording, span = extractor.resample_clip(clip, rate)
    length = 1 << int(np.log2(min(span.max_interval_length, rate / 2)))
    segment_count = min(2 * span.count_windows(length), MAX_SPECTRUM_SEGMENTS)
    starts = span.sample_window_starts(length, segment_count, np.random.default_rng(0)).tolist()
    segments = np.vstack([recording.read(start, start + length, [clip.columns[sensor]]) for start in starts])
    density = 2 * compute_periodogram(segments).mean(0) / (rate * length * HANN_MEAN_SQUARE)
    return np.fft.rfftfreq(length, 1 / rate)[2:], 10 * np.log10(density[2:] + 1e-30)


def plot_spectrum(
    extractor: OrderFeatureExtractor, clips: Mapping[str, Clip], sensor: str, rpm: float | None
) -> Chart:
    """Plots the power spectral density of each of `clips`, and marks the shaft's harmonics."""
    axes, lines = drawing.create_wide_axes(), {}
    for name, clip in clips.items():
        frequencies, density = compute_psd(extractor, clip, sensor)
        (lines[name],) = axes.semilogx(frequencies, density, linewidth=0.8, **LINE_STYLES[name])
    if rpm:
        for frequency in np.arange(1, orders.HARMONIC_COUNT + 1) * rpm / 60:
            line = axes.axvline(frequency, color="black", linestyle=":", linewidth=0.7)
        lines[f"Shaft, 1 to {orders.HARMONIC_COUNT} times"] = line
    bottom, top = axes.get_ylim()
    axes.set(xlabel="Frequency in Hz", ylabel="Power density in dB", ylim=(max(bottom, top - 100), top))
    axes.xaxis.set_major_formatter("{x:,.0f}")  # the default is mathtext, which the report style disables
    axes.xaxis.set_minor_formatter("")
    axes.margins(x=0)
    drawing.add_legend(axes, lines)
    caption = "Unbalance and misalignment raise the shaft's lines. Impacts raise the resonances."
    return render_chart(axes, "spectrum", "Spectrum", caption)


def plot_envelope_spectrum(
    extractor: OrderFeatureExtractor, clips: Mapping[str, Clip], sensor: str, rpm: float | None
) -> Chart | None:
    """Plots the envelope spectra of `clips` in the band where the first has the highest peaks.

    The axis is in shaft orders, with the bearing's fault orders marked, or in Hz if `rpm` is None. Returns
    None if no clip is long enough for one frame.
    """
    axes, lines, band = drawing.create_wide_axes(), {}, None
    machine = replace(clips[RECORDING].machine, rpm=rpm or ASSUMED_RPM)
    rate, bearing = extractor.get_common_rate(clips[RECORDING]), machine.bearing
    for name, clip in clips.items():
        sensor_clip = replace(clip, machine=machine, columns={sensor: clip.columns[sensor]})
        if not (layout := extractor.plan_frames(sensor_clip, MAX_ENVELOPE_FRAMES, rate)):
            continue
        log_snr = orders.compute_log_snr(layout.compute_envelope_power(), layout.framing)[0]
        bin_orders = np.arange(len(log_snr)) / layout.framing.bins_per_order
        max_order = min(layout.framing.max_order, 3.3 * bearing.inner if bearing else 24)
        is_visible = (bin_orders > 0.3) & (bin_orders < max_order)
        if band is None:
            band = int(np.sort(log_snr[is_visible], 0)[-12:].sum(0).argmax())
        positions = bin_orders[is_visible] * (1 if rpm else ASSUMED_RPM / 60)
        amplitudes = np.sqrt(np.expm1(log_snr[is_visible, band]))
        (lines[name],) = axes.plot(positions, amplitudes, linewidth=0.9, **LINE_STYLES[name])
    if band is None:
        return None
    right, top = axes.dataLim.x1, max(axes.get_ylim()[1], 6)
    x_label = "Order: times in one turn of the shaft" if rpm else "Frequency in Hz"
    axes.set(xlabel=x_label, ylabel="Amplitude over the noise floor", xlim=(0, right), ylim=(0, top))
    if rpm and bearing:
        for name, order in zip(FAULT_COLOURS, (bearing.outer, bearing.inner, bearing.ball), strict=True):
            for position in np.arange(order, right, order):
                line = axes.axvline(position, color=FAULT_COLOURS[name], ls="--", linewidth=0.8, zorder=1)
                lines[f"{name}, {order:.2f}"] = line
    drawing.add_legend(axes, lines)
    low_hz, high_hz = orders.ENVELOPE_BANDS[band] * rate / 2
    caption = (
        f"The envelope of {low_hz:,.0f} to {high_hz:,.0f} Hz, the band with the clearest lines. "
        "A bearing fault shows at its order and that order's multiples."
    )
    caption += "" if bearing else " Give the speed and the bearing to have them marked."
    return render_chart(axes, "envelope-spectrum", "Envelope spectrum", caption)
