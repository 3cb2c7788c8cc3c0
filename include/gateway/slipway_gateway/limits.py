"""Holds keys to their limits. The gateway's pods tell each other what was spent, and which services are in use."""

import asyncio
import hmac
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import aiohttp
from aiohttp import web

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.serving.access import TOKEN, derived
from slipway.serving.routing import Grant
from slipway_gateway.pods import Pods
from slipway_gateway.refusals import no_key
from slipway_gateway.routing_table import RoutingCache
from slipway_gateway.sleep import Demand

WINDOW_S = 60
Window = dict[int, list[int]]
"""Requests and tokens, by the second."""
PATH = "/peers/spent"
_EVERY_S, _PATIENCE_S = 0.01, 0.5


class Limits:
    def __init__(self) -> None:
        self.process = uuid.uuid4().hex
        self._spent: defaultdict[int, dict[str, Window]] = defaultdict(dict)
        """By key, and then by the process that admitted it."""
        self.unsent_counts = Counter[int]()
        """By key, the requests that the other pods have yet to be told of."""
        self.changed: set[int] = set()

    def wait_s(self, grant: Grant, now: float, other_pods: int = 0) -> int:
        """How long until the key may send again, or 0.

        Each of `other_pods` is assumed to have as many unsent counts as this one.
        """
        seconds = sorted(item for window in self._windows(grant.id, now).values() for item in window.items())
        unknown = other_pods * min(self.unsent_counts[grant.id], sum(spent[0] for _, spent in seconds))
        waits = [0]
        for place, (limit, extra) in enumerate(((grant.requests_per_minute, unknown), (grant.tokens_per_minute, 0))):
            left = sum(spent[place] for _, spent in seconds) + extra
            for second, spent in seconds if limit else ():
                if left >= (limit or 0):
                    waits.append(second + WINDOW_S + 1 - int(now))
                left -= spent[place]
        return max(waits)

    def headers(self, grant: Grant, now: float) -> dict[str, str]:
        """OpenAI's, for each limit that the key has. A limit resets when all that was spent has left the window."""
        windows, headers = self._windows(grant.id, now).values(), {}
        for place, (kind, limit) in enumerate(
            (("requests", grant.requests_per_minute), ("tokens", grant.tokens_per_minute))
        ):
            if limit:
                spent = [(second, each[place]) for window in windows for second, each in window.items() if each[place]]
                headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, limit - sum(count for _, count in spent)))
                headers[f"x-ratelimit-reset-{kind}"] = f"{max(spent)[0] + WINDOW_S + 1 - int(now) if spent else 0}s"
        return headers

    def spend(self, grant: Grant, now: float, *, requests: int = 0, tokens: int = 0) -> None:
        if grant.requests_per_minute or grant.tokens_per_minute:
            spent = self._spent[grant.id].setdefault(self.process, {}).setdefault(int(now), [0, 0])
            spent[0], spent[1] = spent[0] + requests, spent[1] + tokens
            self.unsent_counts[grant.id] += requests
            self.changed.add(grant.id)

    def own(self, keys: Iterable[int] | None, now: float) -> dict[int, Window]:
        """Of those keys, or of all."""
        windows = {
            key: self._windows(key, now).get(self.process) for key in list(self._spent if keys is None else keys)
        }
        return {key: window for key, window in windows.items() if window}

    def learn(self, process: str, windows: Mapping[int, Window]) -> None:
        """Counts only grow, so a message that comes late or twice does no harm."""
        for key, window in windows.items():
            known = self._spent[key].setdefault(process, {})
            known |= {second: max(spent, known.get(second, spent)) for second, spent in window.items()}

    def _windows(self, key: int, now: float) -> dict[str, Window]:
        recent = (
            (process, {second: spent for second, spent in window.items() if second >= int(now) - WINDOW_S})
            for process, window in self._spent.pop(key, {}).items()
        )
        if windows := {process: window for process, window in recent if window}:
            self._spent[key] = windows
        return windows


class _Spent(Frozen):
    process: str
    windows: dict[int, Window]
    used: frozenset[str] = frozenset()
    wanted: frozenset[str] = frozenset()


class Peers:
    def __init__(
        self, http: aiohttp.ClientSession, pods: Pods, routing: RoutingCache, limits: Limits, demand: Demand
    ) -> None:
        self._http, self._pods, self._routing, self._limits = http, pods, routing, limits
        self._demand, self._has_admitted = demand, asyncio.Event()

    async def admit(self, grant: Grant) -> None:
        """Counts the request, or raises. Near its limit it waits a moment to hear what the other pods have admitted."""
        deadline = time.monotonic() + _PATIENCE_S
        while self._limits.wait_s(grant, time.time(), len(self._pods.peers)):
            if (wait_s := self._limits.wait_s(grant, time.time())) or time.monotonic() > deadline:
                message = f"This key has reached its limit for the minute. Try again in {wait_s or 1} s."
                raise RefusalError(429, message, openai_code="rate_limit_exceeded", retry_after_s=wait_s or 1)
            await asyncio.sleep(_EVERY_S)
        self._limits.spend(grant, time.time(), requests=1)
        self._has_admitted.set()

    async def hear(self, request: web.BaseRequest) -> web.Response:
        """Answers with what this pod has spent on the same keys."""
        if not hmac.compare_digest(request.headers.get(TOKEN, "").encode(errors="replace"), self._token().encode()):
            raise no_key()
        heard = _Spent.model_validate_json(await request.content.read())
        self._limits.learn(heard.process, heard.windows)
        self._demand.learn(heard.used, heard.wanted)
        return web.json_response(text=self._spent(heard.windows.keys()))

    async def keep_sharing(self) -> None:
        up_to_date: frozenset[str] = frozenset()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_admitted.wait(), 0.2)  # Tokens are spent without that event.
            self._has_admitted.clear()
            peers, sending, changed = self._pods.peers, self._limits.unsent_counts.copy(), self._limits.changed
            self._limits.changed = set()
            used, wanted = self._demand.take_unsent()
            new_peers = peers - up_to_date  # They need the counts of every key.
            if changed or used or new_peers:
                body = self._spent(None if new_peers else changed, used=used, wanted=wanted)
                if all(await asyncio.gather(*(self._tell(peer, body) for peer in peers))):
                    up_to_date = peers
                    self._limits.unsent_counts -= sending
                else:
                    self._limits.changed |= changed
            await asyncio.sleep(_EVERY_S)

    async def _tell(self, peer: str, body: str) -> bool:
        try:
            async with (
                asyncio.timeout(_PATIENCE_S),
                self._http.post(
                    peer + PATH, data=body, headers={TOKEN: self._token()}, raise_for_status=True
                ) as answer,
            ):
                heard = _Spent.model_validate_json(await answer.read())
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return False
        self._limits.learn(heard.process, heard.windows)
        return True

    def _spent(self, keys: Iterable[int] | None, **demand: set[str]) -> str:
        windows = self._limits.own(keys, time.time())
        return _Spent(process=self._limits.process, windows=windows, **demand).model_dump_json()

    def _token(self) -> str:
        return derived(self._routing.current.secret, "the gateway's pods")
