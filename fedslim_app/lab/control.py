"""The operator's client for the Control API of a lab's SuperLink.

It uses the private HTTP client of Flower's CLI, because a `flwr` command can't send the operator's secret.
"""

import hashlib
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock
from flwr.proto import control_pb2, fab_pb2, node_pb2
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import FlowerError

from fedslim_app.hosting.host import LOOPBACK
from fedslim_app.lab.bundles import PRIVATE_DIRECTORY_MODE, ServerBundle
from fedslim_app.lab.config import OPERATOR_HEADER
from tasks.errors import FedslimError

# Flower raises FlowerError if the response has its error format, and otherwise httpx's errors.
REQUEST_ERRORS = (FlowerError, httpx.HTTPError)


@dataclass(frozen=True)
class HeaderInterceptor:
    """An interceptor for Flower's HTTP clients, which adds `headers` to each request."""

    headers: Mapping[str, str]

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        context.request.headers.update(self.headers)
        return call_next(context)


class ControlClient(ControlHttpClient):
    """A client for the SuperLink on a loopback `port`. Its methods raise REQUEST_ERRORS."""

    def __init__(self, port: int, ca_certificate: Path, secret: str) -> None:
        # Flower's client has no option to ignore the environment's proxy.
        os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK]))
        super().__init__(
            f"https://{LOOPBACK}:{port}",
            interceptors=[HeaderInterceptor({OPERATOR_HEADER: secret})],
            verify=ssl.create_default_context(cafile=ca_certificate),
        )

    def list_nodes(self) -> list[tuple[node_pb2.NodeInfo, bool]]:
        """Returns each registered node, with whether it is online."""
        nodes = self.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return [
            (node, node.status == NodeStatus.ONLINE)
            for node in nodes
            if node.status != NodeStatus.UNREGISTERED
        ]

    def submit_app(self, app_directory: Path) -> int:
        """Starts a run of a staged app, and returns the run's id."""
        from flwr.cli.build import build_fab_from_disk

        content = build_fab_from_disk(app_directory)
        fab = fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        return self.StartRun(control_pb2.StartRunRequest(fab=fab)).run_id

    def get_final_status(self, run_id: int) -> str | None:
        """Returns Flower's description of how the run ended, or None while it runs."""
        status = self.ListRuns(control_pb2.ListRunsRequest(run_id=run_id)).run_dict[run_id].status
        return (status.details or status.sub_status) if status.status == "finished" else None

    def stop_run(self, run_id: int) -> None:
        """Stops the run's ServerApp."""
        self.StopRun(control_pb2.StopRunRequest(run_id=run_id))


def connect_control_client(server: ServerBundle) -> ControlClient:
    """Returns a client with the bundle's current secret. Raises FedslimError if that is unreadable."""
    try:
        secret = server.secret.read_text()
    except FileNotFoundError:  # the server has never started
        secret = ""
    except OSError as error:
        raise FedslimError(f"Only the lab's operator can do this: cannot read {server.secret}.") from error
    return ControlClient(server.read_config().control_port, server.ca_certificate, secret)


def _is_caused_by(error: BaseException | None, cause_type: type[Exception]) -> bool:
    return error is not None and (
        isinstance(error, cause_type) or _is_caused_by(error.__cause__ or error.__context__, cause_type)
    )


def _update_registrations(server: ServerBundle, control: ControlClient) -> None:
    node_ids = {(node.name, node.public_key): node.node_id for node, _ in control.list_nodes()}
    expected = set(server.read_public_keys().items())
    for revoked in node_ids.keys() - expected:
        control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node_ids[revoked]))
    for site, public_key in sorted(expected - node_ids.keys()):
        try:
            control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key, name=site))
        except (FlowerError, httpx.HTTPStatusError) as error:
            raise FedslimError(
                f"The SuperLink refused {server.get_public_key_path(site)}. Is it damaged, revoked, or a "
                "copy of another site's?"
            ) from error


def sync_node_keys(server: ServerBundle) -> bool:
    """Registers exactly the keys in `nodes/` with the SuperLink. Returns False if that is not running."""
    server.cache.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    with FileLock(server.cache / "keys.lock"), connect_control_client(server) as control:
        try:
            _update_registrations(server, control)
        except REQUEST_ERRORS as error:
            if _is_caused_by(error, ConnectionRefusedError):
                return False
            if _is_caused_by(error, ssl.SSLCertVerificationError):
                raise FedslimError(f"{server.certificate} is not valid, or not in use: {error}") from error
            raise FedslimError(
                f"Cannot register the keys in {server.public_key_directory} ({error}). Restart the server."
            ) from error
    return True
