"""Reads what a request is for, from its path and host. Nothing else of either is passed on."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple
from urllib.parse import quote

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_PATH = re.compile(
    rf"(?:/(?P<kind>submissions|endpoints)/(?P<own>{_NAME}))?"
    r"(?:(?P<health>/|/health)?"
    r"|(?:/openai)?/v1/(?P<route>chat/completions|completions|responses)"
    r"|(?:/openai)?/v1/(?P<votes>feedback|battles)"
    rf"|(?:/openai)?/v1/(?P<models>models)(?:/(?P<shown>{_NAME}))?"
    rf"|/v1/models/(?P<named>{_NAME}):(?P<verb>predict|stream|score|rank))"
)
_CHAT = "/openai/v1/chat/completions"
_SERVICE_HOST = re.compile(r"([a-z0-9-]+)-endpoint(?:[.:].*)?")


class Address(NamedTuple):
    action: Literal["health", "models", "call", "feedback", "battle"]
    own: tuple[str, str] | None
    """At one model's own address: `endpoints` or `submissions`, and its name."""
    named: str | None = None
    """The model that the path names."""
    upstream: str = ""
    """The path at a predictor."""


def read_address(path: str, host: str, endpoint_hosts: Mapping[str, str]) -> Address | None:
    if not (found := _PATH.fullmatch(path)):
        return None
    service = _SERVICE_HOST.fullmatch(host := host.lower())
    endpoint = endpoint_hosts.get(host.removesuffix(":80")) or (service and service[1])
    own = (found["kind"], found["own"]) if found["own"] else ("endpoints", endpoint) if endpoint else None
    if found["route"]:
        return Address("call", own, upstream=f"/openai/v1/{found['route']}")
    if found["votes"]:
        return Address("feedback" if found["votes"] == "feedback" else "battle", None, upstream=_CHAT)
    if found["verb"]:
        return Address("call", own, found["named"], f"/v1/models/{quote(found['named'])}:{found['verb']}")
    return Address("models", own, found["shown"]) if found["models"] else Address("health", own)
