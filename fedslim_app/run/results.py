"""Writes the final model to the run directory, and describes the run for result.json."""

from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.run.evaluation import Result
from strategies.base import BaseMethod
from strategies.base_client import KNOWLEDGE
from strategies.runtime.arrays import add_prefix
from strategies.runtime.result import TrainedModel
from strategies.runtime.storage import write_arrays
from tasks.data.task import Task
from tasks.files import FORMAT_VERSION, write_atomically


def save_model(directory: RunDirectory, model: TrainedModel, task: Task, *, export: bool) -> Result:
    """Writes model.safetensors, and with `export` model.onnx. Returns `cost`, which only an export has."""
    arrays = model.network.to_arrays() | add_prefix(
        KNOWLEDGE, vars(model.knowledge) if model.knowledge else {}
    )
    write_arrays(
        directory.weights, arrays, {"task": task.model_dump(), "spec": model.network.spec.model_dump()}
    )
    if not export:
        return {"cost": None}
    from tasks.export.cost import measure_cost

    onnx_bytes = model.to_onnx(task)
    write_atomically(directory.model, onnx_bytes)
    return {"cost": measure_cost(onnx_bytes)}


def summarise_run(method: BaseMethod, strategy: str, resumed_from_round: int | None) -> Result:
    """Returns the keys of result.json that describe the task, the settings and the traffic."""
    federation, task, rounds = method.federation, method.task, method.rounds_done
    traffic, site_count = federation.traffic, len(federation.sites) or 1
    return {
        "format_version": FORMAT_VERSION,
        "scenario": federation.source.name,
        "simulated": federation.source.simulated,
        "strategy": strategy,
        "stages": method.list_stages(),
        "model": method.spec.model,
        "seed": method.settings.seed,
        "split": method.settings.split,
        "classes": task.classes,
        "rare_classes": task.rare_classes,
        "healthy": task.healthy,
        "sensors": task.sensors,
        "sample_rate": task.sample_rate,
        "slow_rates": task.slow_rates,
        "window": task.window,
        "device": method.server.device.type if "device" in vars(method.server) else "cpu",
        "precision": method.settings.precision,
        "rounds": rounds,
        "trained_windows": traffic.trained_windows,
        "exchanges": traffic.exchanges,
        "resumed_from_round": resumed_from_round,
        "uploads": federation.uploads,
        "upload_bytes": round(traffic.uploaded / (site_count * rounds)),
        "download_bytes": round(traffic.downloaded / (site_count * rounds)),
        "traffic_bytes": round((traffic.uploaded + traffic.downloaded) / site_count),
        "data": federation.digests,
        "largest_upload_bytes": traffic.largest_upload,
    }
