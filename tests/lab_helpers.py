"""Small recordings, marks and process helpers for the tests of labs."""

import os
import shutil
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile

from fedslim_app.hosting.flower_app import FlowerApp
from fedslim_app.hosting.supervisor import run_supervised
from strategies.runtime.storage import read_arrays

FEDSLIM = str(Path(sysconfig.get_path("scripts"), "fedslim"))
ENVIRONMENT = os.environ | {"FEDSLIM": FEDSLIM}
RATE = 8000
TONES = {"healthy": 300, "worn": 1100}  # in Hz, by label
SMALL = {"window": 512, "model": "spectral", "local-epochs": 1, "export": False, "report": False}

needs_nginx = pytest.mark.skipif(
    not shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin"), reason="needs nginx"
)
slow = pytest.mark.skipif(os.environ.get("FEDSLIM_SLOW_TESTS") != "1", reason="set FEDSLIM_SLOW_TESTS=1")
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def write_recordings(directory, seed, tones=TONES, rate=RATE, seconds=1, channels=None):
    """Writes a noisy tone for each label as LABEL/take.wav, or with `channels` as LABEL/take.csv."""
    random, times = np.random.default_rng(seed), np.arange(int(rate * seconds)) / rate
    for label, frequency in tones.items():
        (directory / label).mkdir(parents=True)
        noise = random.standard_normal((len(times), len(channels or [0])))
        samples = 0.2 * np.sin(2 * np.pi * frequency * times)[:, None] + 0.1 * noise
        if channels:
            table, header = np.column_stack([times, samples]), ",".join(["time (s)", *channels])
            np.savetxt(directory / label / "take.csv", table, "%.6f", ",", header=header, comments="")
        else:
            soundfile.write(directory / label / "take.wav", samples, rate)
    return directory


def format_set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def read_weights(run_directory):
    """Returns the run's model as nested lists, which `==` compares."""
    arrays, _ = read_arrays(run_directory / "model.safetensors")
    return {name: array.tolist() for name, array in arrays.items()}


def build_probe_app(directory, node_count, steps):
    config = {"directory": str(directory), "node-count": node_count, "steps": steps}
    source_paths = [Path(__file__).with_name("probe_app.py")]
    return FlowerApp("probe_app:server", "probe_app:client", config, source_paths)


@contextmanager
def run_bundle(bundle, log_path, *, graceful=False):
    """Runs the bundle's start script, and appends its output to `log_path`."""
    command = ["sh", str(bundle.start_script)]
    with (
        log_path.open("ab") as log,
        run_supervised(command, ENVIRONMENT, log_path.parent, log, graceful=graceful),
    ):
        yield


def read_command_lines():
    """Returns the command lines of this process's descendants, which every account can see."""
    pids = {process.pid for process in psutil.Process().children(recursive=True)}
    processes = [process for process in psutil.process_iter(["cmdline"]) if process.pid in pids]
    return "\n".join(" ".join(process.info["cmdline"] or []) for process in processes)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
