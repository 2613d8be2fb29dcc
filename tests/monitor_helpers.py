"""Simulated snapshots of a pump, for the monitor's tests."""

from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from typer.testing import CliRunner

from fedslim.cli.main import app
from tasks.data.rig import SAMPLE_RATE, SimulatedRecording

PUMP = {"rpm": 1500, "bearing": "6205"}
BASELINE_SIZE, LENGTH, SHORT_LENGTH = 5, SAMPLE_RATE // 2, SAMPLE_RATE // 8
SECONDS = np.arange(LENGTH) / SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(size=LENGTH)
HUM = np.sin(2 * np.pi * 50 * SECONDS) + 0.3 * np.sin(2 * np.pi * 150 * SECONDS) + 0.01 * NOISE


@cache
def simulate_snapshot(index, fault="healthy", severity=1, hertz=25, length=LENGTH):
    """Each `index` gives other samples."""
    return SimulatedRecording(fault, hertz, severity).read(index * length, (index + 1) * length)[0]


def simulate_healthy(count, first=0, **options):
    return [simulate_snapshot(index, **options) for index in range(first, first + count)]


def simulate_faulty(count, severity=4, first=100, **options):
    return simulate_healthy(count, first, fault="outer-race", severity=severity, **options)


def save_snapshot(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.transpose(samples), SAMPLE_RATE, "FLOAT")


def save_snapshots(snapshots, first=0, directory="pump"):
    for index, samples in enumerate(snapshots, first):
        save_snapshot(Path(directory, f"{index}.wav"), samples)


def get_state_letters(history):
    """Returns the first letter of each verdict's state, without the baseline at the start."""
    return "".join(verdict.state[0] for verdict in history.verdicts).lstrip("b")


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def build_arguments(model):
    options = ["--rpm=1500", "--bearing=6205", f"--baseline-first={BASELINE_SIZE}", "--out=out"]
    return ["monitor", model.path, "pump", *options]
