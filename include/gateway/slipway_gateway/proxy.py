"""Passes a call to a replica, and to another if that fails before its first byte."""

import asyncio
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, TypeGuard

import aiohttp
from aiohttp import web

from slipway.chat import protocol
from slipway.core.errors import RefusalError
from slipway.serving.access import ALIAS, CALLER, REQUEST, SUBMISSION, TALLY, TOKEN, Tally, service_token
from slipway.serving.feedback import Origin, checksum
from slipway.serving.routing import Backend, Grant, Route
from slipway_gateway.balancer import Balancer, by_weight
from slipway_gateway.canaries import Canaries, Trial
from slipway_gateway.metrics import Metrics
from slipway_gateway.records import Record
from slipway_gateway.routing_table import RoutingCache
from slipway_gateway.sleep import WaitingRoom
from slipway_gateway.texts import TextKeeper
from slipway_gateway.usage import UsageCounter

CALLER_LEFT = 499
_MOST_TRIES = 3  # A request that crashes a replica must not get to crash them all.
_LONGEST_IN_LINE_S = 900
_NOT_DELIVERED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_BROKEN = (aiohttp.ClientError, TimeoutError)
_TALLY_COMMENT = re.compile(rf"(?<=\n): {TALLY} ([0-9 ]+)\n\n".encode())
_PASSED_BACK = ("Content-Type", "Retry-After")


class ProxyRequest(NamedTuple):
    request: web.BaseRequest
    grant: Grant | None
    route: Route
    path: str
    body: bytes
    conversation: bytes
    user: bytes | None
    """Whoever it is keeps one submission for all their conversations."""
    headers: dict[str, str]
    """For its answer."""
    record: Record
    is_blind: bool = False
    """Nothing in its answer may tell who gave it."""


@dataclass
class _Journey:
    """One call's way through the replicas."""

    call: ProxyRequest
    trial: Trial | None = None
    arrived: float = field(default_factory=time.monotonic)
    failed_at: set[str] = field(default_factory=set)
    """The replicas that got the request, and failed."""


@dataclass
class _Try:
    call: ProxyRequest
    submission_id: str
    replica: str
    headers: dict[str, str]
    trial: Trial | None
    """None unless this is the side of a canary that the conversation belongs to."""
    started: float = field(default_factory=time.monotonic)
    tally: Tally | None = None
    kept: list[bytes] | None = None
    """Its answer so far, if its endpoint wants the text."""

    def keep(self, chunk: bytes) -> None:
        if self.kept is not None:
            self.kept.append(chunk)


def _is_final(answer: web.StreamResponse | None) -> TypeGuard[web.StreamResponse]:
    """Another replica would not answer differently."""
    return answer is not None and answer.status < 500 and answer.status != 429


class Proxy:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        balancer: Balancer,
        routing: RoutingCache,
        usage: UsageCounter,
        canaries: Canaries,
        metrics: Metrics,
        waiting_room: WaitingRoom,
        texts: TextKeeper,
    ) -> None:
        self._http, self._balancer, self._routing, self._usage = http, balancer, routing, usage
        self._canaries, self._metrics, self._waiting_room = canaries, metrics, waiting_room
        self._texts = texts
        self._asking: set[asyncio.Task[None]] = set()

    async def forward(self, call: ProxyRequest) -> web.StreamResponse:
        order = by_weight(call.route.weights, affinity := call.user or call.conversation)
        journey = _Journey(call, trial := self._canaries.begin(call.route, order[0], affinity))
        try:
            if (answer := await self._try_submissions(journey, order)) is None:
                await self._routing.refresh()  # The endpoint may just have moved, and its last submission been ended.
                route = self._routing.current.endpoints.get(call.route.name)
                if route and route.since == call.route.since:
                    order = by_weight(route.at(datetime.now(UTC)).weights, affinity)
                answer = await self._try_submissions(journey, order)
        except asyncio.CancelledError:
            self._canaries.end(trial, unanswered=True)
            raise
        finally:
            self._canaries.end(trial)
        if answer is None:
            message = f"{call.route.name} has no replica that answers, or is still waking. Try again shortly."
            raise RefusalError(503, message, retry_after_s=5)
        return answer

    async def settle(self) -> None:
        """Waits for the tallies of callers who hung up."""
        await asyncio.gather(*self._asking)

    async def _try_submissions(self, journey: _Journey, order: list[str]) -> web.StreamResponse | None:
        """The first answer that is no replica's fault, or else the last. None if nothing was reached."""
        last = refusal = None
        for submission_id in order:
            backend, is_last = self._routing.current.backends.get(submission_id), submission_id == order[-1]
            answer = await self._try_submission(journey, backend, is_last=is_last) if backend else None
            trial = journey.trial if journey.trial and journey.trial.submission_id == submission_id else None
            if not _is_final(answer):
                self._canaries.end(trial, failed=True)
                last = last if answer is None else answer
            elif answer.status >= 400 and trial and trial.blank.is_candidate:
                refusal = answer  # It counts against the candidate only if the incumbent answers it.
            else:
                if refusal is not None and answer.status < 400:
                    self._canaries.end(journey.trial, failed=True)
                return answer
        return last if refusal is None else refusal

    async def _try_submission(self, journey: _Journey, backend: Backend, *, is_last: bool) -> web.StreamResponse | None:
        async with self._waiting_room.awake(backend, journey.arrived) as was_held:
            answer = await self._try_replicas(journey, backend, is_last=is_last)
            if was_held and answer is not None and answer.status == 429:
                async with self._waiting_room.line_for(backend):
                    while (
                        answer is not None
                        and answer.status == 429
                        and time.monotonic() < journey.arrived + _LONGEST_IN_LINE_S
                    ):
                        await asyncio.sleep(0.05)
                        answer = await self._try_replicas(journey, backend, is_last=is_last)
            return answer

    async def _try_replicas(self, journey: _Journey, backend: Backend, *, is_last: bool) -> web.StreamResponse | None:
        call, last = journey.call, None
        trial = journey.trial if journey.trial and journey.trial.submission_id == backend.submission_id else None
        replicas = [
            each for each in self._balancer.in_order(backend, call.conversation) if each not in journey.failed_at
        ]
        for place, replica in enumerate(replicas[:_MOST_TRIES]):
            # The last try is kept for another submission, which the same request may not crash.
            if len(journey.failed_at) >= _MOST_TRIES - (place > 0 and not is_last):
                break
            can_move = not is_last or not all(map(self._balancer.is_frozen, replicas[place + 1 :]))
            if can_move and self._balancer.is_frozen(replica):
                continue
            this = _Try(call, backend.submission_id, replica, self._headers(call, backend, trial), trial)
            answer = await self._try(this, journey.failed_at, can_move=can_move)
            if _is_final(answer):
                return answer
            last = last if answer is None else answer
            self._metrics.retries.inc()
        return last

    def _headers(self, call: ProxyRequest, backend: Backend, trial: Trial | None) -> dict[str, str]:
        secret = self._routing.current.secret
        if call.is_blind or not call.grant:
            answer_id = uuid.uuid4().hex
        else:
            in_canary = (trial.canary, trial.blank.weight, trial.blank.conversation) if trial else (0, 0, 0)
            origin = Origin(int(time.time()), backend.number, checksum(call.route.name), *in_canary)
            answer_id = origin.answer_id(secret, call.grant.id)
        return {
            "Content-Type": "application/json",
            TOKEN: service_token(secret, backend.service),
            SUBMISSION: backend.submission_id,
            ALIAS: call.route.name,
            CALLER: str(call.grant.id if call.grant else 0),
            REQUEST: answer_id,
        } | ({"traceparent": call.record.traceparent} if call.record.traceparent else {})

    async def _try(self, this: _Try, failed_at: set[str], *, can_move: bool) -> web.StreamResponse | None:
        call, url, way_out = this.call, this.replica + this.call.path, asyncio.timeout(None)
        if not call.is_blind:
            call.record.submission_id, call.record.answer_id = this.submission_id, this.headers[REQUEST]
            this.kept = [] if self._texts.wants(call.route, has_key=bool(call.grant)) else None
        self._balancer.begin(this.replica, way_out if can_move else None)
        try:
            async with (
                way_out,
                self._http.post(url, data=this.call.body, headers=this.headers, allow_redirects=False) as upstream,
            ):
                answer = await self._pass_back(this, upstream, way_out)
            if upstream.status >= 500:
                failed_at.add(this.replica)
            return answer
        except _NOT_DELIVERED:
            return None
        except _BROKEN:
            failed_at.add(this.replica)
            return None
        except asyncio.CancelledError:  # The caller hung up. Closing the connection has freed the engine.
            self._charge_later(this)
            raise
        finally:
            self._balancer.end(this.replica, way_out)
            if this.kept and this.tally:
                self._texts.add(call.record, call.route, call.path, call.body, b"".join(this.kept))

    async def _pass_back(
        self, this: _Try, upstream: aiohttp.ClientResponse, way_out: asyncio.Timeout
    ) -> web.StreamResponse | None:
        if upstream.status == 401:  # Another service's pod has the address now.
            return None
        headers = {name: upstream.headers[name] for name in _PASSED_BACK if name in upstream.headers}
        headers |= {SUBMISSION: this.submission_id, REQUEST: this.headers[REQUEST]}
        if upstream.content_type == protocol.EVENT_STREAM:
            if not (first := await upstream.content.readany()):
                raise aiohttp.ServerDisconnectedError
            self._balancer.stop_waiting(this.replica, way_out)
            return await self._relay(this, upstream, first, headers | this.call.headers)
        answer = web.Response(body=(body := await upstream.read()), status=upstream.status, headers=headers)
        if upstream.status == 200:
            this.tally = Tally.read(upstream.headers.get(TALLY, str(Tally())))
            self._count(this, this.tally, time.monotonic(), is_stream=False)
            this.keep(body)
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
        record = this.call.record
        record.first_byte_s = began - record.began
        try:
            await response.prepare(this.call.request)
            while chunk:
                if found := _TALLY_COMMENT.search(tail := tail[-100:] + chunk):
                    this.tally, chunk, tail = Tally.read(found[1]), chunk.replace(found[0], b""), b""
                    self._count(this, this.tally, began, is_stream=True)
                this.keep(chunk)
                await response.write(chunk)
                chunk = await upstream.content.readany()
        except (ConnectionError, *_BROKEN):
            if not ((transport := this.call.request.transport) and not transport.is_closing()):
                upstream.close()
                self._charge_later(this)
                self._canaries.end(this.trial, unanswered=True)
                record.status = record.status or CALLER_LEFT
                return response
            transport.abort()  # An orderly end would pass for a whole answer.
        if this.tally is None:
            self._canaries.end(this.trial, failed=True)
            record.status = 502
        return response

    def _count(self, this: _Try, tally: Tally, first_byte_at: float, *, is_stream: bool) -> None:
        self._charge(this, tally)
        if not this.call.is_blind:  # A battle has its answer only when both sides have theirs.
            this.call.record.status, this.call.record.first_byte_s = 200, first_byte_at - this.call.record.began
        if this.trial:
            self._canaries.answered(this.trial, tally, first_byte_at - this.started, is_stream=is_stream)

    def _charge(self, this: _Try, tally: Tally) -> None:
        self._usage.charge(this.call.grant, this.call.route, tally)
        this.call.record.count(tally)

    def _charge_later(self, this: _Try) -> None:
        if this.tally is None:
            this.call.record.open_tallies += 1
            self._asking.add(task := asyncio.create_task(self._charge_hang_up(this)))
            task.add_done_callback(self._asking.discard)

    async def _charge_hang_up(self, this: _Try) -> None:
        """Only the replica knows how far it had got."""
        tally, url = Tally(), f"{this.replica}/tallies/{this.headers[REQUEST]}"
        with suppress(ValueError, *_BROKEN):
            async with asyncio.timeout(5), self._http.get(url, headers=this.headers, raise_for_status=True) as answer:
                tally = Tally.read(await answer.read())
        self._charge(this, tally)
        this.call.record.open_tallies -= 1
