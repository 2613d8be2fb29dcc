"""A real SuperLink, nginx and SuperNodes, on loopback."""

import json
import signal
import ssl
import subprocess
import threading
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
import soundfile
from filelock import FileLock
from lab_helpers import (
    ENVIRONMENT,
    FEDSLIM,
    SMALL,
    build_probe_app,
    format_set_options,
    needs_nginx,
    read_weights,
    run_bundle,
    wait_until,
    write_recordings,
)

from fedslim_app.hosting.host import LOOPBACK, find_free_port, is_listening
from fedslim_app.hosting.supervisor import run_supervised
from fedslim_app.lab.bundles import SiteBundle, create_lab
from fedslim_app.lab.control import ControlClient
from fedslim_app.lab.keys import generate_node_key_pair
from fedslim_app.lab.proxy import prepare_proxy_command

pytestmark = needs_nginx


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lab, port = tmp_path_factory.mktemp("a lab"), find_free_port()
    bundle = create_lab(lab, f"localhost:{port}", ["north", "south"], find_free_port())
    with run_bundle(bundle, lab / "log"):
        wait_until(lambda: is_listening(port))
        yield bundle


def test_control_api_is_reachable_only_on_loopback_port(server, tmp_path):
    config = server.read_config()
    client = ControlClient(config.port, server.ca_certificate, server.secret.read_text())
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        client.submit_app(build_probe_app(tmp_path, 2, "answer").stage(tmp_path / "app"))
    listeners = [c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {ip for ip, port in listeners if port == config.control_port} == {LOOPBACK}


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/v1/fleet/pull-messages", 401),
        ("/v1/control/start-run/../../fleet/pull-messages", 401),
        ("/v1/control/register-node", 403),
        ("/v1/fleet/register-node", 403),
        ("/v1/fleet/pull-messages/../../control/list-runs", 403),
        ("/v1/fleet/%2e%2e/control/list-runs", 403),
        ("/v1/runtime/acquire-task", 403),
    ],
)
def test_proxy_forwards_only_authenticated_node_routes(server, path, expected_status):
    tls = ssl.create_default_context(cafile=server.ca_certificate)
    connection = HTTPSConnection(LOOPBACK, server.read_config().port, context=tls, timeout=30)
    connection.request("POST", path, b"", {"content-type": "application/protobuf"})
    assert connection.getresponse().status == expected_status
    connection.close()


@pytest.mark.parametrize(("upstream_lab", "expected_status"), [("same", 501), ("other", 502)])
def test_proxy_verifies_upstream_certificate(tmp_path, upstream_lab, expected_status):
    with HTTPServer((LOOPBACK, 0), BaseHTTPRequestHandler) as upstream:  # it answers 501 to everything
        port = find_free_port()
        servers = {
            name: create_lab(tmp_path / name, f"{LOOPBACK}:{port}", ["a", "b"], upstream.server_port)
            for name in ("same", "other")
        }
        upstream_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        upstream_tls.load_cert_chain(servers[upstream_lab].certificate, servers[upstream_lab].key)
        upstream.socket = upstream_tls.wrap_socket(upstream.socket, server_side=True)
        threading.Thread(target=upstream.handle_request, daemon=True).start()
        with (
            (tmp_path / "log").open("wb") as log,
            run_supervised(prepare_proxy_command(servers["same"]), ENVIRONMENT, tmp_path, log),
        ):
            wait_until(lambda: is_listening(port))
            tls = ssl.create_default_context(cafile=servers["same"].ca_certificate)
            url = f"https://{LOOPBACK}:{port}/v1/fleet/pull-messages"
            assert httpx.post(url, verify=tls, trust_env=False).status_code == expected_status


def test_supernode_needs_registered_key_and_deactivates_on_stop(server, tmp_path):
    def run_site(site, until):
        log_path = tmp_path / site
        with run_bundle(SiteBundle.from_lab(server.path.parent, site), log_path, graceful=True):
            wait_until(lambda: until in log_path.read_text())
        return log_path.read_text()

    SiteBundle.from_lab(server.path.parent, "south").key.write_bytes(generate_node_key_pair()[0])
    assert "SuperNode ID" not in run_site("south", until="Failed to initialize the connection")
    run_site("north", until="SuperNode ID")
    assert "Deactivated node" in (server.path.parent / "log").read_text()


def test_run_in_lab_stops_serverapp_on_sigint(server, tmp_path):
    command = [FEDSLIM, "run", "--lab", server.path.parent, "--strategy", "fedavg", "--out", tmp_path]
    # A shell's background job would inherit that SIGINT is ignored.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as launcher:
        wait_until((tmp_path / "settings.json").exists)
        launcher.send_signal(signal.SIGINT)
    assert launcher.returncode != 0
    with FileLock(tmp_path / ".lock", timeout=30):  # the ServerApp holds it while it runs
        assert not (tmp_path / "result.json").exists()


def test_rehearsal_matches_simulation_and_cleans_up(tmp_path, run):
    data, scratch, out = tmp_path / "data", tmp_path / "scratch", tmp_path / "rehearsed"
    for seed, site in enumerate(["north", "south", "test"]):
        write_recordings(data / site, seed)
    scratch.mkdir()
    soundfile.write(data / "north" / "worn" / "unplugged.wav", [0.0] * 8000, 8000)
    settings = {**SMALL, "data": str(data), "strategy": "fedavg", "rounds": 1}
    # With a report, since its templates have to reach the ServerApp in the staged app.
    command = [FEDSLIM, "lab", "rehearse", *format_set_options(settings | {"report": True}), "--out", out]
    environment = ENVIRONMENT | {"TMPDIR": str(scratch)}
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert "unplugged.wav" in output and "unplugged" not in (out / "result.json").read_text()
    assert "north" in (out / "report.html").read_text()

    simulated = run(**settings)
    assert read_weights(out) == read_weights(simulated["folder"])
    assert json.loads((out / "result.json").read_text())["confusion"] == simulated["confusion"]
    assert not list(scratch.iterdir())
    assert not [p for p in psutil.process_iter(["cwd"]) if str(scratch) in (p.info["cwd"] or "")]
