"""Times a study's exported models in turn, on one window and one thread.

Each run records its own latency, but minutes apart, so other load can outweigh the models' differences.
"""

from pathlib import Path

import typer

from tasks.export.cost import measure_onnx_latency_us


def main(study_path: Path, repeats: int = 30) -> None:
    """Prints each model's lowest median time, which is the one that other load disturbed least."""
    models = {path.parent.name: path.read_bytes() for path in sorted(study_path.glob("*/model.onnx"))}
    if not models:
        raise typer.BadParameter(f"{study_path} holds no run with a model.onnx.")
    rounds = [[measure_onnx_latency_us(model) for model in models.values()] for _ in range(repeats)]
    for name, times in zip(models, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {min(times):.0f} us")


if __name__ == "__main__":
    typer.run(main)
