"""Passes a call to a replica, and to another if that fails before its first byte."""

import asyncio
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp import web

from slipway.chat import streams
from slipway.serving.access import ALIAS, CALLER, REQUEST, SUBMISSION, TALLY, TOKEN, Tally, service_token
from slipway.serving.feedback import Origin, checksum
from slipway.serving.routing import Backend, Grant, Route
from slipway_gateway.choosing import by_load, by_weight
from slipway_gateway.counting import Counting
from slipway_gateway.holding import Holding
from slipway_gateway.metrics import Metrics
from slipway_gateway.pods import Pods
from slipway_gateway.refusals import RefusalError
from slipway_gateway.tables import Tables

_MOST_REPLICAS = 3  # A request that crashes a replica must not get to crash them all.
_BROKEN = (aiohttp.ClientError, TimeoutError)
_TALLY_COMMENT = re.compile(rf"(?<=\n): {TALLY} ([0-9 ]+)\n\n".encode())
_PASSED_BACK = ("Content-Type", "Retry-After")


class Call(NamedTuple):
    request: web.BaseRequest
    grant: Grant | None
    route: Route
    path: str
    body: bytes
    conversation: bytes
    user: bytes | None
    """Whoever it is keeps one submission for all their conversations."""
    arrived: float
    is_blind: bool = False
    """Nothing in its answer may tell who gave it."""


@dataclass
class _Try:
    call: Call
    submission_id: str
    replica: str
    headers: dict[str, str]
    started: float
    tally: Tally | None = None


class Forwarding:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        pods: Pods,
        tables: Tables,
        counting: Counting,
        metrics: Metrics,
        holding: Holding,
    ) -> None:
        self._http, self._pods, self._tables, self._counting, self._metrics = http, pods, tables, counting, metrics
        self._holding, self._open_at = holding, Counter[str]()
        self._asking: set[asyncio.Task[None]] = set()

    async def forward(self, call: Call) -> web.StreamResponse:
        if (answer := await self._try_submissions(call)) is None:
            await self._tables.refresh()  # The endpoint may just have moved, and its last submission been ended.
            if route := self._tables.current.endpoints.get(call.route.name):
                call = call._replace(route=route) if route.since == call.route.since else call
            answer = await self._try_submissions(call)
        if answer is None:
            message = f"{call.route.name} has no replica that answers, or is still waking. Try again shortly."
            raise RefusalError(503, message, None, 5)
        return answer

    async def settle(self) -> None:
        """Waits for the tallies of callers who hung up."""
        await asyncio.gather(*self._asking)

    async def _try_submissions(self, call: Call) -> web.StreamResponse | None:
        """The first answer that is no replica's fault, or else the last. None if nothing was reached."""
        last = None
        for submission_id in by_weight(call.route.weights, call.user or call.conversation):
            if backend := self._tables.current.backends.get(submission_id):
                async with self._holding.awake(backend, call.arrived):
                    for each in self._tries(call, backend):
                        answer = await self._try(each)
                        if answer is not None and answer.status < 500 and answer.status != 429:
                            return answer
                        last = last if answer is None else answer
                        self._metrics.retries.inc()
            self._counting.observe(call.route, submission_id, None)
        return last

    def _tries(self, call: Call, backend: Backend) -> Iterator[_Try]:
        headers = {
            "Content-Type": "application/json",
            TOKEN: service_token(self._tables.current.secret, backend.service),
            SUBMISSION: backend.submission_id,
            ALIAS: call.route.name,
            CALLER: str(call.grant.id if call.grant else 0),
        }
        replicas = by_load(self._pods.replicas_of(backend), call.conversation, self._open_at, backend.concurrency or 1)
        for replica in replicas[:_MOST_REPLICAS]:
            yield _Try(
                call,
                backend.submission_id,
                replica,
                headers | {REQUEST: self._answer_id(call, backend)},
                time.monotonic(),
            )

    def _answer_id(self, call: Call, backend: Backend) -> str:
        if call.is_blind or not call.grant:
            return uuid.uuid4().hex
        origin = Origin(int(time.time()), backend.number, checksum(call.route.name), call.route.canary or 0)
        return origin.answer_id(self._tables.current.secret, call.grant.id)

    async def _try(self, this: _Try) -> web.StreamResponse | None:
        self._open_at[this.replica] += 1
        try:
            url, body = this.replica + this.call.path, this.call.body
            async with self._http.post(url, data=body, headers=this.headers, allow_redirects=False) as upstream:
                return await self._pass_back(this, upstream)
        except _BROKEN:
            return None
        except asyncio.CancelledError:  # The caller hung up. Closing the connection has freed the engine.
            self._charge_later(this)
            raise
        finally:
            self._open_at[this.replica] -= 1
            self._open_at += Counter()  # Forgets replicas that have nothing open.

    async def _pass_back(self, this: _Try, upstream: aiohttp.ClientResponse) -> web.StreamResponse | None:
        if upstream.status == 401:  # Another service's pod has the address now.
            return None
        headers = {name: upstream.headers[name] for name in _PASSED_BACK if name in upstream.headers}
        headers |= {SUBMISSION: this.submission_id, REQUEST: this.headers[REQUEST]}
        if upstream.content_type == streams.MEDIA_TYPE:
            first = await upstream.content.readany()
            return await self._relay(this, upstream, first, headers) if first else None
        answer = web.Response(body=await upstream.read(), status=upstream.status, headers=headers)
        if upstream.status == 200:
            self._count(this, Tally.read(upstream.headers.get(TALLY, str(Tally()))), time.monotonic())
        elif upstream.status == 400:  # It counts against a candidate that refuses what its incumbent answers.
            self._counting.observe(this.call.route, this.submission_id, None)
        return answer

    async def _relay(
        self, this: _Try, upstream: aiohttp.ClientResponse, chunk: bytes, headers: dict[str, str]
    ) -> web.StreamResponse:
        """From here on the request cannot be tried again."""
        response, began, tail = (
            web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"}),
            time.monotonic(),
            b"\n",
        )
        try:
            await response.prepare(this.call.request)
            while chunk:
                if found := _TALLY_COMMENT.search(tail := tail[-100:] + chunk):
                    this.tally, chunk, tail = Tally.read(found[1]), chunk.replace(found[0], b""), b""
                    self._count(this, this.tally, began)
                await response.write(chunk)
                chunk = await upstream.content.readany()
        except (ConnectionError, *_BROKEN):
            if not ((transport := this.call.request.transport) and not transport.is_closing()):
                upstream.close()
                self._charge_later(this)
                return response
            transport.abort()  # An orderly end would pass for a whole answer.
        if this.tally is None and TALLY not in upstream.headers:  # A predictor of an earlier version keeps no tally.
            self._count(this, Tally(), began)
        elif this.tally is None:
            self._counting.observe(this.call.route, this.submission_id, None)
        return response

    def _count(self, this: _Try, tally: Tally, first_byte_at: float) -> None:
        self._counting.charge(this.call.grant, this.call.route, tally)
        self._counting.observe(this.call.route, this.submission_id, tally, first_byte_at - this.started)

    def _charge_later(self, this: _Try) -> None:
        if this.tally is None:
            self._asking.add(task := asyncio.create_task(self._charge_hang_up(this)))
            task.add_done_callback(self._asking.discard)

    async def _charge_hang_up(self, this: _Try) -> None:
        """Only the replica knows how far it had got."""
        tally, url = Tally(), f"{this.replica}/tallies/{this.headers[REQUEST]}"
        with suppress(ValueError, *_BROKEN):
            async with asyncio.timeout(5), self._http.get(url, headers=this.headers, raise_for_status=True) as answer:
                tally = Tally.read(await answer.read())
        self._counting.charge(this.call.grant, this.call.route, tally)
