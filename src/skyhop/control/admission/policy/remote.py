"""A policy at a URL."""

from __future__ import annotations

import aiohttp
import msgspec

from skyhop.control.admission.policy import MAX_ANSWER_BYTES, TOO_LARGE, TOO_SLOW, PolicyAnswer
from skyhop.net.http import TooLarge, fetch


async def ask(url: str, request: str, limit_s: float) -> PolicyAnswer:
    # The request holds the task's secrets, so it goes to this address alone: no redirect, no proxy.
    try:
        status, body = await fetch(
            "POST",
            url,
            proxy=None,
            max_bytes=MAX_ANSWER_BYTES,
            timeout_s=limit_s,
            json=request,
            allow_redirects=False,
        )
    except TooLarge:
        return PolicyAnswer(refusal=TOO_LARGE)
    except TimeoutError:
        return PolicyAnswer(refusal=TOO_SLOW.format(f"{limit_s:g}"))
    except (aiohttp.ClientError, ValueError) as error:
        # Some of these quote the URL, which may hold a token.
        cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        return PolicyAnswer(refusal=f"could not be reached, so the request is rejected: {cause}")
    if status == 400:
        return PolicyAnswer(refusal=f"rejected the request: {body.decode(errors='replace')}")
    if not 200 <= status < 300:
        return PolicyAnswer(refusal=f"answered with HTTP status {status}, so the request is rejected.")
    try:
        return PolicyAnswer(mutated=msgspec.json.decode(body, type=str))
    except (msgspec.MsgspecError, UnicodeError):
        return PolicyAnswer(refusal="did not answer with a JSON string, so the request is rejected.")
