"""What EC2's error codes mean for failover. Pure."""

from __future__ import annotations

from skyhop.credentials.aws import FIX
from skyhop.providers.base import LoginExpired
from skyhop.providers.vm import Throttled
from skyhop.spec.errors import (
    AccessDenied,
    InvalidRequest,
    NoCapacity,
    ProviderError,
    QuotaExceeded,
    Unreachable,
)

_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "RequestThrottled")
_ZONE_LACKS = ("Unsupported", "UnfulfillableCapacity", "SpotMaxPriceTooLow", "ZonesMismatch")
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "RequestExpired")
_UNKNOWN_KEYS = ("InvalidClientTokenId", "SignatureDoesNotMatch", "MissingAuthenticationToken", "Blocked")
_QUOTAS = ("MaxSpotInstanceCountExceeded", "MaxIOPSLimitExceeded", "PendingVerification")


def translate(code: str, said: str, status: int, action: str, region: str) -> ProviderError:
    # What follows is for `aws sts decode-authorization-message`, and a screenful.
    said = said.partition("Encoded authorization failure")[0].strip()[:500].rstrip(".")
    text = f"{said} ({code})."
    if code in _THROTTLED:
        return Throttled(f"AWS limits the rate of calls in {region}. Try again later.")
    if code.startswith("Insufficient") or code in _ZONE_LACKS:
        return NoCapacity(text, scope="zone")
    if code.endswith("LimitExceeded") or code in _QUOTAS:
        return QuotaExceeded(f"{text} Ask for more under Service Quotas in {region}.")
    if code in _EXPIRED:
        return LoginExpired(f"AWS's credentials have expired: {text} {FIX}", scope="provider")
    if code in _UNKNOWN_KEYS:
        return AccessDenied(f"AWS refuses the credentials: {text} {FIX}", scope="provider")
    if code in ("AuthFailure", "OptInRequired"):  # also the answer of a region that is not enabled
        return AccessDenied(f"AWS refuses the credentials in {region}: {text} {FIX} Or enable that region.")
    if code in ("UnauthorizedOperation", "AccessDenied"):  # a policy may forbid some regions only
        return AccessDenied(f"{text} Have ec2:{action} allowed in {region}.")
    if status >= 500:
        return Unreachable(f"AWS failed in {region}: {text} Try again later.")
    return InvalidRequest(f"AWS refuses {action}: {text}")
