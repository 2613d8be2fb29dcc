"""Runs a study's cells: one after another, on a private Ray, or on a Ray cluster."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedslim_app.hosting.supervisor import run_supervised
from fedslim_app.results.run_directory import RunDirectory
from fedslim_app.settings import RunSettings
from simulations.engines.private_ray import SHARED_GPUS, build_ray_environment, create_ray_home, require_ray
from simulations.studies.study import Cell
from tasks.errors import FedslimError
from tasks.plugins import find_modules_to_bundle
from tasks.threads import count_usable_cores

# Executes the run that a config describes. Ray's workers import it by name.
type Runner = Callable[[Mapping[str, Any]], None]
# Each cell as it ends, with the cause if it failed and None otherwise.
type Outcomes = Generator[tuple[Cell, str | None]]


def run_from_scratch(run: Runner, config: Mapping[str, Any]) -> str | None:
    """Runs a cell from its start. Returns the cause if it fails."""
    try:
        # Resuming would cost an exchange, which would show in the table's bytes.
        RunDirectory(config["out"]).clear()
        run(config)
    except Exception as error:
        return str(error) if isinstance(error, FedslimError) else f"{type(error).__name__}: {error}"
    return None


def run_cells_sequentially(run: Runner, cells: Sequence[Cell]) -> Outcomes:
    """Runs the cells in this process, in order."""
    for cell in cells:
        yield cell, run_from_scratch(run, cell.config)


def _require_reachable(address: str) -> None:
    """Raises FedslimError unless `address` accepts connections. Ray would retry for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("an address is HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise FedslimError(f"Cannot reach a Ray cluster at {address}: {error}.") from None


def run_cells_on_ray(run: Runner, cells: Sequence[Cell], address: str | None, log_path: Path) -> Outcomes:
    """Runs the cells on the cluster at `address`, or else on a private Ray that logs to `log_path`.

    Ray's driver takes over its process's signals and environment, so it gets a process of its own.
    """
    require_ray()
    if address and address != "auto":
        _require_reachable(address)
    class_paths = {path for cell in cells for path in RunSettings.resolve(cell.config).class_paths}
    with create_ray_home() as home, log_path.open("wb") as log:
        request, replies = home / "request.json", home / "replies.jsonl"
        job = {
            "runner": f"{run.__module__}:{run.__name__}",
            "configs": [cell.config for cell in cells],
            "modules": list(map(str, find_modules_to_bundle(class_paths))),
            "address": address,
            "cpu_count": min(count_usable_cores(), len(cells)),
        }
        request.write_text(json.dumps(job))
        replies.touch()
        environment = os.environ | SHARED_GPUS if address else build_ray_environment(home)
        command = [sys.executable, "-m", "simulations.studies.ray_driver", str(request), str(replies)]
        with (
            replies.open() as lines,
            run_supervised(command, environment, home, log, remove_directory=True) as driver,
        ):
            for _ in cells:
                line = ""
                while not line.endswith("\n"):
                    has_exited = driver.poll() is not None
                    if chunk := lines.readline():
                        line += chunk
                    elif has_exited:
                        raise FedslimError(f"Ray ended before the runs did. Its log is {log_path}.")
                    else:
                        time.sleep(0.05)
                index, cause = json.loads(line)
                yield cells[index], cause
