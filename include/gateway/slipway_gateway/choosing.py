"""Which submission and which replica a request goes to. Rendezvous hashing keeps both stable as choices change."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

_SAME_PROMPT_CHARS = 512
_OVERLOAD = 1.25


def conversation_of(body: Mapping[str, Any]) -> bytes:
    """What all of a conversation's turns share: everything up to the user's first message."""
    given = body.get("messages") or body.get("input") or body.get("prompt") or body.get("instances") or body.get("text")
    if isinstance(given, list) and given and "instances" in body:
        given = given[0]
    if isinstance(given, dict):
        history = given.get("chat_history")
        given = [given | {"chat_history": history[:1] if isinstance(history, list) else None}]
    elif isinstance(given, str):
        given = [{"role": "user", "content": given}] if "input" in body else [given[:_SAME_PROMPT_CHARS]]
    start = [body.get("instructions")]
    for each in given[:_SAME_PROMPT_CHARS] if isinstance(given, list) else ():
        start.append([each["role"], each.get("content")] if isinstance(each, dict) and "role" in each else each)
        if isinstance(each, dict) and each.get("role") == "user":
            break
    return hashlib.blake2b(to_json(start), digest_size=16).digest()


def user_of(body: Mapping[str, Any]) -> bytes | None:
    user = body.get("safety_identifier") or body.get("user")
    return hashlib.blake2b(to_json(user), digest_size=16).digest() if user else None


def by_weight(weights: Mapping[str, int], affinity: bytes) -> list[str]:
    """Each comes first for its share of all affinities. The others follow, for when it fails."""
    return sorted(weights, key=lambda name: -math.log(_uniform(affinity, name)) / weights[name])


def by_load(replicas: Sequence[str], affinity: bytes, open_at: Mapping[str, int], concurrency: int) -> list[str]:
    """The conversation's own replica first, where its prefix is cached, unless that is overloaded."""
    if len(replicas) < 2:
        return list(replicas)
    most = _OVERLOAD * sum(open_at.get(each, 0) for each in replicas) / len(replicas) + max(concurrency, 2)
    return sorted(replicas, key=lambda each: (open_at.get(each, 0) >= most, _uniform(affinity, each)))


def _uniform(affinity: bytes, name: str) -> float:
    """Between 0 and 1, and neither."""
    return (int.from_bytes(hashlib.blake2b(affinity + name.encode(), digest_size=6).digest()) + 0.5) / 2**48
