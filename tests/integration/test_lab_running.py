"""A running lab with real SuperNodes, started from the bundles that the last release wrote."""

import json
import shutil
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from types import SimpleNamespace

import httpx
import psutil
import pytest
from fastapi.routing import iter_route_contexts
from helpers import RELEASED_DIRECTORY
from lab_helpers import FEDSLIM, build_probe_app, needs_nginx, read_command_lines, run_bundle, wait_until
from probe_app import SHORT_TIMEOUT
from typer.testing import CliRunner

from fedslim.cli.main import app
from fedslim_app.hosting.host import LOOPBACK, find_free_port, is_listening
from fedslim_app.lab.bundles import ServerBundle, SiteBundle
from fedslim_app.lab.config import DEFAULT_CONTROL_PORT, DEFAULT_PORT, OPERATOR_HEADER
from fedslim_app.lab.control import connect_control_client, sync_node_keys
from fedslim_app.lab.sites import add_site, query_site_statuses
from tasks.errors import FedslimError

pytestmark = needs_nginx


def invoke_lab_command(*arguments):
    return CliRunner().invoke(app, ["lab", *map(str, arguments)], catch_exceptions=False).stdout


def list_connected_sites(lab):
    return [status.site for status in query_site_statuses(lab.path) if status.connected]


def copy_released_lab(path, port):
    """Copies the released bundles with free ports, and with the empty directories that git drops."""
    shutil.copytree(RELEASED_DIRECTORY / "format-2" / "lab", path, dirs_exist_ok=True)
    for config_file in path.rglob("*.toml"):
        text = config_file.read_text().replace(f"{DEFAULT_PORT}\n", f"{port}\n")
        text = text.replace(f':{DEFAULT_PORT}"', f':{port}"')
        config_file.write_text(text.replace(f"= {DEFAULT_CONTROL_PORT}", f"= {find_free_port()}"))
    for site_path in (path / "sites").iterdir():
        (site_path / "data").mkdir()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """North and south are connected, and west has never been."""
    path, port = tmp_path_factory.mktemp("lab"), find_free_port()
    copy_released_lab(path, port)
    add_site(path, "west")
    with ExitStack() as stack:

        def start_bundle(bundle):
            stack.enter_context(run_bundle(bundle, path / f"{bundle.path.name}.log"))

        lab = SimpleNamespace(path=path, server=ServerBundle.from_lab(path), start_bundle=start_bundle)
        start_bundle(lab.server)
        wait_until(lambda: is_listening(port))
        for site in ("north", "south"):
            start_bundle(SiteBundle.from_lab(path, site))
        wait_until(lambda: list_connected_sites(lab) == ["north", "south"])
        yield lab


@contextmanager
def run_probe(lab, directory, steps):
    """Runs the probe app on two nodes. Yields a list, which holds the outcomes afterwards."""
    outcomes, outcomes_path = [], directory / "outcomes.json"
    with connect_control_client(lab.server) as control:
        run_id = control.submit_app(build_probe_app(directory, 2, steps).stage(directory / "app"))
        try:
            yield outcomes
        finally:
            (directory / "resume").touch()
        wait_until(lambda: outcomes_path.exists() or control.get_final_status(run_id), 180)
        assert outcomes_path.exists(), control.get_final_status(run_id)
    outcomes += json.loads(outcomes_path.read_text())


def request_all_routes(flower_app, port, ca_certificate, **headers):
    """Requests every route of Flower's API without credentials, and returns the paths by status code."""
    paths = {}
    with httpx.Client(verify=ssl.create_default_context(cafile=ca_certificate), trust_env=False) as client:
        for route in iter_route_contexts(flower_app.routes):
            if route.path.startswith("/v1/"):
                response = client.request(
                    min(route.methods),
                    f"https://{LOOPBACK}:{port}{route.path}",
                    headers={"content-type": "application/protobuf", **headers},
                )
                paths.setdefault(response.status_code, set()).add(route.path)
    return paths


@pytest.mark.parametrize("headers", [{}, {OPERATOR_HEADER: "wrong"}])
def test_superlink_requires_credentials_on_every_route(lab, headers):
    from flwr.superlink.main import create_app

    port = lab.server.read_config().control_port
    paths = request_all_routes(create_app(), port, lab.server.ca_certificate, **headers)
    assert set(paths) == {401}, paths
    assert {"/v1/control/start-run", "/v1/control/register-node", "/v1/runtime/acquire-task"} < paths[401]


def test_supernode_requires_credentials_on_every_route(lab):
    from flwr.supernode.main import create_app

    site = SiteBundle.from_lab(lab.path, "north")
    [port] = [
        connection.laddr.port
        for process in psutil.Process().children(recursive=True)
        if str(site.key) in process.cmdline()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    paths = request_all_routes(create_app(), port, site.cache / "loopback-ca.crt")
    assert set(paths) == {401}, paths
    assert {"/v1/runtime/acquire-task", "/v1/runtime/push-messages"} < paths[401]


def test_lab_start_refuses_running_bundle(lab):
    secret = lab.server.secret.read_text()
    process = subprocess.run([FEDSLIM, "lab", "start", lab.server.path], capture_output=True, text=True)
    assert process.returncode == 1 and str(lab.server.path) in process.stderr
    assert lab.server.secret.read_text() == secret


def test_sync_node_keys_names_key_that_superlink_refuses(lab):
    key_path = lab.server.get_public_key_path("copy")
    shutil.copy(lab.server.get_public_key_path("north"), key_path)
    try:
        with pytest.raises(FedslimError, match=r"copy\.pub"):
            sync_node_keys(lab.server)
    finally:
        key_path.unlink()


def test_superexec_ends_hung_or_crashed_clientapp_and_hides_secrets(lab, tmp_path):
    with run_probe(lab, tmp_path, "answer,answer,hang,answer,crash,answer") as outcomes:
        wait_until((tmp_path / "hung").exists)
        command_lines = read_command_lines()
    assert [step["answered"][0] for step in outcomes] == [True, True, False, True, False, True]
    assert outcomes[2]["ended"] and outcomes[2]["seconds"] < SHORT_TIMEOUT + 2
    assert outcomes[4]["seconds"] < 20
    assert " in handle_step" in "".join(log.read_text() for log in lab.path.glob("*th.log"))
    draws = [draw for step in outcomes for draw in step["draws"]]
    assert len(set(draws)) == len(draws) > 6

    secret_paths = list(lab.path.glob("**/cache/secret"))
    assert len(secret_paths) == 3 and "superexec" in command_lines and "--token" not in command_lines
    for path in secret_paths:
        assert path.read_text() not in command_lines and not path.stat().st_mode & 0o077


def test_site_refuses_run_from_other_flower_version(lab, tmp_path, monkeypatch):
    monkeypatch.setattr("fedslim_app.hosting.flower_app.version", lambda _: "1.42.0")
    with run_probe(lab, tmp_path, "answer") as outcomes:
        pass
    assert [version("flwr") in reason for reason in outcomes[0]["errors"]] == [True, True]


def test_interrupted_upload_blocks_neither_server_nor_node(lab, tmp_path):
    with run_probe(lab, tmp_path, "answer,break-upload,rejoin,answer") as outcomes:
        pass
    assert [step["answered"] for step in outcomes] == [[True, True], [False, True], [True, True]]
    assert outcomes[1]["seconds"] < SHORT_TIMEOUT + 2


def test_add_site_and_revoke_take_effect_during_run(lab, tmp_path):
    with run_probe(lab, tmp_path, "answer,pause,answer") as outcomes:
        wait_until((tmp_path / "paused").exists)
        initial_statuses, start_time = query_site_statuses(lab.path), datetime.now(UTC)
        invoke_lab_command("add-site", lab.path, "east")
        lab.start_bundle(SiteBundle.from_lab(lab.path, "east"))
        wait_until(lambda: "east" in list_connected_sites(lab))

        east, *_, west = json.loads(invoke_lab_command("status", lab.path, "--format", "json"))
        assert east["version"] == version("fedslim") and datetime.fromisoformat(east["since"]) > start_time
        assert west == {"site": "west", "connected": False, "since": None, "version": None}
        assert invoke_lab_command("status", lab.path).splitlines()[1].split()[:2] == ["east", "connected"]

        invoke_lab_command("revoke", lab.path, "East")
        assert query_site_statuses(lab.path) == initial_statuses
        wait_until(lambda: "The SuperNode has stopped" in (lab.path / "east.log").read_text())
    assert [step["answered"] for step in outcomes] == [[True, True]] * 2
