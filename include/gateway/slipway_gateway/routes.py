"""Answers each request: checks its key and its limits, and has it forwarded."""

import asyncio
import hmac
import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import prometheus_client as prometheus
from aiohttp import web
from pydantic_core import from_json

from slipway.chat.protocol import MAX_REQUEST_BYTES
from slipway.serving.access import TOKEN, service_token
from slipway.serving.routing import Grant, Route, RoutingTable
from slipway.settings import Settings
from slipway_gateway import peers
from slipway_gateway.addresses import Address, read_address
from slipway_gateway.admitting import admit, admit_to_arena, grant_of, own_call, require_key
from slipway_gateway.choosing import conversation_of, user_of
from slipway_gateway.forwarding import Call, Forwarding
from slipway_gateway.listing import describe_models
from slipway_gateway.metrics import Metrics
from slipway_gateway.pods import Pods
from slipway_gateway.refusals import RefusalError
from slipway_gateway.tables import Tables
from slipway_gateway.voting import Voting

log = logging.getLogger(__name__)

_Found = TypeVar("_Found")
_UPLOAD_S = 30


class Routes:
    def __init__(
        self,
        tables: Tables,
        pods: Pods,
        others: peers.Peers,
        forwarding: Forwarding,
        voting: Voting,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._tables, self._pods, self._peers, self._forwarding = tables, pods, others, forwarding
        self._voting, self._metrics, self._settings = voting, metrics, settings
        self._open = Counter[int]()
        """By key. All callers without one count as 0."""
        metrics.open.set_function(lambda: self._open.total())
        self.is_draining = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._answer(request)
        except RefusalError as refusal:
            response = refusal.response(request.path)
        except Exception as error:  # Its message could quote the request.
            log.error("Unexpected %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            response = RefusalError(500, "The gateway failed. Try again.").response(request.path)
        if request.method == "POST" and request.path != peers.PATH:
            self._metrics.requests.labels(response.status).inc()
        if self.is_draining:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/metrics":
            headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
            return web.Response(body=prometheus.generate_latest(self._metrics.registry), headers=headers)
        if not (self._tables.is_loaded and self._pods.is_loaded):
            raise RefusalError(503, "The gateway has yet to read the ledger and the cluster.", None, 1)
        if request.path == peers.PATH:
            return await self._peers.hear(request)
        address = self._address(request)
        if request.method != (method := "GET" if address.action in ("health", "models") else "POST"):
            raise RefusalError(405, f"Use {method} for this address.")
        if address.action == "health":
            sent, token = request.headers.get(TOKEN, ""), service_token(self._tables.current.secret, "")
            same_ledger = {"same_ledger": hmac.compare_digest(sent.encode(errors="replace"), token.encode())}
            return web.json_response({"status": "alive"} | (same_ledger if sent else {}))
        if address.action == "models":
            describe = partial(describe_models, aliases=self._settings.model_aliases)
            return web.json_response(await self._decide(request, describe))
        if address.action == "call":
            return await self._call(request)
        with self._place_for(grant := await self._decide(request, lambda _, grant, __: require_key(grant))):
            raw = await _read_body(request)
            if address.action == "feedback":
                return await self._voting.take_feedback(grant, raw)
            return await self._battle(request, grant, address, raw)

    async def _battle(self, request: web.BaseRequest, grant: Grant, address: Address, raw: bytes) -> web.Response:
        body, fault = _parsed(raw)
        if not isinstance(name := body.get("model"), str):
            raise RefusalError(400, fault or "model: Name an arena.")

        def decide(table: RoutingTable, grant: Grant | None, _: Address) -> tuple[Route, list[str]]:
            return (arena := admit_to_arena(table, grant, name)).route, self._voting.pair_for(arena, body)

        route, pair = await self._decide(request, decide)
        await self._peers.admit(grant)
        call = Call(request, grant, route, address.upstream, raw, conversation_of(body), None, time.monotonic())
        return await self._voting.battle(call, grant, pair)

    async def _call(self, request: web.BaseRequest) -> web.StreamResponse:
        with self._place_for(grant_of(self._tables.current, request.headers.get("Authorization", ""))):
            call = await self._read_call(request)
        with self._place_for(call.grant):  # A key that is new may only now be known.
            return await self._forwarding.forward(call)

    @contextmanager
    def _place_for(self, grant: Grant | None) -> Iterator[None]:
        key, most = grant.id if grant else 0, self._settings.gateway_max_open
        if 2 * self._open[key] >= most or self._open.total() >= most:
            raise RefusalError(429, "Too many requests are open. Try again shortly.", "rate_limit_exceeded", 1)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1

    async def _read_call(self, request: web.BaseRequest) -> Call:
        raw = await _read_body(request)
        body, fault = _parsed(raw)

        def decide(table: RoutingTable, grant: Grant | None, address: Address) -> Call:
            named = address.named or body.get("model")
            if grant and not (address.own or isinstance(named, str)):
                raise RefusalError(400, fault or "model: Name an endpoint or a submission. GET /v1/models lists them.")
            route = own_call(table, address, request.headers.get(TOKEN)) or admit(table, grant, address, str(named))
            return Call(
                request, grant, route, address.upstream, raw, conversation_of(body), user_of(body), time.monotonic()
            )

        call = await self._decide(request, decide)
        if call.grant:
            await self._peers.admit(call.grant)
        return call

    async def _decide(
        self, request: web.BaseRequest, decide: Callable[[RoutingTable, Grant | None, Address], _Found]
    ) -> _Found:
        def by_current_table() -> _Found:
            table = self._tables.current
            return decide(table, grant_of(table, request.headers.get("Authorization", "")), self._address(request))

        try:
            return by_current_table()
        except RefusalError:
            await self._tables.refresh()
            return by_current_table()

    def _address(self, request: web.BaseRequest) -> Address:
        if address := read_address(request.path, request.headers.get("Host", ""), self._tables.current.hosts):
            return address
        raise RefusalError(404, "There is nothing at this address. OpenAI's API is under /v1, and stores no responses.")


async def _read_body(request: web.BaseRequest) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_S):
            while max(len(body), request.content_length or 0) <= MAX_REQUEST_BYTES:
                if not (chunk := await request.content.readany()):
                    return bytes(body)
                body += chunk
    except TimeoutError:
        raise RefusalError(408, f"The body did not arrive within {_UPLOAD_S} s. Send it again.") from None
    raise RefusalError(413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send less of the history.")


def _parsed(raw: bytes) -> tuple[dict[str, Any], str | None]:
    """Or what is wrong with it. Where the address names the model, its predictor says that."""
    try:
        body = from_json(raw)
    except ValueError as error:
        return {}, f"The body: Invalid JSON: {error}."
    return (body, None) if isinstance(body, dict) else ({}, "The body must be a JSON object.")
