"""Times one window on one thread: a run's exported model, its teacher, and the reference CNN in PyTorch."""

from pathlib import Path
from statistics import median

import torch
import typer

from fedslim_app.results.run_directory import RunDirectory
from simulations.benchmarks.peers.job import Cnn
from strategies.runtime.arrays import WEIGHTS, select_prefix
from strategies.runtime.storage import read_arrays
from tasks.data.task import Task
from tasks.export.cost import measure_latency_us, measure_onnx_latency_us
from tasks.export.model_export import to_onnx
from tasks.models.network import build_network
from tasks.models.spec import ModelSpec
from tasks.models.stored import StoredNetwork


def export_teacher(run_directory: RunDirectory) -> bytes:
    """Returns the teacher in a run's checkpoint as ONNX, with a head like the student's."""
    arrays, description = read_arrays(run_directory.checkpoint)
    head = read_arrays(run_directory.weights)[1]["spec"]["head"]
    spec = ModelSpec.model_validate(description["spec"]).replace(head=head)
    teacher = build_network(spec, torch.device("cpu"))
    teacher.load(select_prefix(WEIGHTS, select_prefix("broadcast", arrays)), allow_missing=True)
    return to_onnx(StoredNetwork.from_network(teacher), Task.model_validate(description["task"]))


def main(run_path: Path, repeats: int = 5) -> None:
    """Prints each model's median and range in microseconds. RUN_PATH is a relation-kd run with a student."""
    torch.set_num_threads(1)
    run_directory = RunDirectory(run_path)
    student, teacher = run_directory.model.read_bytes(), export_teacher(run_directory)
    reference, window = Cnn().eval(), torch.randn(1, 1, 2048)
    timers = {
        "Student, ONNX Runtime": lambda: measure_onnx_latency_us(student),
        "Teacher, ONNX Runtime": lambda: measure_onnx_latency_us(teacher),
        "Reference CNN, eager PyTorch": lambda: measure_latency_us(lambda: reference(window)),
    }
    with torch.inference_mode():
        rounds = [[timer() for timer in timers.values()] for _ in range(repeats)]
    for name, times in zip(timers, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {median(times):.0f} us ({min(times):.0f}-{max(times):.0f})")


if __name__ == "__main__":
    typer.run(main)
