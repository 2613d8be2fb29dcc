"""A simulation's private Ray: its authentication, its requirements, and the replacement of actors."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from lab_helpers import build_probe_app, read_command_lines, wait_until

from fedslim_app.hosting.host import build_isolated_environment
from simulations.engines import private_ray
from simulations.engines.on_ray import run_on_ray
from simulations.studies import engines
from tasks.errors import FedslimError

QUERY_RAY = """
import sys, grpc
from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest
from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub
for token in ("", "wrong", sys.stdin.read()):
    try:
        get_node_info = NodeInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1])).GetAllNodeInfo
        metadata = [("authorization", f"Bearer {token}")] if token else []
        get_node_info(GetAllNodeInfoRequest(), metadata=metadata)
        print("OK")
    except grpc.RpcError as error:
        print(error.code().name)
"""


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    """Runs the probe on one actor under a long TMPDIR, and inspects its Ray while it pauses."""
    directory = tmp_path_factory.mktemp("temporary-directory-with-name-of-more-than-48-characters")
    app, outcomes = (
        build_probe_app(directory, 1, "answer,pause,hang,answer,crash,answer"),
        directory / "outcomes.json",
    )
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setenv("TMPDIR", str(directory))
        patch.setenv("RAY_AUTH_MODE", "disabled")
        patch.setattr(tempfile, "tempdir", None)
        running = pool.submit(run_on_ray, app, 1, 0, directory / "log", outcomes.exists)
        try:
            wait_until(lambda: (directory / "paused").exists() or running.done())
            assert not running.done(), (directory / "log").read_text()
            [head] = [p for p in psutil.Process().children(recursive=True) if p.name() == "gcs_server"]
            [port] = [c.laddr.port for c in head.net_connections() if c.status == psutil.CONN_LISTEN]
            token, home = head.environ()["RAY_AUTH_TOKEN"], Path(head.environ()["RAY_TMPDIR"])
            answers = subprocess.check_output(
                [sys.executable, "-c", QUERY_RAY, f"127.0.0.1:{port}"],
                input=token,
                text=True,
                env=build_isolated_environment(directory),
            )
            observed = SimpleNamespace(
                token=token,
                answers=answers.split(),
                ps=read_command_lines(),
                home=home,
                mode=home.stat().st_mode,
            )
        finally:
            (directory / "resume").touch()
        running.result()
    observed.outcomes = json.loads(outcomes.read_text())
    return observed


def test_private_ray_requires_hidden_token(simulation):
    assert simulation.answers == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]
    assert "gcs_server" in simulation.ps and simulation.token not in simulation.ps
    assert not simulation.mode & 0o077 and not simulation.home.exists()


def test_restarting_backend_replaces_hung_or_dead_actor(simulation):
    assert [step["answered"] for step in simulation.outcomes] == [[True], [False], [True], [False], [True]]
    assert simulation.outcomes[1]["ended"]


@pytest.mark.parametrize(
    ("module", "name", "value", "pattern"),
    [
        ("sys", "platform", "win32", "Windows"),
        ("util", "find_spec", lambda _: None, "flwr.simulation"),
        ("metadata", "version", lambda _: "2.51.2", "2.51.2"),
    ],
)
def test_require_ray_suggests_inprocess_engine(monkeypatch, tmp_path, module, name, value, pattern):
    monkeypatch.setattr(private_ray, module, SimpleNamespace(**{name: value}))
    with pytest.raises(FedslimError, match=f"{pattern}.*--engine inprocess"):
        run_on_ray(build_probe_app(tmp_path, 1, "answer"), 1, 0, tmp_path / "log", bool)
    with pytest.raises(FedslimError, match=f"{pattern}.*--engine inprocess"):
        next(engines.run_cells_on_ray(print, [], None, tmp_path / "log"))
    assert not list(tmp_path.iterdir())


def test_create_ray_home_names_long_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("é" * 12)))
    monkeypatch.setattr(private_ray, "SHORT_ROOTS", ())
    with pytest.raises(FedslimError, match=r"TMPDIR.*éé"), private_ray.create_ray_home():
        pass
