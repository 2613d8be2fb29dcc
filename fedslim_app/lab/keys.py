"""A lab's TLS certificates and node keys."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedslim_app.hosting.host import LOOPBACK
from fedslim_app.lab.config import parse_ip_address
from tasks.errors import FedslimError

CERTIFICATE_LIFETIME = timedelta(days=3650)
MAX_CLOCK_SKEW = timedelta(days=1)
CA_COMMON_NAME, SERVER_COMMON_NAME = "fedslim lab authority", "fedslim lab server"


@dataclass(frozen=True)
class Certificates:
    """A CA's certificate, and the server certificate that it signed with its key, all in PEM."""

    ca_certificate: bytes
    server_certificate: bytes
    server_key: bytes


def _start_certificate(common_name: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now, is_ca = datetime.now(UTC), common_name == CA_COMMON_NAME
    usage = x509.KeyUsage(
        digital_signature=True, key_cert_sign=is_ca, crl_sign=is_ca, content_commitment=False,
        key_encipherment=False, data_encipherment=False, key_agreement=False, encipher_only=False,
        decipher_only=False,
    )  # fmt: skip
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={common_name}"))
        .issuer_name(x509.Name.from_rfc4514_string(f"CN={CA_COMMON_NAME}"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - MAX_CLOCK_SKEW)
        .not_valid_after(now + CERTIFICATE_LIFETIME)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def generate_certificates(host: str) -> Certificates:
    """Returns a certificate for `host` and loopback. The CA's key is discarded, so it signs no other."""
    ca_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = [
        x509.IPAddress(ip_address) if (ip_address := parse_ip_address(name)) else x509.DNSName(name)
        for name in dict.fromkeys([host, LOOPBACK])
    ]
    server = (
        _start_certificate(SERVER_COMMON_NAME, server_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
    )
    return Certificates(
        _start_certificate(CA_COMMON_NAME, ca_key).sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM),
        server.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def read_certificate_host(path: Path) -> str:
    """Returns the name or address by which the sites reach the server: the first alternative name."""
    try:
        extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
        return str(extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value)
    except (ValueError, x509.ExtensionNotFound) as error:
        raise FedslimError(f"{path} is not a lab's certificate.") from error


def generate_node_key_pair() -> tuple[bytes, bytes]:
    """Returns a private key in OpenSSH format for a SuperNode, and its public key in PEM."""
    key = ec.generate_private_key(ec.SECP384R1())
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
    )
