"""Which submission and which replica a request goes to.

Rendezvous hashing keeps a conversation in one place. A replica that is much busier than the others, or frozen, is
passed over.
"""

import asyncio
import hashlib
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from pydantic_core import to_json

from slipway.serving.routing import Backend
from slipway_gateway.pods import Pods

log = logging.getLogger(__name__)

_SAME_PROMPT_CHARS = 512
_OVERLOAD = 1.25
_SUSPECT_AFTER_S = 2
"""Once a request has waited this long, its replica's health is asked for."""
_PROBE_S = 5
"""As long as the kubelet waits for it."""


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
    """The conversation's own replica first, where its prefix is cached, unless that is both full and the busier."""
    if len(replicas) < 2:
        return list(replicas)
    most = max(concurrency, _OVERLOAD * sum(open_at.get(each, 0) for each in replicas) / len(replicas) + 2)
    return sorted(replicas, key=lambda each: (open_at.get(each, 0) >= most, _uniform(affinity, each)))


def _uniform(affinity: bytes, name: str) -> float:
    """Between 0 and 1, and neither."""
    return (int.from_bytes(hashlib.blake2b(affinity + name.encode(), digest_size=6).digest()) + 0.5) / 2**48


class Balancer:
    def __init__(self, http: aiohttp.ClientSession, pods: Pods) -> None:
        self._http, self._pods = http, pods
        self._open_at, self._frozen = Counter[str](), set[str]()
        self._waiting: defaultdict[str, dict[asyncio.Timeout, float]] = defaultdict(dict)
        """The requests that could move elsewhere, and since when each has waited for its first byte."""

    def in_order(self, backend: Backend, conversation: bytes) -> list[str]:
        replicas = by_load(self._pods.replicas_of(backend), conversation, self._open_at, backend.concurrency or 1)
        return sorted(replicas, key=self.is_frozen)

    def is_frozen(self, replica: str) -> bool:
        return replica in self._frozen

    def begin(self, replica: str, way_out: asyncio.Timeout | None) -> None:
        """`way_out` is made to expire if the replica freezes before its first byte."""
        self._open_at[replica] += 1
        if way_out:
            self._waiting[replica][way_out] = time.monotonic()

    def stop_waiting(self, replica: str, way_out: asyncio.Timeout) -> None:
        if (waiting := self._waiting.get(replica)) and waiting.pop(way_out, None) and not waiting:
            del self._waiting[replica]

    def end(self, replica: str, way_out: asyncio.Timeout) -> None:
        self.stop_waiting(replica, way_out)
        self._open_at[replica] -= 1
        if not self._open_at[replica]:
            del self._open_at[replica]

    async def keep_watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self._pods.is_loaded and self._pods.config.on_knative:
                continue  # Its one address stands for all replicas, and holds a probe while it wakes.
            late = time.monotonic() - _SUSPECT_AFTER_S
            suspects = {replica for replica, waiting in self._waiting.items() if next(iter(waiting.values())) < late}
            self._frozen &= self._pods.addresses
            await asyncio.gather(*map(self._probe, suspects | self._frozen))

    async def _probe(self, replica: str) -> None:
        """A replica that refuses the connection is not frozen. It may be finishing its last requests."""
        try:
            async with asyncio.timeout(_PROBE_S):
                (await self._http.get(f"{replica}/health")).release()
        except TimeoutError:
            if replica not in self._frozen:
                log.warning("%s does not answer, so its requests move to other replicas", replica)
            self._frozen.add(replica)
            for way_out in self._waiting.pop(replica, {}):
                way_out.reschedule(asyncio.get_running_loop().time())
            return
        except (aiohttp.ClientError, OSError):
            pass
        self._frozen.discard(replica)
