"""A cluster's SSH keys. They derive from a stored secret, so any server that has it can make them again."""

from __future__ import annotations

import hmac
from functools import lru_cache
from typing import NamedTuple


class KeyPair(NamedTuple):
    private: str
    public: str


@lru_cache(maxsize=1024)
def key_pair(secret: str, purpose: str) -> KeyPair:
    # Imported here, so that a server which never needs it stays small.
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret.encode(), purpose.encode(), "sha256"))
    return KeyPair(
        key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()).decode(),
        key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode(),
    )
