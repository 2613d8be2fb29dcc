"""`fedslim export`: write one machine's own ONNX file."""

from pathlib import Path
from typing import Annotated

import typer

from fedslim.cli import machine_options as options


def export_machine(
    model: options.ModelPath,
    out: Annotated[Path, typer.Option(metavar="MACHINE.onnx", help="The file to write.")],
    rpm: options.Rpm = None,
    bearing: options.Bearing = None,
    baseline: options.Baseline = None,
    sample_rate: options.SampleRate = None,
    channels: options.Channels = "",
) -> None:
    """Write one machine's own ONNX file, with its speed, bearing and baseline built in."""
    from tasks.export.cost import measure_cost
    from tasks.export.machine_export import write_machine_file
    from tasks.inference.model_file import ModelFile

    file, window_count = write_machine_file(
        options.build_diagnoser(model, sample_rate, channels, rpm, bearing, baseline), out
    )
    card, cost = ModelFile(out).card, measure_cost(file, window_count)
    seconds = window_count * card.window / card.sample_rate
    print(
        f"Wrote {out}, {len(file) / 1000:.1f} kB. It takes {window_count} consecutive windows of "
        f"{card.window:,} samples of {', '.join(card.channels)} at {card.sample_rate:g} Hz, "
        f"which is {seconds:.2f} s. "
        f"That needs {cost['memory_bytes'] / 1e6:.1f} MB "
        f"of memory besides the runtime, and {cost['latency_us'] / 1000:.1f} ms on one thread here."
    )
