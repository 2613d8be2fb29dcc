"""A lab's SuperLink: Flower's, behind middleware that authenticates the operator.

Flower authenticates nodes by key and tasks by token, but not whoever submits a run or registers a node.
"""

import hmac
import sys
from pathlib import Path

from flwr.superlink import main as superlink_main
from flwr.superlink.cli import flower_superlink
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fedslim_app.hosting.host import LOOPBACK
from fedslim_app.lab.bundles import ServerBundle
from fedslim_app.lab.config import OPERATOR_HEADER
from fedslim_app.lab.proxy import NODE_ROUTES

TASK_ROUTE_PREFIX = "/v1/runtime/"


def require_operator_secret(app: ASGIApp, secret: bytes) -> ASGIApp:
    """Wraps `app` to answer 401 without `secret`, except on the routes that Flower authenticates."""

    def is_allowed(scope: Scope) -> bool:
        if scope["path"] in NODE_ROUTES or scope["path"].startswith(TASK_ROUTE_PREFIX):
            return True
        return hmac.compare_digest(dict(scope["headers"]).get(OPERATOR_HEADER.encode(), b""), secret)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_allowed(scope):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Only the lab's operator may do this.", 401)(scope, receive, send)

    return handle_request


def run_superlink(server: ServerBundle) -> None:
    """Runs `flower-superlink` for the bundle in this process."""
    sys.argv = [
        "flower-superlink", "--host", LOOPBACK, "--port", str(server.read_config().control_port),
        "--ssl-ca-certfile", str(server.ca_certificate), "--ssl-certfile", str(server.certificate),
        "--ssl-keyfile", str(server.key), "--enable-supernode-auth",
        "--isolation", "process", "--superexec-auth-secret-file", str(server.secret),
        "--disable-runtime-dependency-installation",
    ]  # fmt: skip
    # A patch, because Flower loads middleware only from its own commercial extension.
    create_app, secret = superlink_main.create_app, server.secret.read_bytes()
    vars(superlink_main)["create_app"] = lambda *args: require_operator_secret(create_app(*args), secret)
    flower_superlink()


if __name__ == "__main__":
    run_superlink(ServerBundle(Path(sys.argv[1])))
