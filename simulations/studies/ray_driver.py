"""The process that submits a study's cells to Ray, and writes a line for each cell that ends."""

import json
import logging
import pkgutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray

from simulations.engines.private_ray import start_private_ray

OBJECT_STORE_BYTES = 80 * 2**20  # Ray's minimum; by default, it takes a third of the memory
Files = dict[str, bytes]  # with `type`, a worker would look for it in its own __main__


def _run_cell(runner: str, config: Mapping[str, Any], shares_disk: bool) -> tuple[str | None, Files]:
    """Runs a cell in a worker. Returns the cause if it failed, and its files unless the disk is shared."""
    from simulations.studies.engines import run_from_scratch

    if shares_disk:
        return run_from_scratch(pkgutil.resolve_name(runner), config), {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_path = Path(temporary_directory, "run")
        cause = run_from_scratch(pkgutil.resolve_name(runner), {**config, "out": str(run_path)})
        files = [path for path in run_path.rglob("*") if path.is_file()]
        return cause, {path.relative_to(run_path).as_posix(): path.read_bytes() for path in files}


def _write_run_files(run_path: str, files: Files) -> None:
    from fedslim_app.results.run_directory import RunDirectory
    from tasks.files import write_atomically

    directory = RunDirectory(run_path)
    directory.clear()
    private_names = {directory.statistics.name, directory.checkpoint.name, directory.site_state.name}
    for name in sorted(files, key=lambda name: name == directory.result.name):  # the result goes last
        (directory.path / name).parent.mkdir(parents=True, exist_ok=True)
        is_private = Path(name).parts[0] in private_names
        write_atomically(directory.path / name, files[name], private=is_private)


def main(request: Path, replies: Path) -> None:
    """Runs the job in the JSON file `request`. Appends `[index, cause]` to `replies` as each cell ends."""
    job = json.loads(request.read_text())
    options: dict[str, Any] = {
        "runtime_env": {"py_modules": job["modules"]} if job["modules"] else None,
        "logging_level": logging.ERROR,
        "log_to_driver": False,
    }
    if job["address"]:
        ray.init(job["address"], **options)
    else:
        start_private_ray(job["cpu_count"], object_store_memory=OBJECT_STORE_BYTES, **options)
    remote: Any = ray.remote(num_cpus=1, max_retries=1)(_run_cell)
    pending = {
        remote.remote(job["runner"], config, not job["address"]): index
        for index, config in enumerate(job["configs"])
    }
    with replies.open("a") as lines:
        while pending:
            for reference in ray.wait(list(pending))[0]:
                index = pending.pop(reference)
                try:
                    cause, files = ray.get(reference)
                except ray.exceptions.RayError as error:  # its worker died, or lacks fedslim
                    cause, files = f"Ray could not run it: {error}", {}
                if files:
                    _write_run_files(job["configs"][index]["out"], files)
                print(json.dumps([index, cause]), file=lines, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
