"""A lab's bundles on disk, and the commands that change them while the server is off."""

import re
import stat
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from fedslim_app.hosting.host import find_free_port
from fedslim_app.lab import proxy, services
from fedslim_app.lab.bundles import ServerBundle, SiteBundle, create_lab
from fedslim_app.lab.permissions import restrict_permissions
from fedslim_app.lab.rehearsal import run_rehearsal
from fedslim_app.lab.runs import run_in_lab
from fedslim_app.lab.sites import add_site, query_site_statuses, revoke_site
from tasks.errors import FedslimError, ShareableError


@pytest.fixture
def lab(tmp_path):
    create_lab(tmp_path / "lab", "server.example.org", ["north", "south"], find_free_port())
    return tmp_path / "lab"


@pytest.fixture
def world_writable_site(lab):
    site = SiteBundle.from_lab(lab, "north")
    for path in (site.path, *site.path.iterdir()):
        path.chmod(0o777)
    return site


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_create_lab_writes_one_private_key_per_bundle(lab):
    keys = {path: content for path, content in read_files(lab).items() if b"PRIVATE KEY" in content}
    assert {path.relative_to(lab).as_posix() for path in keys} == {
        "server/server.key",
        "sites/north/node.key",
        "sites/south/node.key",
    }
    assert len(set(keys.values())) == 3
    assert set(map(get_mode, keys)) == {0o600}
    assert list(ServerBundle.from_lab(lab).read_public_keys()) == ["north", "south"]


def test_create_lab_certifies_only_server_name_and_loopback(lab):
    ca = x509.load_pem_x509_certificate(SiteBundle.from_lab(lab, "north").ca_certificate.read_bytes())
    certificate = x509.load_pem_x509_certificate(ServerBundle.from_lab(lab).certificate.read_bytes())
    policy = PolicyBuilder().store(Store([ca]))
    for name in (x509.DNSName("server.example.org"), x509.IPAddress(ip_address("127.0.0.1"))):
        assert policy.build_server_verifier(name).verify(certificate, []) == [certificate, ca]
    with pytest.raises(VerificationError):
        policy.build_server_verifier(x509.DNSName("other.example.org")).verify(certificate, [])


def test_create_lab_never_overwrites(lab):
    initial_files = read_files(lab)
    with pytest.raises(FedslimError, match=re.escape(str(lab))):
        create_lab(lab, "server.example.org", ["east", "west"])
    assert read_files(lab) == initial_files


@pytest.mark.parametrize(
    "name",
    ["../up", "a b", "a,b", "$(id)", "a\n", "%h", "-rf", ".hidden", "süd", "a" * 64, "Server", "NORTH"],
)
def test_create_lab_rejects_invalid_site_name(tmp_path, name):
    with pytest.raises(FedslimError, match=re.escape(repr(name))):
        create_lab(tmp_path / "lab", "localhost", ["north", name])
    assert not (tmp_path / "lab").exists()


@pytest.mark.parametrize(
    "address",
    ["", "https://host", "host:0", "host:70000", "host/x", "me@host", 'ho"st', "0.0.0.0", "1.2.3", "h\n"],
)
def test_create_lab_rejects_invalid_address(tmp_path, address):
    with pytest.raises(FedslimError, match=f"^{re.escape(repr(address))}"):
        create_lab(tmp_path / "lab", address, ["north", "south"])


@pytest.mark.parametrize(
    ("address", "expected_listen", "expected_server"),
    [
        ("Server.example.org", "0.0.0.0", "server.example.org:9443"),
        ("localhost:7000", "127.0.0.1", "localhost:7000"),
        ("[2001:db8::1]:7000", "::", "[2001:db8::1]:7000"),
    ],
)
def test_create_lab_derives_both_configs_from_address(tmp_path, address, expected_listen, expected_server):
    server = create_lab(tmp_path, address, ["north", "south"], find_free_port())
    assert str(server.read_config().listen) == expected_listen
    assert SiteBundle.from_lab(tmp_path, "north").read_config().server == expected_server
    assert add_site(tmp_path, "west").read_config().server == expected_server


def test_site_bundle_resolves_data_relative_to_itself(lab, tmp_path):
    moved = SiteBundle.from_lab(lab, "north").path.rename(tmp_path / "moved")
    assert SiteBundle(moved).read_config().data == str(moved / "data")
    (moved / "data").rmdir()
    with pytest.raises(FedslimError, match=re.escape(str(moved / "data"))):
        SiteBundle(moved).read_config()


def test_server_unit_escapes_directory_name(tmp_path):
    server = create_lab(tmp_path / '100% "real"\nlab', "localhost", ["north", "south"])
    assert '/100%% \\"real\\"\\nlab/server"\n' in (server.path / "fedslim-server.service").read_text()


def test_node_routes_are_fleet_api_without_registration():
    from flwr.superlink.routers.fleet.router import router

    difference = {route.path for route in router.routes} ^ set(proxy.NODE_ROUTES)
    assert difference == {"/v1/fleet/register-node", "/v1/fleet/unregister-node"}


def test_run_rehearsal_names_missing_nginx_package(monkeypatch, tmp_path):
    monkeypatch.setattr(proxy.shutil, "which", lambda *_, **__: None)
    with pytest.raises(FedslimError, match="nginx-light"):
        run_rehearsal({"out": str(tmp_path / "run")}, print)


@pytest.mark.parametrize(
    ("overrides", "error_type", "pattern"),
    [
        ({"strategy": "centralized"}, ShareableError, "^centralized"),
        ({"lab-sites": "north,soth"}, FedslimError, "soth.*south"),
    ],
)
def test_run_in_lab_validates_before_submitting(lab, tmp_path, overrides, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        run_in_lab({**overrides, "out": str(tmp_path / "run")}, lab, print)


def test_add_site_and_revoke_site_work_without_server(lab):
    initial_files = read_files(lab)
    west = add_site(lab, "west")
    assert initial_files.items() <= read_files(lab).items()
    assert west.ca_certificate.read_bytes() == ServerBundle.from_lab(lab).ca_certificate.read_bytes()
    assert get_mode(west.key) == 0o600
    assert revoke_site(lab, "north") is False
    with pytest.raises(FedslimError, match=r": south, west\. .*start\.sh"):
        query_site_statuses(lab)


@pytest.mark.parametrize(
    ("action", "name", "pattern"),
    [
        (add_site, "north", "^north"),
        (add_site, "NORTH", "'north'.*'NORTH'"),
        (add_site, "../up", "^'../up'"),
        (add_site, "test", "^'test'"),
        (add_site, "south", "sites/south"),
        (revoke_site, "noth", "noth.*north"),
        (revoke_site, "../nodes/north", "../nodes/north"),
    ],
)
def test_add_site_and_revoke_site_change_nothing_on_invalid_name(lab, action, name, pattern):
    revoke_site(lab, "south")
    initial_files = read_files(lab)
    with pytest.raises(FedslimError, match=pattern):
        action(lab, name)
    assert read_files(lab) == initial_files


def test_restrict_permissions_leaves_only_recordings_writable(world_writable_site):
    site = world_writable_site
    restrict_permissions(site)
    paths = (site.key, site.cache, site.path, site.config_file, site.ca_certificate, site.path / "data")
    assert list(map(get_mode, paths)) == [0o700, 0o700, 0o755, 0o755, 0o755, 0o777]


def test_serve_bundle_requires_trust_local_accounts_if_chmod_fails(world_writable_site, monkeypatch):
    site, started = world_writable_site, []
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    monkeypatch.setattr(services.signal, "signal", lambda *_: None)
    monkeypatch.setattr(services, "_serve_site", started.append)
    with pytest.raises(FedslimError, match=r"node\.key.*777.*trust-local-accounts = true"):
        services.serve_bundle(site.path)
    assert not started
    site.config_file.write_text(site.config_file.read_text() + "trust-local-accounts = true\n")
    services.serve_bundle(site.path)
    assert len(started) == 1
