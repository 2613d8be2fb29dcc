"""Adds, revokes and lists a lab's sites. Adding and revoking also work while the server is off."""

import shutil
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedslim_app.lab.bundles import ServerBundle, SiteBundle, create_site
from fedslim_app.lab.config import join_address, validate_site_names
from fedslim_app.lab.control import REQUEST_ERRORS, connect_control_client, sync_node_keys
from fedslim_app.lab.keys import read_certificate_host
from fedslim_app.lab.proxy import read_site_versions
from tasks.errors import FedslimError, resolve_choice


@dataclass(frozen=True)
class SiteStatus:
    """One entry of `fedslim lab status`."""

    site: str
    connected: bool
    since: datetime | None  # None if it has not connected since the server started
    version: str | None  # of the fedslim that the site has installed, if it reported one


def add_site(lab: Path, site: str) -> SiteBundle:
    """Writes a new site's bundle, and registers its key with the server if that is running."""
    server, bundle = ServerBundle.from_lab(lab), SiteBundle.from_lab(lab, site)
    if site in (sites := server.read_public_keys()):
        raise FedslimError(f"{site} is already a site of this lab. To give it a new key, revoke it first.")
    validate_site_names([*sites, site])
    if bundle.path.exists():
        raise FedslimError(f"{bundle.path} exists, and a bundle is never overwritten. Move it away.")
    try:
        address = join_address(read_certificate_host(server.certificate), server.read_config().port)
        create_site(server, bundle, address)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            shutil.rmtree(bundle.path, ignore_errors=True)
        raise FedslimError(f"Cannot add {site}: {error.filename}: {error.strerror}.") from error
    sync_node_keys(server)
    return bundle


def revoke_site(lab: Path, site: str) -> bool:
    """Deletes a site's public key. Returns whether the server was running, and so has disconnected it."""
    server = ServerBundle.from_lab(lab)
    key_path = server.get_public_key_path(resolve_choice("site", site, server.read_public_keys()))
    try:
        key_path.unlink()
    except OSError as error:
        raise FedslimError(f"Cannot remove {key_path}: {error.strerror}.") from error
    return sync_node_keys(server)


def query_site_statuses(lab: Path) -> list[SiteStatus]:
    """Returns the running server's view of each registered site, sorted by name."""
    server = ServerBundle.from_lab(lab)
    try:
        with connect_control_client(server) as control:
            nodes = control.list_nodes()
    except REQUEST_ERRORS as error:
        raise FedslimError(
            f"The lab's server does not answer ({error}), so none of its sites is known to be connected: "
            f"{', '.join(server.read_public_keys())}. {server.start_script} starts it."
        ) from error
    statuses, versions = [], read_site_versions(server)
    for node, is_online in nodes:
        changed_at = node.last_activated_at if is_online else node.last_deactivated_at
        since = datetime.fromisoformat(changed_at) if changed_at else None
        statuses.append(SiteStatus(node.name, is_online, since, versions.get(node.public_key)))
    return sorted(statuses, key=lambda status: status.site)
