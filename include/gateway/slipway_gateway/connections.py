"""Bounds connections, open requests and their bodies, so that no crowd can use up the pod's files or memory."""

import asyncio
import logging
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from aiohttp import web

from slipway.chat.images import MAX_BODY_BYTES, check_arriving, too_large
from slipway.core.errors import RefusalError
from slipway.serving.routing import Grant

log = logging.getLogger(__name__)
_MOST_CONNECTIONS = 16_384
_SILENT_S = 15
"""A new connection must have sent a request's headers by then."""
_MOST_HEADER_BYTES = 64 * 1024
# aiohttp's own log quotes malformed requests, which may hold a key.
(_NO_LOG := logging.Logger("silent")).disabled = True
_OPTIONS: dict[str, Any] = {
    "access_log": None,
    "logger": _NO_LOG,
    "auto_decompress": False,
    "read_bufsize": 16 * 1024,
    "keepalive_timeout": 620,  # Longer than proxies keep an idle connection, so it is never closed under a request.
}
_MOST_BODY_BYTES = 512 * 1024 * 1024
_FREE_BYTES = 32 * 1024
"""Of each body. So large bodies cannot keep out ordinary ones, even of the same key."""
_UPLOAD_S = 30


class _Connection(web.RequestHandler):
    header_bytes: int | None = 0
    """What has arrived of the next request's headers. None while a body may be arriving."""

    def data_received(self, data: bytes) -> None:
        parsed_before = self._request_count
        super().data_received(data)
        if self._request_count > parsed_before:  # Its handler may begin much later, in a busy pod.
            self.header_bytes = None
        elif self.header_bytes is not None and not self._messages:
            self.header_bytes += len(data)
            if self.header_bytes > _MOST_HEADER_BYTES:
                self.force_close()


class Server(web.Server):
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self._handler, self._count, self._evicted = handler, 0, 0
        self._silent: dict[web.RequestHandler, float] = {}
        self._idle: dict[web.RequestHandler, float] = {}
        """Both have the oldest first."""
        # Each request needs a second file, for its replica.
        self._most = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 32)

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, loop=asyncio.get_running_loop(), **_OPTIONS)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._count += 1
        if self._count > self._most and (unused := self._silent or self._idle):
            del unused[oldest := next(iter(unused))]
            oldest.force_close()
            self._evicted += 1
        self._silent[handler] = time.monotonic()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._count -= 1
        self._forget(handler)

    async def keep_closing_silent(self) -> None:
        while True:
            await asyncio.sleep(1)
            for connection in [each for each, since in self._silent.items() if time.monotonic() > since + _SILENT_S]:
                connection.force_close()
            if self._evicted:
                log.warning("Closed %d unused connections, to stay within %d", self._evicted, self._most)
                self._evicted = 0

    def abort_all(self) -> None:
        for connection in self.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._forget(connection := cast(_Connection, request.protocol))
        connection.header_bytes = None
        response = await self._handler(request)
        if request.content.is_eof():
            connection.header_bytes = 0
        else:  # aiohttp drops the rest of the body for a while, so that the caller gets to read the answer.
            response.force_close()
        if connection.transport:
            self._idle[connection] = time.monotonic()
        return response

    def _forget(self, connection: web.RequestHandler) -> None:
        self._silent.pop(connection, None)
        self._idle.pop(connection, None)


class _Pool:
    """A key may take more only while it holds less than is left. So a few keys cannot take everything."""

    def __init__(self) -> None:
        self.total, self._held = 0, Counter[int]()

    def take(self, key: int, amount: int, most: int) -> None:
        if self._held[key] >= most - self.total:
            raise RefusalError(429, "Too many requests are open. Try again shortly.", openai_code="rate_limit_exceeded")
        self._held[key] += amount
        self.total += amount

    def give_back(self, key: int, amount: int) -> None:
        self._held[key] -= amount
        self.total -= amount


class Place:
    """Of one request. Its body counts until it has been answered, since it is kept for a retry."""

    def __init__(self, key: int, bodies: _Pool) -> None:
        self._key, self._bodies, self.counted_bytes = key, bodies, 0

    async def read_body(self, request: web.BaseRequest) -> bytes:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large()
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_S):
                while chunk := await request.content.readany():
                    if (more := len(body) + len(chunk) - _FREE_BYTES - self.counted_bytes) > 0:
                        self._bodies.take(self._key, more, _MOST_BODY_BYTES)
                        self.counted_bytes += more
                    body += chunk
                    check_arriving(body, len(chunk))
            return bytes(body)
        except TimeoutError:
            raise RefusalError(408, f"The body did not arrive within {_UPLOAD_S} s. Send it again.") from None
        except RuntimeError:  # aiohttp raises this if the caller leaves between two reads.
            if request.transport:
                raise
            raise RefusalError(499, "The client left before it had sent its request.") from None
        finally:
            body.clear()  # An exception's traceback would keep it.


class Places:
    def __init__(self) -> None:
        self.requests, self._bodies = _Pool(), _Pool()

    @contextmanager
    def taking(self, grant: Grant | None, most: int) -> Iterator[Place]:
        """All callers without a key count as one."""
        self.requests.take(key := grant.id if grant else 0, 1, most)
        place = Place(key, self._bodies)
        try:
            yield place
        finally:
            self.requests.give_back(key, 1)
            self._bodies.give_back(key, place.counted_bytes)
