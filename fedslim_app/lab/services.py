"""Runs a bundle until it is stopped: the SuperLink behind its proxy, or a site's SuperNode."""

import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from fedslim_app.hosting.host import LOOPBACK, build_isolated_environment, find_free_port, is_listening
from fedslim_app.hosting.supervisor import run_supervised
from fedslim_app.lab.bundles import PRIVATE_DIRECTORY_MODE, Bundle, ServerBundle, SiteBundle
from fedslim_app.lab.config import SERVER_FILE, SITE_FILE, join_address, parse_address
from fedslim_app.lab.keys import generate_certificates
from fedslim_app.lab.permissions import restrict_permissions
from fedslim_app.lab.proxy import prepare_proxy_command
from tasks.errors import FedslimError
from tasks.files import write_atomically

RECONNECT_DELAY_SECONDS = 5
TASK_POLLING = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25"}
type Process = subprocess.Popen[bytes]


def serve_bundle(directory: Path) -> None:
    """Runs the bundle in `directory` until SIGTERM. Raises FedslimError if it can't start, or fails."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that a node deactivates itself first
    if (site := SiteBundle(directory)).exists():
        with _lock_bundle(site):
            _serve_site(site)
    elif (server := ServerBundle(directory)).exists():
        with _lock_bundle(server, server.certificate):
            _serve_server(server)
    else:
        raise FedslimError(f"{directory} is not a bundle: it has neither {SERVER_FILE} nor {SITE_FILE}.")


def _lock_bundle(bundle: ServerBundle | SiteBundle, *required_paths: Path) -> AbstractContextManager[object]:
    """Checks the bundle's files, and locks it: a second start would replace the secret of the first."""
    config = bundle.read_config()
    try:
        bundle.cache.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        for path in (bundle.ca_certificate, bundle.key, *required_paths):
            path.read_bytes()
        if not config.trust_local_accounts:
            restrict_permissions(bundle)
        return FileLock(bundle.cache / "running.lock").acquire(timeout=2)
    except Timeout:
        raise FedslimError(f"{bundle.path} is already running.") from None
    except OSError as error:
        raise FedslimError(f"Cannot use {error.filename}: {error.strerror}.") from error


def _run_process(
    bundle: Bundle, command: list[str], *, graceful: bool = False
) -> AbstractContextManager[Process]:
    environment = build_isolated_environment(bundle.cache) | TASK_POLLING
    return run_supervised(command, environment, bundle.cache, sys.stderr.buffer, graceful=graceful)


def _build_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.{module}", *map(str, arguments)]


def _run_superexec(bundle: Bundle, port: int, ca_certificate: Path) -> AbstractContextManager[Process]:
    return _run_process(bundle, _build_command("superexec", port, ca_certificate, bundle.secret))


def _wait_for_first_exit(processes: Mapping[str, Process]) -> str:
    """Returns a message that names the first process to exit."""
    while not (names := [name for name, process in processes.items() if process.poll() is not None]):
        time.sleep(0.5)
    return f"The {names[0]} has stopped."


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise FedslimError(f"Cannot listen on {join_address(host, port)}: {error.strerror}.") from error


def _write_private_file(path: Path, content: bytes) -> Path:
    write_atomically(path, content, durable=False, private=True)
    return path


def _serve_server(server: ServerBundle) -> None:
    """The SuperLink keeps no database: no message reaches the disk, and only `nodes/` registers keys."""
    config = server.read_config()
    _require_free_port(str(config.listen), config.port)
    _require_free_port(LOOPBACK, config.control_port)
    proxy_command = prepare_proxy_command(server)
    _write_private_file(server.secret, secrets.token_hex(32).encode())
    with (
        _run_process(server, _build_command("superlink", server.path)) as superlink,
        _run_superexec(server, config.control_port, server.ca_certificate) as superexec,
    ):
        from fedslim_app.lab.control import sync_node_keys  # imports Flower while those two do

        while not (is_listening(config.control_port) and sync_node_keys(server)):
            if superlink.poll() is not None:
                raise FedslimError("The SuperLink has stopped.")
            time.sleep(0.1)
        with _run_process(server, proxy_command) as proxy:
            print(f"Serving {', '.join(server.read_public_keys())} on port {config.port}.", flush=True)
            processes = {"SuperLink": superlink, "SuperExec": superexec, "nginx proxy": proxy}
            raise FedslimError(_wait_for_first_exit(processes))


def _serve_site(site: SiteBundle) -> None:
    """Restarts the SuperNode, which exits when its server restarts or still counts its predecessor online."""
    while True:
        config, port = site.read_config(), find_free_port()
        config.write(node_config := site.cache / "node-config.toml")
        # On the loopback port, the secret keeps other accounts out, and TLS keeps them from posing as it.
        certificates = generate_certificates(LOOPBACK)
        loopback_ca = _write_private_file(site.cache / "loopback-ca.crt", certificates.ca_certificate)
        certificate = _write_private_file(site.cache / "loopback.crt", certificates.server_certificate)
        command = _build_command(
            "supernode", "--superlink", join_address(*parse_address(config.server)),
            "--root-certificates", site.ca_certificate, "--auth-supernode-private-key", site.key,
            "--host", LOOPBACK, "--port", port, "--node-config", node_config, "--isolation", "process",
            "--superexec-auth-secret-file", _write_private_file(site.secret, secrets.token_hex(32).encode()),
            "--ssl-ca-certfile", loopback_ca, "--ssl-certfile", certificate,
            "--ssl-keyfile", _write_private_file(site.cache / "loopback.key", certificates.server_key),
        )  # fmt: skip
        print(f"{config.site} is connecting to {config.server}.", flush=True)
        with (
            # A node that deactivates itself can rejoin at once. One that is killed has to wait for a minute.
            _run_process(site, command, graceful=True) as supernode,
            _run_superexec(site, port, loopback_ca) as superexec,
        ):
            print(_wait_for_first_exit({"SuperNode": supernode, "SuperExec": superexec}), flush=True)
        time.sleep(RECONNECT_DELAY_SECONDS)
