"""Encrypts an update to one recipient with HPKE (RFC 9180): X25519, HKDF-SHA256 and AES-256-GCM."""

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from strategies.runtime.arrays import InvalidReplyError
from strategies.runtime.storage import SiteStore

SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_256_GCM)


def load_or_create_key(store: SiteStore) -> X25519PrivateKey:
    """Returns the site's key for this run. The first call generates it and saves it in `store`."""
    if stored := store.load("key", 0):
        return X25519PrivateKey.from_private_bytes(stored["private"].tobytes())
    key = X25519PrivateKey.generate()
    store.save("key", 0, {"private": np.frombuffer(key.private_bytes_raw(), np.uint8)})
    return key


def _build_info(sender: str, server_round: int) -> bytes:
    """Returns HPKE's `info`, which binds a ciphertext to its sender and its round."""
    return f"fedslim gossip {server_round} {sender}".encode()


def encrypt_update(update: bytes, public_key: bytes, sender: str, server_round: int) -> bytes:
    """Returns the envelope that only the owner of the raw X25519 `public_key` can decrypt."""
    recipient = X25519PublicKey.from_public_bytes(public_key)
    return SUITE.encrypt(update, recipient, _build_info(sender, server_round))


def decrypt_update(envelope: bytes, key: X25519PrivateKey, sender: str, server_round: int) -> bytes:
    """Returns the plaintext. Raises InvalidReplyError if the key, the sender or the round is another."""
    try:
        return SUITE.decrypt(envelope, key, _build_info(sender, server_round))
    except InvalidTag, ValueError:
        raise InvalidReplyError(f"sent an envelope that does not decrypt in round {server_round}") from None
