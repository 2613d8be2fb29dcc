import copy
import json
import os
import shlex
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import settings

from tasks.process import OFFLINE_ENVIRONMENT

os.environ.update(OFFLINE_ENVIRONMENT)  # before any test imports Flower

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The smallest settings under which every method still goes through all of its steps.
FAST_SETTINGS = {
    "window": 512,
    "rounds": 2,
    "local-epochs": 1,
    "server-steps": 8,
    "student-steps": 12,
    "relaxations": 0,
    "export": False,
    "report": False,
}


def build_fast_settings(**overrides):
    """The given settings, and those of QUICK that the chosen strategy reads."""
    from fedslim_app.settings import RunSettings

    overrides = {key.replace("_", "-"): value for key, value in overrides.items()}
    read = RunSettings.select({"strategy": overrides.get("strategy")}).run_config()
    one_machine = {} if overrides.get("data") or overrides.get("resume") else {"scenario": "rig-one-machine"}
    return {key: value for key, value in FAST_SETTINGS.items() if key in read} | one_machine | overrides


@pytest.fixture(autouse=True)
def unload_plugins():
    """Several tests write a module of the same name, each into its own folder."""
    yield
    for name in ("my_network", "smoothed", "trimmed"):
        sys.modules.pop(name, None)


@pytest.fixture
def shared_data():
    directory = os.environ.get("FEDSLIM_TEST_DATA")
    if not directory:
        pytest.skip("needs public recordings: set FEDSLIM_TEST_DATA to the folder that holds them")
    return Path(directory)


@pytest.fixture
def run(tmp_path):
    """Runs in-process with QUICK settings; keyword names use _ for -. Returns result.json, plus `folder`."""
    from fedslim.engines import run_in_process
    from fedslim_app.run.launch import resolve_run_settings

    numbers = iter(range(1000))

    def run(**overrides):
        settings = resolve_run_settings(
            {"out": str(tmp_path / f"run-{next(numbers)}"), **build_fast_settings(**overrides)}
        )
        run_in_process(settings)
        directory = Path(settings.launch.out)
        return json.loads((directory / "result.json").read_text()) | {"folder": directory}

    return run


@pytest.fixture(scope="session")
def walkthrough(tmp_path_factory):
    """The directory in which the monitor's walk-through has run, and the result of its last command."""
    from helpers import read_code_blocks, read_documented_file
    from monitor_helpers import invoke_cli

    directory = tmp_path_factory.mktemp("walkthrough")
    with chdir(directory):
        exec(read_documented_file("wear.py"), {})
        lines = read_code_blocks("docs/monitoring.md", "bash")[0].splitlines()[1:]
        return directory, [invoke_cli(*shlex.split(line)[1:]) for line in lines][-1]


@pytest.fixture(scope="session")
def monitor_model(walkthrough):
    import fedslim

    return fedslim.load(walkthrough[0] / "runs/sites")


@pytest.fixture
def run_monitor(monitor_model, tmp_path, monkeypatch):
    """Saves snapshots as pump/0.wav onwards, and monitors the simulated pump, in a temporary directory."""
    from monitor_helpers import BASELINE_SIZE, PUMP, save_snapshots

    monkeypatch.chdir(tmp_path)

    def run_monitor(snapshots=(), source="pump", model=monitor_model, **options):
        if len(snapshots):
            save_snapshots(snapshots)
        size = {} if "baseline" in options else {"baseline_first": BASELINE_SIZE}
        return model.monitor(source, **{"out": "out", **PUMP, **size, **options})

    return run_monitor


class Wire:
    """Every message and reply that crosses the Grid. `tamper(site, request, reply)` may replace a reply."""

    def __init__(self):
        self.log, self.tamper = [], None

    def list_exchanges(self, action, round_number=None):
        from helpers import get_action

        exchanges = [
            (site, request, reply)
            for site, request, reply in self.log
            if get_action(request) == action
            and round_number in (None, request.content["config"].get("server-round"))
        ]
        return sorted(exchanges, key=lambda exchange: exchange[0])


@pytest.fixture
def wire(monkeypatch):
    from simulations.engines.inprocess import FIRST_NODE_ID, InProcessGrid

    wire, deliver = Wire(), InProcessGrid._deliver

    def deliver_and_log(grid, request):
        site, reply = f"site-{request.metadata.dst_node_id - FIRST_NODE_ID + 1}", deliver(grid, request)
        reply = (wire.tamper and wire.tamper(site, request, reply)) or reply
        wire.log.append((site, request, copy.deepcopy(reply)))  # a strategy may empty a reply as it reads it
        return reply

    monkeypatch.setattr(InProcessGrid, "_deliver", deliver_and_log)
    return wire
