"""A lab's only public port: nginx, which forwards only the routes that a SuperNode needs.

It is needed because a SuperLink serves nodes, tasks and operators on one port.
"""

import base64
import os
import shutil

from fedslim_app.lab.bundles import ServerBundle
from fedslim_app.lab.config import join_address, parse_ip_address
from fedslim_app.lab.keys import SERVER_COMMON_NAME, read_certificate_host
from fedslim_app.lab.templates import render_template
from tasks.errors import FedslimError

# Flower's Fleet API, without register-node and unregister-node. Each route requires a registered key.
NODE_ROUTES = tuple(
    f"/v1/fleet/{name}"
    for name in (
        "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages",
        "get-run", "get-fab", "pull-object", "push-object", "confirm-message-received",
    )
)  # fmt: skip
VERSION_HEADER, VERSIONS_FILE = "fedslim-version", "versions.log"


def find_nginx() -> str:
    """Returns the path of nginx. Raises FedslimError if it is not installed."""
    path = shutil.which("nginx", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if path is None:
        raise FedslimError(
            "A lab's server needs nginx, which keeps outsiders from submitting runs. Install it with "
            "`apt-get install nginx-light`, or your system's equivalent."
        )
    return path


def prepare_proxy_command(server: ServerBundle) -> list[str]:
    """Writes nginx's config and an empty version log into the cache, and returns nginx's command."""
    config, host = server.read_config(), read_certificate_host(server.certificate)
    text = render_template(
        "nginx.conf",
        listen_address=join_address(config.listen, config.port),
        control_port=config.control_port,
        upstream_name=SERVER_COMMON_NAME if parse_ip_address(host) else host,
        routes=NODE_ROUTES,
        version_header=VERSION_HEADER,
        versions_file=VERSIONS_FILE,
    )
    (path := server.cache / "nginx.conf").write_text(text)
    (server.cache / VERSIONS_FILE).write_text("")
    return [find_nginx(), "-p", str(server.cache), "-c", str(path)]


def read_site_versions(server: ServerBundle) -> dict[bytes, str | None]:
    """Returns the fedslim version that each node reported when it last connected, by public key."""
    path = server.cache / VERSIONS_FILE
    lines = [line.partition(" ") for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return {base64.b64decode(key): None if version == "-" else version[:40] for key, _, version in lines}
