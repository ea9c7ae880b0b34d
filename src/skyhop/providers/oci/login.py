"""Reads a profile of OCI's config file, and signs requests with its key."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
from dataclasses import dataclass, field
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from skyhop.placement.plan import Access
from skyhop.providers.logins import NoLogin, home_path, read_ini, read_login

_SET_UP = "Run `oci setup config`, and upload the key's public half in the console."


@dataclass(frozen=True)
class Profile:
    tenancy: str
    region: str
    key_id: str = field(repr=False)
    key_file: Path
    pass_phrase: str | None = field(repr=False)


def find_profile(access: Access, name: str) -> Profile:
    env = access.env
    path = home_path(env, env.get("OCI_CLI_CONFIG_FILE") or env.get("OCI_CONFIG_FILE") or "~/.oci/config")
    if not os.path.isfile(path):
        raise NoLogin(f"There is no file {path}.", _SET_UP)
    if name not in (profiles := read_ini(path)):
        raise NoLogin(f"{path} has no profile {name!r}.", f"Use one of {', '.join(profiles)}.")
    values = profiles[name]
    session = values.get("security_token_file")
    needed = ("tenancy", "region", "key_file", *(() if session else ("user", "fingerprint")))
    if missing := [key for key in needed if not values.get(key)]:
        raise NoLogin(f"The profile {name} of {path} lacks {', '.join(missing)}.", _SET_UP)
    if not os.path.isfile(key_file := home_path(env, values["key_file"])):
        raise NoLogin(f"There is no key file {key_file}.", f"Correct key_file in {path}.")
    if session:
        key_id = f"ST${read_login(home_path(env, session)).strip()}"
    else:
        key_id = "/".join(values[key] for key in ("tenancy", "user", "fingerprint"))
    return Profile(values["tenancy"], values["region"], key_id, key_file, values.get("pass_phrase") or None)


@functools.lru_cache(maxsize=8)
def _load_key(pem: str, pass_phrase: str | None) -> Any:
    """Loads a private key. Cached, since checking an RSA key takes tens of milliseconds."""
    from cryptography.hazmat.primitives import serialization

    return serialization.load_pem_private_key(pem.encode(), pass_phrase.encode() if pass_phrase else None)


def signed_headers(profile: Profile, method: str, url: str, body: bytes) -> dict[str, str]:
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import padding

    parts = urlsplit(url)
    headers = {"date": formatdate(usegmt=True), "host": parts.netloc}
    if method in ("POST", "PUT"):
        digest = base64.b64encode(hashlib.sha256(body).digest()).decode()
        headers |= {"content-length": str(len(body)), "content-type": "application/json"}
        headers["x-content-sha256"] = digest
    target = f"{method.lower()} {parts.path}{'?' if parts.query else ''}{parts.query}"
    covered = {"(request-target)": target, **headers}
    text = "\n".join(f"{name}: {value}" for name, value in covered.items())
    try:
        key = _load_key(read_login(profile.key_file), profile.pass_phrase)
        signature = base64.b64encode(key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())).decode()
    except (ValueError, TypeError):
        problem = f"{profile.key_file} is not a private RSA key in PEM form, or pass_phrase does not open it."
        raise NoLogin(problem, _SET_UP) from None
    return headers | {
        "authorization": f'Signature version="1",keyId="{profile.key_id}",algorithm="rsa-sha256",'
        f'headers="{" ".join(covered)}",signature="{signature}"'
    }
