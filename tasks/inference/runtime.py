"""Opens a model in ONNX Runtime, with the runtime's telemetry off."""

from pathlib import Path
from typing import Any

from tasks.process import process_settings


def open_session(model: Path | bytes, threads: int = 0, *, optimised: bool = True) -> Any:
    """Returns an inference session on the CPU. With 0 threads, the runtime chooses how many."""
    with process_settings():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # its errors are raised too, and reported from there
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # This order runs each Shape node as soon as it can, so that its input is freed early.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
