"""Holds keys to their limits across the gateway's pods, and shares which services are in use. It needs no database."""

import asyncio
import hmac
import time
from collections.abc import Iterable
from contextlib import suppress

import aiohttp
from aiohttp import web

from slipway.core.frozen import Frozen
from slipway.serving.access import TOKEN, derived
from slipway.serving.routing import Grant
from slipway_gateway.demand import Demand
from slipway_gateway.limits import Limits, Window
from slipway_gateway.pods import Pods
from slipway_gateway.refusals import RefusalError, no_key
from slipway_gateway.tables import Tables

PATH = "/peers/spent"
_EVERY_S, _PATIENCE_S = 0.01, 0.5


class _Spent(Frozen):
    process: str
    windows: dict[int, Window]
    used: frozenset[str] = frozenset()
    wanted: frozenset[str] = frozenset()


class Peers:
    def __init__(self, http: aiohttp.ClientSession, pods: Pods, tables: Tables, limits: Limits, demand: Demand) -> None:
        self._http, self._pods, self._tables, self._limits = http, pods, tables, limits
        self._demand, self._has_news = demand, asyncio.Event()

    async def admit(self, grant: Grant) -> None:
        """Counts the request, or raises. Near its limit it waits a moment to hear what the other pods have admitted."""
        if not (grant.requests_per_minute or grant.tokens_per_minute):
            return
        deadline = time.monotonic() + _PATIENCE_S
        while self._limits.wait_s(grant, time.time(), len(self._pods.peers)):
            if (wait_s := self._limits.wait_s(grant, time.time())) or time.monotonic() > deadline:
                message = f"This key has reached its limit for the minute. Try again in {wait_s or 1} s."
                raise RefusalError(429, message, "rate_limit_exceeded", wait_s or 1)
            await asyncio.sleep(_EVERY_S)
        self._limits.spend(grant, time.time(), requests=1)
        self._has_news.set()

    async def hear(self, request: web.BaseRequest) -> web.Response:
        """Answers with what this pod has spent on the same keys."""
        if not hmac.compare_digest(request.headers.get(TOKEN, "").encode(errors="replace"), self._token().encode()):
            raise no_key()
        heard = _Spent.model_validate_json(await request.content.read())
        self._limits.learn(heard.process, heard.windows)
        self._demand.learn(heard.used, heard.wanted)
        return web.json_response(text=self._spent(heard.windows.keys()))

    async def keep_sharing(self) -> None:
        told: frozenset[str] = frozenset()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), 0.2)  # Tokens are spent without that event.
            self._has_news.clear()
            peers, unheard, news = self._pods.peers, self._limits.unshared.copy(), self._limits.changed
            self._limits.changed = set()
            used, wanted = self._demand.news()
            if news or used or peers - told:
                body = self._spent(
                    None if peers - told else news, used=used, wanted=wanted
                )  # A new pod has heard nothing yet.
                if all(await asyncio.gather(*(self._tell(peer, body) for peer in peers))):
                    told = peers
                    self._limits.unshared -= unheard
                else:
                    self._limits.changed |= news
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
        return derived(self._tables.current.secret, "the gateway's pods")
