"""Times `fedslim monitor` on a long series of the simulated rig, and then on one snapshot more."""

import json
import os
import subprocess
import time
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import soundfile
import typer

from simulations.benchmarks.commands import FEDSLIM
from tasks.data.rig import SAMPLE_RATE, SimulatedRecording

UPDATE_COUNT = 5


def _write_snapshots(directory: Path, indices: range, length: int) -> None:
    for index in indices:
        samples = SimulatedRecording("healthy", 25).read(index * length, (index + 1) * length)[0]
        timestamp = datetime(2026, 1, 1) + timedelta(minutes=10 * index)
        soundfile.write(directory / f"{timestamp:%Y%m%dT%H%M%S}.wav", samples / 16, SAMPLE_RATE)


def _time_command(title: str, command: list[str]) -> bytes:
    """Prints the command's wall time, CPU time and peak memory, and returns its standard output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        usage = os.wait4(process.pid, 0)[2]
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(
        f"{title}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB", flush=True
    )
    return output


def main(model: Path, out: Path, snapshots: int = 10_000, seconds: float = 1.0) -> None:
    """Writes the snapshots into OUT, which must be new. A tenth of them is timed first."""
    out.mkdir(parents=True)
    (directory := out / "snapshots").mkdir()
    length, written_count = round(seconds * SAMPLE_RATE), 0
    command = [FEDSLIM, "monitor", str(model), str(directory), "--rpm=1500", "--bearing=6205"]
    for count in (snapshots // 10, snapshots):
        _write_snapshots(directory, range(written_count, count), length)
        out_option, written_count = f"--out={out / f'state-{count}'}", count
        _time_command(f"{count:,} snapshots", [*command, out_option])
    for index in range(snapshots, snapshots + UPDATE_COUNT):
        _write_snapshots(directory, range(index, index + 1), length)
        _time_command("One more", [*command, out_option])
    verdicts = json.loads(_time_command("None more, as JSON", [*command, out_option, "--format=json"]))
    print(dict(Counter(f"{verdict['state']} and {verdict['condition']}" for verdict in verdicts)))


if __name__ == "__main__":
    typer.run(main)
