"""The config files of a lab's bundles, and the validation of site names and server addresses."""

import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import tomli_w
from pydantic import Field, IPvAnyAddress

from tasks.errors import FedslimError
from tasks.settings import Section

SERVER_FILE, SITE_FILE = "server.toml", "site.toml"
DEFAULT_PORT, DEFAULT_CONTROL_PORT = 9443, 9444
OPERATOR_HEADER = "fedslim-operator"  # carries the server bundle's secret
# A name appears in paths, unit files and comma-separated settings, where none of these characters is special.
SITE_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
HOST_NAME_PATTERN = r"(?=.{1,253}$)([a-z0-9][a-z0-9-]{0,62}\.)*[a-z][a-z0-9-]{0,62}"


class BundleConfig(Section):
    """`trust_local_accounts` starts a bundle even if other accounts can read its keys."""

    trust_local_accounts: bool = Field(default=False, exclude=True)


class ServerConfig(BundleConfig):
    """`server.toml`: nginx listens on `listen` and `port`, and the SuperLink on loopback's `control_port`."""

    listen: IPvAnyAddress
    port: int = Field(ge=1, le=65535)
    control_port: int = Field(ge=1, le=65535)


class SiteConfig(BundleConfig):
    """`site.toml`, and the SuperNode's node config: the only source of the paths that a site uses."""

    site: str = Field(pattern=f"^{SITE_NAME_PATTERN}$")
    server: str
    data: str | None = None
    scenario: str | None = None
    data_dir: str | None = None
    state: str = "cache/runs"

    def write(self, path: Path) -> None:
        """Writes the config as TOML."""
        path.write_text(tomli_w.dumps(self.model_dump(by_alias=True, exclude_none=True)), "utf-8")


def parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Returns `host` as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def parse_address(address: str) -> tuple[str, int]:
    """Returns the host and port of `HOST[:PORT]`. Raises FedslimError if `address` is invalid."""
    error = FedslimError(
        f"{address!r} is not a server address. Give the HOST or HOST:PORT at which the sites reach the "
        "server, such as server.example.org:9443."
    )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or "", DEFAULT_PORT if parts.port is None else parts.port
    except ValueError:
        raise error from None
    ip_address = parse_ip_address(host)
    is_valid_host = not ip_address.is_unspecified if ip_address else re.fullmatch(HOST_NAME_PATTERN, host)
    if not (is_valid_host and port and re.fullmatch(r"[A-Za-z0-9.:\[\]-]+", address)):
        raise error
    return host, port


def join_address(host: object, port: int) -> str:
    """Returns `HOST:PORT`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def validate_site_names(sites: Sequence[str]) -> None:
    """Raises FedslimError if a name is malformed, reserved, or equal to another after normalisation."""
    from tasks.data.task import SERVER, TEST
    from tasks.readers.names import normalize_name

    seen: dict[str, str] = {}
    for site in sites:
        if not re.fullmatch(SITE_NAME_PATTERN, site):
            raise FedslimError(
                f"{site!r} can't name a site in a lab. Use up to 63 ASCII letters, digits, '.', '_' and '-', "
                "starting with a letter or a digit."
            )
        if (key := normalize_name(site)) in (SERVER, TEST):
            raise FedslimError(f"{site!r} can't name a site: it is reserved for the server's recordings.")
        if key in seen:
            raise FedslimError(f"{seen[key]!r} and {site!r} name the same site.")
        seen[key] = site
