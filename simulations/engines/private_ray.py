"""A private Ray: it listens on loopback only, requires a token, and makes no outbound connection."""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import Any

from fedslim_app.hosting.host import build_isolated_environment
from tasks.errors import FedslimError

MIN_RAY_VERSION = (2, 52)  # the first with token authentication
# Ray adds up to 70 bytes to its directory's path for a socket, whose path is limited to 103 bytes on macOS.
MAX_TEMPORARY_ROOT_BYTES = 22
SHORT_ROOTS = ("/tmp", "/var/tmp", "/dev/shm")
# By default, Ray hides the GPUs from a task that reserves none.
SHARED_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
FAST_START = {"RAY_enable_metrics_collection": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


def require_ray() -> None:
    """Raises FedslimError if Ray can't run here, or has no authentication."""
    if sys.platform == "win32":
        problem = "The Ray engine does not run on Windows."
    elif util.find_spec("ray") is None:
        problem = "Ray is not installed. `pip install 'flwr[simulation]'` adds it."
    elif tuple(map(int, (version := metadata.version("ray")).split(".")[:2])) < MIN_RAY_VERSION:
        problem = (
            f"Ray {version} has no authentication, so any account on this machine could run code through it. "
            "`pip install 'flwr[simulation]'` upgrades it."
        )
    else:
        return
    raise FedslimError(f"{problem} To run without Ray, add `--engine inprocess`.")


@contextlib.contextmanager
def create_ray_home() -> Iterator[Path]:
    """Yields a temporary directory of mode 0700, whose path is short enough for Ray's sockets."""
    for root in (tempfile.gettempdir(), *SHORT_ROOTS):
        if len(os.fsencode(root)) <= MAX_TEMPORARY_ROOT_BYTES and os.access(root, os.W_OK | os.X_OK):
            with tempfile.TemporaryDirectory(prefix="fs", dir=root, ignore_cleanup_errors=True) as home:
                yield Path(home)
            return
    raise FedslimError(
        f"TMPDIR is {tempfile.gettempdir()}, but Ray needs a writable directory whose path has at most "
        f"{MAX_TEMPORARY_ROOT_BYTES} bytes. Set TMPDIR, or add `--engine inprocess`."
    )


def build_ray_environment(home: Path) -> dict[str, str]:
    """Returns the environment in which to start a private Ray, with a new token and files in `home`."""
    # Unlike a command line, a process's environment is hidden from other accounts.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return FAST_START | build_isolated_environment(home) | SHARED_GPUS | token | {"RAY_TMPDIR": str(home)}


def start_private_ray(cpu_count: int, **options: Any) -> None:
    """Calls `ray.init` with `options`. This process needs the environment from `build_ray_environment`."""
    from unittest import mock

    import ray
    from ray._private.node import Node

    # One machine needs no autoscaler and no API server, but `ray.init` has no option for either process.
    with mock.patch.multiple(Node, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT):
        ray.init("local", num_cpus=cpu_count, include_dashboard=False, **options)
