"""A lab on disk: one self-contained directory, or bundle, for the server and one for each site."""

import getpass
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from fedslim_app.hosting.host import LOOPBACK
from fedslim_app.lab.config import (
    DEFAULT_CONTROL_PORT,
    SERVER_FILE,
    SITE_FILE,
    ServerConfig,
    SiteConfig,
    join_address,
    parse_address,
    parse_ip_address,
    validate_site_names,
)
from fedslim_app.lab.templates import render_template
from tasks.errors import FedslimError
from tasks.settings import is_toml_path

PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE, SCRIPT_MODE = 0o600, 0o700, 0o700


class Bundle:
    """The paths that both kinds of bundle have."""

    def __init__(self, path: Path, config_name: str, key_name: str) -> None:
        self.path = path.expanduser().absolute()
        self.config_file, self.key = self.path / config_name, self.path / key_name
        self.ca_certificate, self.start_script = self.path / "ca.crt", self.path / "start.sh"
        self.cache = self.path / "cache"  # everything that a running bundle writes
        self.secret = self.cache / "secret"  # new at each start; authenticates to the bundle's loopback port

    def exists(self) -> bool:
        """Returns whether the bundle has its config file."""
        return self.config_file.is_file()

    def list_trusted_paths(self) -> list[Path]:
        """Lists the paths that no other account may write, since it could then act as this bundle."""
        return [self.path, self.config_file, self.ca_certificate, self.start_script]


class ServerBundle(Bundle):
    """The server's bundle: its TLS key, the sites' public keys and its recordings."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, SERVER_FILE, "server.key")
        self.certificate = self.path / "server.crt"
        self.public_key_directory, self.recordings = self.path / "nodes", self.path / "recordings"

    @classmethod
    def from_lab(cls, lab: Path) -> ServerBundle:
        """Returns the existing bundle at `lab/server` or at `lab`. Raises FedslimError if there is none."""
        for bundle in (cls(lab / "server"), cls(lab)):
            if bundle.exists():
                return bundle
        raise FedslimError(f"{lab} is not a lab: it has no {SERVER_FILE}. `fedslim lab init` creates one.")

    def read_config(self) -> ServerConfig:
        """Reads and validates `server.toml`."""
        return ServerConfig.from_toml(self.config_file)

    def list_trusted_paths(self) -> list[Path]:
        directory = self.public_key_directory
        return [*super().list_trusted_paths(), directory, *directory.glob("*.pub")]

    def get_public_key_path(self, site: str) -> Path:
        """Returns the file whose presence registers `site`."""
        return self.public_key_directory / f"{site}.pub"

    def read_public_keys(self) -> dict[str, bytes]:
        """Returns the PEM public key of each registered site, sorted by name."""
        return {path.stem: path.read_bytes() for path in sorted(self.public_key_directory.glob("*.pub"))}


class SiteBundle(Bundle):
    """A site's bundle: its private key and its config."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, SITE_FILE, "node.key")

    @classmethod
    def from_lab(cls, lab: Path, site: str) -> SiteBundle:
        """Returns the bundle at the path where `lab init` creates it."""
        return cls(lab / "sites" / site)

    def read_config(self) -> SiteConfig:
        """Reads `site.toml`, with absolute paths. Raises FedslimError if an input path does not exist."""
        config = SiteConfig.from_toml(self.config_file)
        if bool(config.data) == bool(config.scenario):
            raise FedslimError(f"{self.config_file} must set exactly one of `data` and `scenario`.")
        keys = ["data", "data_dir", "state", *["scenario"] * is_toml_path(config.scenario or "")]
        paths = {key: self.path / Path(path).expanduser() for key in keys if (path := getattr(config, key))}
        for key, path in paths.items():
            if key != "state" and not path.exists():
                raise FedslimError(f"{self.config_file} names {path}, which does not exist.")
        return config.model_copy(update={key: str(path) for key, path in paths.items()})


def _create_file(path: Path, content: bytes | str, mode: int = PRIVATE_FILE_MODE) -> None:
    """Creates the file with `mode` from the start. Raises FileExistsError instead of overwriting."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _create_common_files(bundle: Bundle, ca_certificate: bytes, *directories: Path) -> None:
    for directory in (bundle.path, bundle.cache, *directories):
        directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True)
    _create_file(bundle.ca_certificate, ca_certificate)
    _create_file(bundle.start_script, render_template("start.sh"), SCRIPT_MODE)


def _choose_listen_address(host: str) -> str:
    """Returns every interface unless `host` is loopback, as sites may reach it by a name or through NAT."""
    ip_address = parse_ip_address(LOOPBACK if host == "localhost" else host)
    if ip_address and ip_address.is_loopback:
        return str(ip_address)
    return "::" if ip_address and ip_address.version == 6 else "0.0.0.0"


def create_site(server: ServerBundle, bundle: SiteBundle, address: str) -> None:
    """Writes a site's bundle with a new key pair, and stores the public key in the server's bundle."""
    from fedslim_app.lab.keys import generate_node_key_pair

    site, (private_key, public_key) = bundle.path.name, generate_node_key_pair()
    _create_common_files(bundle, server.ca_certificate.read_bytes(), bundle.path / "data")
    _create_file(bundle.key, private_key)
    _create_file(bundle.config_file, render_template("site.toml", site=site, address=address))
    _create_file(bundle.path / f"fedslim-{site}.service", render_template("site.service", site=site))
    _create_file(server.get_public_key_path(site), public_key)


def create_lab(
    lab: Path, address: str, sites: Sequence[str], control_port: int = DEFAULT_CONTROL_PORT
) -> ServerBundle:
    """Writes every bundle into the new or empty directory `lab`. `address` is the server's `HOST[:PORT]`."""
    from fedslim_app.lab.keys import generate_certificates

    host, port = parse_address(address)
    if len(sites) < 2:
        raise FedslimError(f"A lab needs at least two sites, but --sites names {len(sites)}.")
    validate_site_names(sites)
    if port == control_port:
        raise FedslimError(f"The sites' port and --control-port are both {port}. They must differ.")
    listen = _choose_listen_address(host)
    config = ServerConfig.model_validate({"listen": listen, "port": port, "control-port": control_port})
    server, certificates = ServerBundle(lab / "server"), generate_certificates(host)
    command = Path(sysconfig.get_path("scripts"), "fedslim")
    unit = render_template("server.service", user=getpass.getuser(), command=command, bundle=server.path)
    try:
        if server.path.parent.exists() and any(server.path.parent.iterdir()):
            raise FedslimError(
                f"{lab} is not empty, and a lab is never overwritten. Choose another directory."
            )
        _create_common_files(
            server, certificates.ca_certificate, server.public_key_directory, server.recordings
        )
        _create_file(server.certificate, certificates.server_certificate)
        _create_file(server.key, certificates.server_key)
        _create_file(server.path / "fedslim-server.service", unit)
        for site in sites:
            create_site(server, SiteBundle.from_lab(lab, site), join_address(host, port))
        # Last, since it marks a complete lab.
        _create_file(server.config_file, render_template("server.toml", config=config))
    except OSError as error:
        raise FedslimError(f"Cannot create the lab in {lab}: {error.strerror}.") from error
    return server
