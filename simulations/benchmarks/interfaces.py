"""Times the commands that users call, as whole processes, on simulated inputs.

Each `_prepare_*` function is a group: it writes its inputs to the working directory, and yields its cases.
"""

import contextlib
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, product
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import psutil
import soundfile
import typer

from simulations.benchmarks.commands import FEDSLIM, ensure_run
from strategies.registry import METHODS, get_settings_class
from tasks.data.rig import SimulatedRecording
from tasks.name_lists import split_names
from tasks.settings import MODELS

SAMPLE_RATE = 48_000
RUN = ["run", "--engine=inprocess"]
NO_OUTPUTS = ["--set=export=false", "--set=report=false"]

type Cases = Iterator[tuple[str, list[str]]]  # a title, and the arguments of `fedslim`


def _write_wav(path: str, fault: str, seconds: int, seed: int = 0) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    one_second = SimulatedRecording(fault, 25).read(seed, seed + SAMPLE_RATE)[0] / 20
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for _ in range(seconds):
            file.write(one_second + random.uniform(-0.01, 0.01, SAMPLE_RATE))


def _write_plant(directory: str, first_seconds: int) -> None:
    """Writes six recordings. The first lasts `first_seconds`, and the others ten seconds."""
    for seed, (site, fault) in enumerate(product(("a", "b", "server"), ("healthy", "outer-race"))):
        _write_wav(f"{directory}/{site}/{fault}/1.wav", fault, 10 if seed else first_seconds, seed)


def _write_sites(directory: str, site_count: int, file_count: int, seconds: int) -> None:
    """Writes `file_count` recordings of two classes for each site, and of a third for every tenth site."""
    seeds = count()
    for site in range(site_count):
        faults = ["healthy", "outer-race"] + ([] if site % 10 else ["inner-race"])
        for fault, index in product(faults, range(file_count)):
            _write_wav(f"{directory}/site-{site}/{fault}/{index}.wav", fault, seconds, next(seeds))


def _train_model() -> str:
    _write_plant("small", 10)
    ensure_run(Path("trained"), {"data": "small", "export": "true"})
    return "trained/model.onnx"


def _prepare_commands() -> Cases:
    yield "`--help`", ["--help"]
    yield "`list`", ["list"]
    yield "`run`, the demo on Ray", ["run"]
    yield "`run`, the demo in-process", RUN
    yield "the same without the report", [*RUN, "--set=report=false"]
    yield "the same without report and export", [*RUN, *NO_OUTPUTS]


def _prepare_comparisons() -> Cases:
    for seed_count in (1, 3):
        command = ["compare", "--strategies=relation-kd,fedavg", f"--seeds={seed_count}"]
        yield f"`compare`, two methods and three controls on the demo: {5 * seed_count} runs", command


def _prepare_lab() -> Cases:
    """A round of FedAvg is one message to each SuperNode, so the two cases differ by two messages."""
    for round_count in (1, 3):
        command = ["lab", "rehearse", "--strategy=fedavg", f"--rounds={round_count}", *NO_OUTPUTS]
        yield f"`lab rehearse`, three SuperNodes, `--rounds {round_count}`", command


def _prepare_recordings() -> Cases:
    model, random = _train_model(), np.random.default_rng(0)
    for duration, seconds in (("5 s", 5), ("10 min", 600)):
        _write_wav("new.wav", "outer-race", seconds)
        yield f"`predict`, {duration} as WAV", ["predict", model, "new.wav"]
    for seconds in (5, 100):
        times = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
        table = np.column_stack([times, random.standard_normal(len(times))])
        np.savetxt("new.csv", table, "%.8f", ",", header="time,vibration", comments="")
        yield f"`predict`, {seconds} s as CSV", ["predict", model, "new.csv"]
    yield "`data check` on that file", ["data", "check", "new.csv"]
    yield "`data check`, six files of 10 s", ["data", "check", "small"]


def _prepare_user_data() -> Cases:
    _write_sites("sites", 3, 4, 10)
    yield "`run`, three sites with 280 s of recordings", [*RUN, "--data=sites"]


def _prepare_rehearsal() -> Cases:
    _write_sites("sites", 3, 4, 10)
    yield "`lab rehearse` on the same", ["lab", "rehearse", "--data=sites"]


def _prepare_paper() -> Cases:
    command = [*RUN, "--strategy=relation-kd-paper", "--scenario=cwru-composite", "--rounds=20"]
    yield "`relation-kd-paper` on `cwru-composite`, 20 rounds", [*command, "--set=augment=true"]


def _prepare_sites() -> Cases:
    for site_count, seconds in ((100, 1), (100, 10), (1000, 1)):
        _write_sites(directory := f"{site_count}-{seconds}", site_count, 1, seconds)
        yield f"`run`, {site_count:,} sites with {seconds} s of each class", [*RUN, f"--data={directory}"]


def _prepare_large_files() -> Cases:
    model = _train_model()
    for megabytes in (100, 1000):
        _write_plant("plant", megabytes * 10**6 // (2 * SAMPLE_RATE))
        yield f"`data check`, a {megabytes} MB WAV file", ["data", "check", "plant"]
        yield "`run` on it", [*RUN, *NO_OUTPUTS, "--data=plant"]
        yield "`predict` on it", ["predict", model, "plant/a/healthy/1.wav"]


def _prepare_clients() -> Cases:
    for client_count in (10, 100):
        command = [*RUN, f"--clients={client_count}", "--set=student=false"]
        yield f"the demo's first stage with {client_count} clients", command


def _prepare_strategies() -> Cases:
    for name in METHODS:
        settings = {"model": "spectral", "rounds": 2, "local-epochs": 2}
        used_keys = get_settings_class(name)().to_run_config()
        options = [f"--set={key}={value}" for key, value in settings.items() if key in used_keys]
        yield f"`{name}`", [*RUN, *NO_OUTPUTS, f"--strategy={name}", *options]


def _prepare_models() -> Cases:
    for name in MODELS:
        yield (
            f"`{name}`",
            [*RUN, "--strategy=fedavg", f"--model={name}", "--rounds=1", "--set=local-epochs=1"],
        )


GROUPS = {
    "commands": _prepare_commands,
    "own": _prepare_user_data,
    "rehearsal": _prepare_rehearsal,
    "paper": _prepare_paper,
    "sites": _prepare_sites,
    "recordings": _prepare_recordings,
    "large_files": _prepare_large_files,
    "comparisons": _prepare_comparisons,
    "lab": _prepare_lab,
    "clients": _prepare_clients,
    "strategies": _prepare_strategies,
    "models": _prepare_models,
}


def measure_command(command: list[str]) -> tuple[float, float]:
    """Returns the wall time in seconds, and the peak resident gigabytes of all the command's processes.

    Memory is sampled four times a second. Exits with the command's output if it fails.
    """
    start, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process, next_sample_time = psutil.Popen(command, stdout=log, stderr=log), start + 0.1
        while process.poll() is None:
            if time.perf_counter() > next_sample_time:
                next_sample_time += 0.25
                with contextlib.suppress(psutil.Error):
                    processes = (process, *process.children(recursive=True))
                    peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{shlex.join(command)} failed:\n{log.read().decode()[-2000:]}")
    return seconds, peak_bytes / 1e9


def _print_timing(title: str, arguments: list[str], repeat_count: int, other_template: str) -> None:
    measurements, other_seconds = [], []
    for _ in range(repeat_count):
        measurements.append(measure_command([FEDSLIM, *arguments]))
        if other_template:
            other_seconds.append(
                measure_command(shlex.split(other_template.format(shlex.join(arguments))))[0]
            )
    seconds, gigabytes = zip(*measurements, strict=True)
    other_cell = f"{median(other_seconds):.2f}" if other_seconds else ""
    print(f"| {title} | {median(seconds):.2f} | {max(gigabytes):.2f} | {other_cell} |", flush=True)


def main(
    groups: str = ",".join(GROUPS),
    repeats: int = 3,
    data_dir: Annotated[
        Path | None, typer.Option(help="The CWRU files, for `paper`.", resolve_path=True)
    ] = None,
    other: Annotated[
        str, typer.Option(help="Another fedslim to time in turn; `{}` stands for the arguments.")
    ] = "",
) -> None:
    """`large_files` needs 1 GB of temporary space, and `lab` and `rehearsal` need nginx."""
    if unknown_groups := set(split_names(groups)) - set(GROUPS):
        raise typer.BadParameter(
            f"--groups has {', '.join(unknown_groups)}; choose from {', '.join(GROUPS)}."
        )
    print("| What | Seconds | Peak GB | The other's seconds |\n|---|---|---|---|")
    for group in split_names(groups):
        data_options = [f"--data-dir={data_dir}"] if data_dir and group == "paper" else []
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for title, arguments in GROUPS[group]():
                _print_timing(title, [*arguments, *data_options], repeats, other)


if __name__ == "__main__":
    typer.run(main)
