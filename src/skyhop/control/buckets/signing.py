"""Proving to a store who asks: S3's signature, Azure's shared key, and the forms that get a token."""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote

from skyhop.spec.errors import AccessDenied

GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"
AZURE_LOGIN_URL = "https://login.microsoftonline.com"
_AZURE_SIGNED = (
    "content-encoding content-language content-length content-md5 content-type date if-modified-since "
    "if-match if-none-match if-unmodified-since range"
)


def query_text(query: Mapping[str, str]) -> str:
    return "&".join(f"{quote(name, safe='')}={quote(query[name], safe='')}" for name in sorted(query))


def s3_headers(
    method: str,
    path: str,
    query: Mapping[str, str],
    headers: Mapping[str, str],
    body_hash: str,
    *,
    keys: Mapping[str, str],
    region: str,
    now: float,
) -> dict[str, str]:
    """Signature version 4. `path` is quoted, and `headers` have lower-case names, `host` among them."""
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y%m%dT%H%M%SZ")
    signed = {**headers, "x-amz-date": stamp, "x-amz-content-sha256": body_hash}
    if token := keys.get("session_token"):
        signed["x-amz-security-token"] = token
    names = sorted(signed)
    listed = "".join(f"{name}:{signed[name]}\n" for name in names)
    request = "\n".join([method, path, query_text(query), listed, ";".join(names), body_hash])
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    text = "\n".join(["AWS4-HMAC-SHA256", stamp, scope, hashlib.sha256(request.encode()).hexdigest()])
    key = f"AWS4{keys.get('secret_access_key')}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    proof = f"Credential={keys.get('access_key_id')}/{scope}, SignedHeaders={';'.join(names)}"
    return signed | {"authorization": f"AWS4-HMAC-SHA256 {proof}, Signature={key.hex()}"}


def azure_authorization(
    method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str], *, account: str, key: str
) -> str:
    usual = {**headers, "content-length": headers.get("content-length", "").lstrip("0")}
    lines = [method, *(usual.get(name, "") for name in _AZURE_SIGNED.split())]
    lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
    lines += [f"/{account}{path}", *(f"{name}:{query[name]}" for name in sorted(query))]
    try:
        proof = hmac.digest(base64.b64decode(key), "\n".join(lines).encode(), "sha256")
    except ValueError:
        raise AccessDenied(
            f"The key of the storage account {account} is not base64. Copy it again."
        ) from None
    return f"SharedKey {account}:{base64.b64encode(proof).decode()}"


def token_request(keys: Mapping[str, str], now: float) -> tuple[str, dict[str, str]]:
    """Where to post which form."""
    client = {name: keys.get(name, "") for name in ("client_id", "client_secret")}
    if "tenant" in keys:
        if not re.fullmatch(r"[\w.-]+", keys["tenant"], re.ASCII):
            raise AccessDenied("AZURE_TENANT_ID is not a tenant's id. Correct it.")
        form = {"grant_type": "client_credentials", "scope": "https://storage.azure.com/.default"}
        return f"{AZURE_LOGIN_URL}/{keys['tenant']}/oauth2/v2.0/token", client | form
    if "refresh_token" in keys:
        return GOOGLE_TOKEN_URL, client | {
            "grant_type": "refresh_token",
            "refresh_token": keys["refresh_token"],
        }
    grant = "urn:ietf:params:oauth:grant-type:jwt-bearer"
    return GOOGLE_TOKEN_URL, {"grant_type": grant, "assertion": _google_assertion(keys, int(now))}


def _google_assertion(keys: Mapping[str, str], now: int) -> str:
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    try:
        key = serialization.load_pem_private_key(
            keys.get("google_key", "").replace("\\n", "\n").encode(), None
        )
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey):
        raise AccessDenied("The Google service account's key cannot be read. Download a new one.")
    claims = {
        "iss": keys.get("google_email"),
        "scope": "https://www.googleapis.com/auth/devstorage.full_control",
        "aud": GOOGLE_TOKEN_URL,
        "iat": now,
        "exp": now + 3600,
    }
    text = ".".join(_word(json.dumps(part).encode()) for part in ({"alg": "RS256", "typ": "JWT"}, claims))
    return f"{text}.{_word(key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


def _word(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
