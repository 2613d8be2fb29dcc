"""Shared by tests that look inside a run."""

import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from fedslim_app.hosting.host import build_isolated_environment, find_free_port
from fedslim_app.hosting.supervisor import run_supervised
from strategies.runtime.payloads import from_record
from strategies.runtime.storage import read_arrays
from tasks.data.rig import SimulatedRecording
from tasks.models.network import build_network
from tasks.models.spec import ModelSpec

CPU = torch.device("cpu")
ROOT = Path(__file__).parent.parent
RELEASED_DIRECTORY = ROOT / "tests" / "released"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def read_documented_file(file_name):
    """The example in the manual whose first line is a comment with this file's name."""
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    [example] = re.findall(rf"```\w+\n(# {re.escape(file_name)}\n.*?)```", pages, re.S)
    return example


def load_weights(result, file="model.safetensors"):
    return read_arrays(result["folder"] / file)[0]


def load_network(result):
    arrays, description = read_arrays(result["folder"] / "model.safetensors")
    return build_network(ModelSpec.model_validate(description["spec"]), CPU).load(arrays)


def are_arrays_equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def get_message_arrays(message):
    return from_record(message.content["arrays"])


def get_action(message):
    return message.metadata.message_type.rpartition(".")[2]


def randomise_weights(network):
    """Zero-initialised scales and unit statistics would hide mistakes in folding or slimming."""
    random = torch.Generator().manual_seed(1)
    for name, value in network.get_state_tensors().items():
        if value.dim() == 1:
            noise = torch.rand(value.shape, generator=random)
            value.copy_(0.5 + noise if name.endswith(("running_var", "weight")) else (noise - 0.5) / 2)
    return network


def run_flwr_script(script, directory):
    """Runs shell lines that call `flwr run` with a SuperLink of their own, and returns what they print."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        environment = build_isolated_environment(Path(home)) | {
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(find_free_port())
        }
        with run_supervised(["bash", "-c", script], environment, directory, log) as shell:
            shell.wait(timeout=300)
        log.seek(0)
        return log.read().decode()


def write_plugins(directory):
    """Writes the manual's network, strategy and data set, and returns the settings that use all three."""
    for name in ("my_network.py", "smoothed.py", "pumps.toml", "three-pumps.toml"):
        (directory / name).write_text(read_documented_file(name))
    (directory / "recordings").mkdir()
    for name, fault in (("ok", "healthy"), ("outer", "outer-race")):
        for speed, hertz in (("slow", 20), ("fast", 30)):
            samples = SimulatedRecording(fault, hertz).read(0, 20_000)[0]
            np.savetxt(directory / "recordings" / f"{name}-{speed}.csv", samples, header="acc_z", comments="")
    parts = {"model": "my_network:WideKernel", "strategy": "smoothed:Smoothed"}
    return parts | {
        "scenario": str(directory / "three-pumps.toml"),
        "window": 512,
        "rounds": 2,
        "report": False,
    }
