"""A site's SuperNode: Flower's, which here reports the installed fedslim version and polls faster."""

import time
from importlib.metadata import version
from types import SimpleNamespace

from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedslim_app.lab.control import HeaderInterceptor
from fedslim_app.lab.proxy import VERSION_HEADER


def run_supernode() -> None:
    """Runs `flower-supernode` in this process, with this process's arguments."""
    last_busy_time = time.monotonic()

    def wait_adaptively(seconds: float) -> None:
        nonlocal last_busy_time
        if seconds < 1:
            last_busy_time = time.monotonic()
        time.sleep(min(seconds, 0.05 + (time.monotonic() - last_busy_time) / 10))

    # A patch, because Flower's pauses are fixed: 0.5 s while a ClientApp runs, and 3 s without a message.
    vars(start_client_internal)["time"] = SimpleNamespace(sleep=wait_adaptively)
    # A patch, because a SuperNode has no option for headers, and keeps its node config from the server.
    FleetHttpClient._default_interceptors = (HeaderInterceptor({VERSION_HEADER: version("fedslim")}),)
    flower_supernode()


if __name__ == "__main__":
    run_supernode()
