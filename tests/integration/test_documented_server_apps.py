"""The ServerApps of docs/flower.md, under `flwr run`."""

import re

from helpers import (
    ROOT,
    read_documented_file,
    run_flwr_script,
)

import fedslim

BOTH_SERVERS = """
from flwr.serverapp import ServerApp

import our_server
import stock_server

app = ServerApp()


@app.main()
def main(grid, context):
    our_server.app(grid, context)
    print("SWITCHED")
    stock_server.app(grid, context)
"""


def test_documented_server_apps_train_under_flwr_run(tmp_path):
    assert len(read_documented_file("server.py").splitlines()) <= 15
    for name in ("stock_server.py", "client.py"):
        (tmp_path / name).write_text(read_documented_file(name))
    (tmp_path / "our_server.py").write_text(read_documented_file("server.py"))
    (tmp_path / "server.py").write_text(BOTH_SERVERS)  # Flower takes half a minute to start each run
    fast_settings = f'out = "{tmp_path}"\nwindow = 512\nstudent-steps = 12\nserver-steps = 8\n'
    project = read_documented_file("pyproject.toml").replace('out = "/tmp"\n', fast_settings)
    (tmp_path / "pyproject.toml").write_text(project.replace('"demo"', '"rig-one-machine"'))
    [command] = [
        line for line in (ROOT / "docs/flower.md").read_text().splitlines() if line.startswith("flwr run")
    ]
    method_output, stock_output = run_flwr_script(command, tmp_path).split("SWITCHED")
    assert float(re.search(r"'validation_accuracy': ([\d.]+)", method_output)[1]) > 0.6, method_output
    assert len(fedslim.load(tmp_path).classes) == 6
    assert float(re.findall(r"^(0\.\d+)\s*$", stock_output, re.M)[-1]) > 0.4, stock_output
