"""Digests of plain values. Stored folders and records are named by them, so neither function may ever change."""

import hashlib


def digest(value: object, characters: int = 64) -> str:
    """Gives the start of the SHA-256 of the value's `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:characters]


def short_digest(value: object, size_bytes: int) -> str:
    """Gives the BLAKE2b of the value's `repr`."""
    return hashlib.blake2b(repr(value).encode(), digest_size=size_bytes).hexdigest()
