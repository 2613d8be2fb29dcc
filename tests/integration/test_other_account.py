"""A second account on this machine, against a lab and a simulation in a world-readable directory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from lab_helpers import build_probe_app, needs_nginx, needs_root, run_bundle, slow, wait_until

from fedslim_app.hosting.host import LOOPBACK, find_free_port, is_listening
from fedslim_app.lab.bundles import SiteBundle, create_lab
from fedslim_app.lab.sites import query_site_statuses
from simulations.engines.on_ray import run_on_ray
from tasks.process import OFFLINE_ENVIRONMENT

pytestmark = [pytest.mark.slow, slow, needs_root]

ACCOUNT = os.environ.get("FEDSLIM_TEST_ACCOUNT", "nobody")
READABLE = """
import os, sys
print([path for path in sys.argv[1:] if os.access(path, os.R_OK)])
"""
QUERY_FLOWER = """
import httpx, sys
for url in sys.argv[1:]:
    print(httpx.post(url, verify=False, headers={"content-type": "application/protobuf"}).status_code)
"""
# One harmless call for each kind of Ray's servers.
QUERY_RAY = """
import grpc, httpx, json, sys
CALLS = ("NodeInfoGcsService/GetAllNodeInfo", "NodeManagerService/GetSystemConfig",
         "ObjectManagerService/FreeObjects", "CoreWorkerService/GetCoreWorkerStats")
def iter_responses(address):
    for call in CALLS:
        try:
            grpc.insecure_channel(address).unary_unary(f"/ray.rpc.{call}")(b"", timeout=20)
            yield "served"
        except grpc.RpcError as error:
            yield "refused" if error.code().name == "UNAUTHENTICATED" else None
    try:
        status = httpx.post(f"http://{address}/get_runtime_envs_info").status_code
        yield "refused" if status == 401 else "served"
    except httpx.HTTPError:
        pass
print(json.dumps({address: sorted(set(iter_responses(address)) - {None}) for address in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def run_as_other():
    """Runs Python as the other account, which may be unable to reach this account's own interpreter."""
    environment = OFFLINE_ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "HOME": "/nonexistent",
    }

    def run_python(python, *arguments):
        command = ["setpriv", f"--reuid={ACCOUNT}", "--regid=65534", "--clear-groups", python, *arguments]
        return subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True)

    for python in (sys.executable, "/usr/bin/python3"):
        if run_python(python, "-c", "import fedslim_app, grpc").returncode == 0:
            return lambda *arguments, python=python: run_python(python, *map(str, arguments))
    pytest.skip(f"{ACCOUNT} can't run fedslim")


@pytest.fixture
def public_directory():
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


def find_listening_ports():
    """The ports of the processes that this one has started, with their owners."""
    return {
        connection.laddr.port: process
        for process in psutil.Process().children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


@needs_nginx
def test_lab_refuses_other_account(run_as_other, public_directory, tmp_path):
    lab, port = public_directory / "lab", find_free_port()
    server = create_lab(lab, f"{LOOPBACK}:{port}", ["north", "south"], find_free_port())
    site = SiteBundle.from_lab(lab, "north")
    subprocess.run(["chmod", "-R", "a+rX", lab], check=True)  # as after a careless copy
    with ExitStack() as stack:
        for bundle in (server, site):
            stack.enter_context(run_bundle(bundle, tmp_path / "log"))
            wait_until(lambda: is_listening(port))
        wait_until(lambda: query_site_statuses(lab)[0].connected)

        files = [server.ca_certificate, server.key, server.secret, site.key, site.secret]
        assert run_as_other("-c", READABLE, *files).stdout.strip() == str([str(server.ca_certificate)])
        for arguments in (
            ["run", "--lab", lab, "--out", public_directory / "run"],
            ["lab", "status", lab],
            ["lab", "add-site", lab, "east"],
            ["lab", "revoke", lab, "north"],
        ):
            process = run_as_other("-m", "fedslim", *arguments)
            assert process.returncode == 1 and process.stderr.startswith("fedslim: "), process.stderr

        control = server.read_config().control_port
        [node] = find_listening_ports().keys() - {port, control}
        routes = [
            *(f"{control}/v1/control/{name}" for name in ("start-run", "register-node")),
            *(
                f"{api_port}/v1/runtime/{name}"
                for api_port in (control, node)
                for name in ("acquire-task", "push-messages")
            ),
        ]
        answers = run_as_other("-c", QUERY_FLOWER, *(f"https://{LOOPBACK}:{route}" for route in routes))
        assert answers.stdout.split() == ["401"] * len(routes)
        assert [(status.site, status.connected) for status in query_site_statuses(lab)] == [
            ("north", True),
            ("south", False),
        ]


def test_private_ray_refuses_other_account_on_every_port(run_as_other, public_directory):
    app, outcomes = (
        build_probe_app(public_directory, 1, "answer,pause,answer"),
        public_directory / "outcomes.json",
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_on_ray, app, 1, 0, public_directory / "log", outcomes.exists)
        try:
            wait_until((public_directory / "paused").exists)
            ports = find_listening_ports()
            answers = json.loads(
                run_as_other("-c", QUERY_RAY, *(f"{LOOPBACK}:{port}" for port in ports)).stdout
            )
            homes = {
                process.environ()["RAY_TMPDIR"] for process in ports.values() if process.name() == "raylet"
            }
            private = [*homes, *(f"/proc/{process.pid}/environ" for process in ports.values())]
            readable = run_as_other("-c", READABLE, *private).stdout.strip()
        finally:
            (public_directory / "resume").touch()
        running.result()
    assert len(answers) >= 4 and all(answer == ["refused"] for answer in answers.values()), answers
    assert homes and readable == "[]"
