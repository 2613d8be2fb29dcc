"""Runs the quickstart-style app with a plain `flwr run`. The argument is the CPUs for each client."""

import os
import sys
import tempfile
import time
from pathlib import Path

from fedslim_app.hosting.flower_app import FlowerApp
from fedslim_app.hosting.host import build_isolated_environment, find_free_port
from fedslim_app.hosting.supervisor import run_supervised

if __name__ == "__main__":
    result = Path(os.environ["REFERENCE_RESULT"])
    app = FlowerApp(
        "peers.quickstart:server", "peers.quickstart:client", {}, [Path(__file__).parent / "peers"]
    )
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        environment = build_isolated_environment(home) | {
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(find_free_port())
        }
        federation = f"num-supernodes=3 client-resources-num-cpus={int(sys.argv[1])}"
        command = ["flwr", "run", str(app.stage(home / "app")), "--stream", "--federation-config", federation]
        with run_supervised(command, environment, home, sys.stderr.buffer) as process:
            # Like fedslim, it is timed until its result is written, without Ray's orderly shutdown.
            while process.poll() is None and not (result.exists() and result.stat().st_size):
                time.sleep(0.1)
