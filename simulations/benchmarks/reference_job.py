"""Times the reference job in fedslim and in its peers, in turn, as whole processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import typer

from simulations.benchmarks.commands import FEDSLIM
from tasks.data.task import SERVER
from tasks.data.windows import draw_windows, split_validation
from tasks.files import get_cache_directory
from tasks.name_lists import split_names
from tasks.process import OFFLINE_ENVIRONMENT
from tasks.settings import DataSettings
from tasks.sources.scenario_source import ScenarioSource

REFERENCE_OPTIONS = [
    *("--scenario=cwru-composite", "--strategy=fedavg", "--model=cnn", "--rounds={rounds}"),
    *("--set=local-epochs=5", "--set=batch-size=64", "--set=learning-rate=0.001", "--set=patience=0"),
    *("--set=augment=false", "--set=export=false", "--set=report=false"),
]
FEDSLIM_OPTIONS = {
    "inprocess": [*REFERENCE_OPTIONS, "--engine=inprocess"],
    "bfloat16": [*REFERENCE_OPTIONS, "--engine=inprocess", "--set=precision=bfloat16"],
    "ray": REFERENCE_OPTIONS,
    "default-run": ["--scenario=cwru-unseen-rare", "--engine=inprocess"],
}
TORCH_VERSION = version("torch").partition("+")[0]  # every contender gets the same release
PIP_ARGUMENTS = {
    "pfl": ["--ignore-requires-python", "pfl==0.6.0"],  # it declares no Python after 3.12, but is pure Python
    "fluke": ["fluke-fl==0.8.1"],
}
QUICKSTART_CPUS = {"quickstart": "2", "quickstart-1-cpu": "1"}  # for each client; 2 is Flower's default
CONTENDERS = ",".join([*FEDSLIM_OPTIONS, *QUICKSTART_CPUS, "plain", *PIP_ARGUMENTS])


def install_peer(peer: str) -> Path:
    """Installs `peer` into a cached virtual environment, once, and returns that environment's Python."""
    directory = (
        get_cache_directory() / "peers" / f"{peer}-{sys.implementation.cache_tag}-torch-{TORCH_VERSION}"
    )
    if not (directory / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        requirements = [*PIP_ARGUMENTS[peer], f"torch=={TORCH_VERSION}"]
        subprocess.run([directory / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        (directory / "ready").touch()
    return directory / "bin" / "python"


def store_windows(data_directory: Path, path: Path) -> None:
    """Writes the job's windows to the .npz file that `peers.job.load_windows` reads."""
    settings = DataSettings.model_validate({"scenario": "cwru-composite", "data-dir": str(data_directory)})
    source = ScenarioSource(settings)
    arrays: dict[str, np.ndarray] = {}
    clips_by_name = {"test": source.get_splits(SERVER, None).test}
    for index, site in enumerate(source.list_sites()):
        splits = split_validation(source.get_splits(site, None))
        clips_by_name |= {f"train{index}": splits.training, f"validation{index}": splits.validation}
    for name, clips in clips_by_name.items():
        windows = draw_windows(clips, source.task, 0, None)
        arrays |= {f"{name}.samples": windows.samples, f"{name}.labels": windows.labels}
    np.savez(path, allow_pickle=False, **arrays)


def build_command(contender: str, data_directory: Path, round_count: int) -> list[str]:
    """Returns the command that runs a contender, after installing it if it is one of PIP_ARGUMENTS."""
    if contender in FEDSLIM_OPTIONS:
        options = [option.format(rounds=round_count) for option in FEDSLIM_OPTIONS[contender]]
        return [FEDSLIM, "run", *options, f"--data-dir={data_directory}", "--out=."]
    if contender in PIP_ARGUMENTS:
        return [str(install_peer(contender)), "-m", f"peers.with_{contender}"]
    if contender in QUICKSTART_CPUS:
        return [sys.executable, "-m", f"{__package__}.quickstart_on_ray", QUICKSTART_CPUS[contender]]
    return [sys.executable, "-m", "peers.plain"]


def time_command(command: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """Runs a contender with these environment `variables`. Returns its seconds and its test accuracy."""
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        environment = os.environ | OFFLINE_ENVIRONMENT | variables | {"REFERENCE_RESULT": str(result_path)}
        if command[-1].startswith("peers."):
            environment["PYTHONPATH"] = str(Path(__file__).parent)
        start = time.perf_counter()
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        seconds = time.perf_counter() - start
        if not result_path.exists():
            sys.exit(f"{' '.join(command)} failed:\n{process.stderr.decode()[-2000:]}")
        return seconds, json.loads(result_path.read_text())["accuracy"]


def main(
    data_dir: Annotated[Path, typer.Option(help="The CWRU files.", resolve_path=True)],
    contenders: str = CONTENDERS,
    repeats: int = 3,
    rounds: int = 10,
) -> None:
    """pfl and fluke are first installed into separate environments in fedslim's cache."""
    if unknown_names := set(split_names(contenders)) - set(split_names(CONTENDERS)):
        raise typer.BadParameter(f"--contenders has {', '.join(unknown_names)}; choose from {CONTENDERS}.")
    commands = {name: build_command(name, data_dir, rounds) for name in split_names(contenders)}
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as directory:
        store_windows(data_dir, windows_path := Path(directory, "windows.npz"))
        variables = {"REFERENCE_WINDOWS": str(windows_path), "REFERENCE_ROUNDS": str(rounds)}
        for name, command in list(commands.items()) * repeats:
            timings[name].append(time_command(command, variables))
            print(f"{name}: {timings[name][-1][0]:.1f} s", file=sys.stderr, flush=True)
    print("| Contender | Median, s | Range, s | Median accuracy |\n|---|---|---|---|")
    for name, runs in timings.items():
        seconds, accuracies = zip(*runs, strict=True)
        time_range = f"{min(seconds):.1f}-{max(seconds):.1f}"
        print(f"| {name} | {median(seconds):.1f} | {time_range} | {median(accuracies):.1%} |")


if __name__ == "__main__":
    typer.run(main)
