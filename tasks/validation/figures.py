"""A waveform and a spectrum for each class, so that a mislabelled or dead recording shows at a glance."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib import mlab, rc_context
from matplotlib.figure import Figure

from tasks.errors import FedslimError
from tasks.validation.check import CheckedRecording

_MAX_SITES, _MAX_CHANNELS, _SPECTRUM_WINDOWS = 4, 4, 16


def save_class_figures(recordings: Sequence[CheckedRecording], directory: Path, window: int) -> list[Path]:
    """Write a PNG for each class, or for each standalone file, and return the paths. No file is replaced."""
    recordings_by_title = defaultdict[str, dict[str, CheckedRecording]](dict)
    for recording in recordings:
        entry = recording.entry
        if recording.window_count:
            title = entry.label or ("unlabelled" if entry.site else entry.path.name)
            recordings_by_title[title].setdefault(entry.site, recording)
    # Users' labels are text, not TeX, and may use letters that the font lacks.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        return [
            _save_figure(_plot_class(title, list(by_site.values())[:_MAX_SITES], window), directory, title)
            for title, by_site in sorted(recordings_by_title.items())
        ]


def _plot_class(title: str, recordings: list[CheckedRecording], window: int) -> Figure:
    """Plot a row for each channel, with one window's waveform and the power spectral density."""
    row_count = min(max(len(recording.signal.channels) for recording in recordings), _MAX_CHANNELS)
    height = 2.3 * row_count + 0.7
    figure = Figure(figsize=(11, height))
    figure.suptitle(title)
    # Fixed margins: a fitted layout takes longer than all the drawing.
    margins = {"left": 0.08, "right": 0.98, "top": 1 - 0.5 / height, "bottom": 0.55 / height}
    axes = figure.subplots(row_count, 2, squeeze=False, gridspec_kw=margins)
    has_rates = all(recording.signal.sample_rate for recording in recordings)
    for index, recording in enumerate(recordings):
        signal, name = recording.signal, recording.entry.site or recording.entry.path.name
        rate = (signal.sample_rate if has_rates else None) or 1.0
        start, stop = max(signal.find_segments() or [(0, signal.length)], key=lambda span: span[1] - span[0])
        block = signal.read(start, min(stop, start + _SPECTRUM_WINDOWS * window)).astype(np.float64)
        for (waveform, spectrum), samples, channel in zip(axes, block, signal.channels, strict=False):
            # The space keeps a name that starts with an underscore in the legend.
            style = {"linewidth": 0.6, "alpha": 0.8, "color": f"C{index}", "label": f" {name}: {channel}"}
            waveform.plot(np.arange(len(samples[:window])) / rate, samples[:window], **style)
            power, frequencies = map(np.asarray, mlab.psd(samples, NFFT=window, Fs=rate, detrend="mean"))
            spectrum.plot(frequencies[1:], 10 * np.log10(power[1:] + 1e-30), **style)
    for waveform, spectrum in axes:
        waveform.set_ylabel("Amplitude")
        spectrum.set_ylabel("Power density (dB)")
        spectrum.legend(loc="upper right", fontsize="small")
    axes[-1, 0].set_xlabel("Time (s)" if has_rates else "Sample")
    axes[-1, 1].set_xlabel("Frequency (Hz)" if has_rates else "Frequency (cycles a sample)")
    return figure


def _save_figure(figure: Figure, directory: Path, title: str) -> Path:
    stem = re.sub(r"\W+", "-", title).strip("-")[:50] or "class"
    candidates = (directory / (f"{stem}-{copy}.png" if copy > 1 else f"{stem}.png") for copy in count(1))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        path = next(candidate for candidate in candidates if not candidate.exists())
        with path.open("xb") as file:
            figure.savefig(file, format="png")
    except OSError as error:
        raise FedslimError(
            f"{directory}: no picture could be saved ({error.strerror}). Try --pictures DIR."
        ) from error
    return path
