"""Asks the Hub whose a token is."""

from contextlib import suppress

import httpx

from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import tls_context


def account_of(token: str, endpoint: str) -> str | None:
    """None if the Hub refuses it. A mirror may not say, and the name is then empty."""
    url, headers = f"{endpoint.rstrip('/')}/api/whoami-v2", {"Authorization": f"Bearer {token}"}
    with suppress(httpx.HTTPError, ValueError, LookupError):
        answer = httpx.get(url, headers=headers, verify=tls_context(), timeout=10)
        if answer.status_code in (401, 404):
            return None if answer.status_code == 401 else ""
        return str(answer.raise_for_status().json()["name"])
    raise SlipwayError(Code.HUB_UNAVAILABLE, "The Hub did not say whose the token is.", "Try again when it is back.")
