"""This machine's loopback ports, and an environment in which Flower and Ray make no outbound connection."""

import os
import socket
import subprocess
import sysconfig
import time
from pathlib import Path

from tasks.errors import FedslimError
from tasks.process import OFFLINE_ENVIRONMENT

LOOPBACK = "127.0.0.1"
START_TIMEOUT_SECONDS = 120


def find_free_port() -> int:
    """Returns a TCP port that is unused on loopback at the moment."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Returns whether `port` accepts a TCP connection on loopback."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_for_port(port: int, process: subprocess.Popen[bytes], name: str, log_path: Path) -> None:
    """Returns once `port` is listening. Raises FedslimError on a timeout, or if `process` exits first."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return
        time.sleep(0.05)
    raise FedslimError(f"{name} did not start on port {port}. Its log is {log_path}.")


def build_isolated_environment(home: Path) -> dict[str, str]:
    """Returns the environment for Flower's and Ray's processes, with `home` as their HOME."""
    from tasks.files import get_cache_directory

    # Ray queries cloud metadata addresses, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and name != "RAY_ADDRESS"
    }
    return {
        **inherited,
        **OFFLINE_ENVIRONMENT,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
        "HOME": str(home),
        "FLWR_HOME": str(home / "flower"),
        # These three stay under the real HOME.
        "FEDSLIM_CACHE": str(get_cache_directory()),
        "MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR") or str(get_cache_directory() / "matplotlib"),
        "PYTHONUSERBASE": str(sysconfig.get_config_var("userbase")),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "PYTHONUNBUFFERED": "1",
    }
