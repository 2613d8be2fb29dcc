"""Writes small directories of simulated recordings, as users lay them out."""

from functools import cache

import numpy as np
import soundfile

from tasks.data.rig import SAMPLE_RATE, SimulatedRecording

LENGTH = 24_576
LABELS = ("healthy", "inner-race", "outer-race")
SITES = ("north", "south")
ONE_EXCHANGE = {"window": None, "rounds": None}  # overrides the `run` fixture's settings with the defaults


@cache
def simulate_recording(label, number, length=LENGTH):
    """Return a recording that shares no sample with those of other numbers."""
    start = 1_000_000 * (number if isinstance(number, int) else sum(number.encode()))
    return SimulatedRecording(label, 25).read(start, start + length)[0] / 20


def simulate_hum(length=LENGTH):
    """Return a 50 Hz tone with a little noise, as from a loose cable."""
    noise = np.random.default_rng(0).normal(0, 0.01, length)
    return np.sin(2 * np.pi * 50 * np.arange(length) / SAMPLE_RATE) + noise


def write_wav(path, samples, rate=SAMPLE_RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, "FLOAT")
    return path


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    times = np.arange(len(next(iter(columns.values())))) / SAMPLE_RATE
    cells = [np.asarray(column).astype(str) for column in (times.round(8), *columns.values())]
    path.write_text("\n".join([",".join(["time", *columns]), *map(",".join, zip(*cells, strict=True))]))
    return path


def write_clean_sites(root, sites=SITES, labels=LABELS):
    """Write one distinct recording as SITE/LABEL/1.wav for each site and label."""
    for site in sites:
        for label in labels:
            write_wav(root / site / label / "1.wav", simulate_recording(label, site))
    return root
