"""Answers each request: checks its key and its limits, and has it forwarded."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import prometheus_client as prometheus
from aiohttp import web
from pydantic_core import from_json

from slipway.chat.images import without_images
from slipway.core.errors import RefusalError
from slipway.serving.access import REQUEST, SUBMISSION, TOKEN, service_token
from slipway.serving.routing import Grant, RoutingTable
from slipway_gateway.addresses import Address, read_address
from slipway_gateway.auth import admit, admit_before_body, admit_to_arena, describe_models, grant_of, require_key
from slipway_gateway.balancer import conversation_of, user_of
from slipway_gateway.connections import Places
from slipway_gateway.limits import PATH, Limits, Peers
from slipway_gateway.metrics import Metrics
from slipway_gateway.pods import Pods
from slipway_gateway.proxy import CALLER_LEFT, Proxy, ProxyRequest
from slipway_gateway.records import Record, Recorder
from slipway_gateway.refusals import as_response
from slipway_gateway.routing_table import RoutingCache
from slipway_gateway.usage import UsageCounter
from slipway_gateway.votes import Votes

log = logging.getLogger(__name__)

_Found = TypeVar("_Found")


class Routes:
    def __init__(
        self,
        routing: RoutingCache,
        pods: Pods,
        peers: Peers,
        proxy: Proxy,
        votes: Votes,
        metrics: Metrics,
        usage: UsageCounter,
        limits: Limits,
        recorder: Recorder,
    ) -> None:
        self._routing, self._pods, self._peers, self._proxy = routing, pods, peers, proxy
        self._votes, self._metrics, self._usage, self._limits = votes, metrics, usage, limits
        self._places, self._recorder = Places(), recorder
        metrics.open.set_function(lambda: self._places.requests.total)
        self.is_draining = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        record, is_call = Record.of(request), request.method == "POST" and request.path != PATH
        headers = {"x-request-id": record.id}
        try:
            response = await self._answer(request, headers, record)
        except asyncio.CancelledError:
            if is_call:
                self._recorder.add(record, CALLER_LEFT)
            raise
        except RefusalError as refusal:
            response = as_response(refusal, request.path)
        except Exception as error:  # Its message could quote the request.
            log.error("Unexpected %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            response = as_response(RefusalError(500, "The gateway failed. Try again."), request.path)
        if is_call:
            self._metrics.requests.labels(response.status).inc()
            if SUBMISSION in response.headers:  # The answer that is passed on need not be the last try's.
                record.submission_id, record.answer_id = response.headers[SUBMISSION], response.headers[REQUEST]
            self._recorder.add(record, response.status)
        if not response.prepared:
            response.headers.update(headers)
        if self.is_draining:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, headers: dict[str, str], record: Record) -> web.StreamResponse:
        """`headers` are for whatever answer it gets, and are added to here."""
        if request.path == "/metrics":
            kind = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
            return web.Response(body=prometheus.generate_latest(self._metrics.registry), headers=kind)
        if not (self._routing.is_loaded and self._pods.is_loaded):
            raise RefusalError(503, "The gateway has yet to read the ledger and the cluster.")
        if request.path == PATH:
            return await self._peers.hear(request)
        address = self._address(request)
        if request.method != (method := "GET" if address.action in ("health", "models") else "POST"):
            raise RefusalError(405, f"Use {method} for this address.")
        if address.action == "health":
            sent, token = request.headers.get(TOKEN, ""), service_token(self._routing.current.secret, "")
            same_ledger = {"same_ledger": hmac.compare_digest(sent.encode(errors="replace"), token.encode())}
            return web.json_response({"status": "alive"} | (same_ledger if sent else {}))
        if address.action == "models":
            return web.json_response(await self._decide(request, describe_models))
        record.action = address.action
        grant = await self._decide(request, admit_before_body, record)
        with self._places.taking(grant, self._routing.current.config.gateway_max_open) as place:
            raw = await place.read_body(request)
            if address.action == "feedback":
                return await self._votes.take_feedback(require_key(grant), raw)
            if address.action == "battle":
                return await self._votes.battle(*await self._read_battle(request, raw, headers, record))
            return await self._proxy.forward(await self._read_call(request, raw, headers, record))

    async def _read_battle(
        self, request: web.BaseRequest, raw: bytes, headers: dict[str, str], record: Record
    ) -> tuple[ProxyRequest, list[str]]:
        body, fault = _parsed(raw)
        if not isinstance(name := body.get("model"), str):
            raise RefusalError(400, fault or "model: Name an arena.")

        def decide(table: RoutingTable, grant: Grant | None, address: Address) -> tuple[ProxyRequest, list[str]]:
            arena = admit_to_arena(table, grant, name)
            call = ProxyRequest(
                request, grant, arena.route, address.upstream, raw, conversation_of(body), None, headers, record
            )
            return call, self._votes.pair_for(arena, body)

        call, pair = await self._decide(request, decide)
        await self._hold_to_limits(call)
        return call, pair

    async def _read_call(
        self, request: web.BaseRequest, raw: bytes, headers: dict[str, str], record: Record
    ) -> ProxyRequest:
        body, fault = _parsed(raw)
        # Parsed, a body can take many times its size. So only these outlast a wait.
        model, affinities = body.get("model"), (conversation_of(body), user_of(body))
        model = model if isinstance(model, str) else None
        del body

        def decide(table: RoutingTable, grant: Grant | None, address: Address) -> ProxyRequest:
            if grant and not (address.own or address.named) and model is None:
                raise RefusalError(400, fault or "model: Name an endpoint or a submission. GET /v1/models lists them.")
            route = admit(table, grant, address, address.named or model or "")
            return ProxyRequest(request, grant, route, address.upstream, raw, *affinities, headers, record)

        await self._hold_to_limits(call := await self._decide(request, decide))
        return call

    async def _hold_to_limits(self, call: ProxyRequest) -> None:
        call.record.route = call.route
        if call.grant and (call.grant.requests_per_minute or call.grant.tokens_per_minute):
            try:
                await self._peers.admit(call.grant)
            finally:
                call.headers.update(self._limits.headers(call.grant, time.time()))

    async def _decide(
        self,
        request: web.BaseRequest,
        decide: Callable[[RoutingTable, Grant | None, Address], _Found],
        record: Record | None = None,
    ) -> _Found:
        def by_current_table() -> _Found:
            table = self._routing.current
            if grant := grant_of(table, request.headers.get("Authorization", "")):
                self._usage.note_use(grant)
            if record:
                record.grant = grant
            return decide(table, grant, self._address(request))

        try:
            return by_current_table()
        except RefusalError:
            await self._routing.refresh()
            return by_current_table()

    def _address(self, request: web.BaseRequest) -> Address:
        if address := read_address(request.path, request.headers.get("Host", ""), self._routing.current.hosts):
            return address
        raise RefusalError(404, "There is nothing at this address. OpenAI's API is under /v1, and stores no responses.")


def _parsed(raw: bytes) -> tuple[dict[str, Any], str | None]:
    """Or what is wrong with it. Where the address names the model, its predictor says that."""
    try:
        body = from_json(without_images(raw))
    except ValueError as error:
        return {}, f"The body: Invalid JSON: {error}."
    return (body, None) if isinstance(body, dict) else ({}, "The body must be a JSON object.")
