"""Private random generators, so that no result depends on the order in which work is done."""

import hashlib

import numpy as np


def derive_seed(*keys: object) -> int:
    """Returns a 63-bit seed from the `str` of each of `keys`, such as (seed, site, round)."""
    digest = hashlib.sha256("\x1f".join(map(str, keys)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def create_rng(*keys: object) -> np.random.Generator:
    """Returns a new NumPy generator seeded with `derive_seed(*keys)`."""
    return np.random.default_rng(derive_seed(*keys))
