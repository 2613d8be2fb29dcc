"""The Ray engine: Flower's simulation runtime, on a private Ray that ends with the run.

`flwr run` would put a SuperLink in front of that runtime, which has no authentication and starts slowly.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from fedslim_app.hosting.flower_app import FlowerApp
from fedslim_app.hosting.supervisor import run_supervised
from simulations.engines.private_ray import (
    build_ray_environment,
    create_ray_home,
    require_ray,
    start_private_ray,
)
from tasks.process import process_settings
from tasks.threads import count_usable_cores

MAX_ACTORS_PER_GPU = 8


def compute_actor_count(node_count: int, gpu_count: int) -> int:
    """Returns the number of Ray actors: at most one for each core and for each node."""
    return min(count_usable_cores(), node_count, gpu_count * MAX_ACTORS_PER_GPU or node_count)


def compute_gpu_share(node_count: int, gpu_count: int) -> float:
    """Returns each actor's fraction of one GPU, rounded down to thousandths."""
    if not gpu_count:
        return 0.0
    return 1000 // math.ceil(compute_actor_count(node_count, gpu_count) / gpu_count) / 1000


def run_on_ray(
    app: FlowerApp, node_count: int, gpu_count: int, log_path: Path, has_ended: Callable[[], bool]
) -> None:
    """Runs `app` in a child process, until that exits or the polled `has_ended` returns True."""
    require_ray()
    with create_ray_home() as home, log_path.open("ab") as log:
        arguments = app.stage(home / "app"), node_count, gpu_count
        command = [sys.executable, "-P", "-m", __name__, *map(str, arguments)]
        with run_supervised(
            command, build_ray_environment(home), home, log, remove_directory=True
        ) as process:
            while not has_ended() and process.poll() is None:
                time.sleep(0.05)
    has_ended()  # reads the last events


def _run_driver(app_directory: Path, node_count: int, gpu_count: int) -> None:
    import ray  # noqa: F401  (before the thread, in which Flower imports it too)

    # Ray's workers inherit the path. With a `runtime_env` instead, Ray could not start them in advance.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(app_directory), *sys.path])
    with ThreadPoolExecutor(1) as pool:  # imports Flower while Ray waits for its processes
        backend = pool.submit(import_module, "simulations.engines.ray_backend")
        start_private_ray(compute_actor_count(node_count, gpu_count), logging_level=logging.WARNING)
    backend.result().run_flower_simulation(
        app_directory, node_count, compute_gpu_share(node_count, gpu_count)
    )


if __name__ == "__main__":
    with process_settings():
        _run_driver(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
