"""Lets callers move to another pod without losing a request.

A Kubernetes Service chooses a pod for each connection, and takes a moment to learn that one is stopping.
"""

import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slipway.pod_main import LEAST_DRAIN_S

_CONNECTION_S = 10
"""A connection that is older than this is closed after its next answer, so that its caller follows a promotion."""
_QUIET_S, _LONGEST_S = 2, 10
_MAX_CONNECTIONS = 10_000


class Draining:
    def __init__(self, app: ASGIApp, clock: Callable[[], float] = time.monotonic) -> None:
        self._app, self._clock = app, clock
        self._opened: dict[object, float] = {}
        self._last_request = float("-inf")
        self._stopping_since: float | None = None

    def begin(self) -> None:
        self._stopping_since = self._stopping_since or self._clock()

    @property
    def is_over(self) -> bool:
        """It was asked to stop, its Service has learned that, and requests have stopped or have had long enough."""
        if self._stopping_since is None:
            return False
        quiet_at = max(self._last_request + _QUIET_S, self._stopping_since + LEAST_DRAIN_S)
        return self._clock() > min(quiet_at, self._stopping_since + _LONGEST_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"  # Probes and scrapes never stop coming.

        async def send_closing(message: Message) -> None:
            if is_work:
                self._last_request = self._clock()
            if message["type"] == "http.response.start" and self._should_close(scope.get("client")):
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        if is_work:
            self._last_request = self._clock()
        await self._app(scope, receive, send_closing)

    def _should_close(self, client: object) -> bool:
        if len(self._opened) > _MAX_CONNECTIONS:  # Nothing says when a caller has closed one.
            self._opened.clear()
        if self._stopping_since or self._clock() - self._opened.setdefault(client, self._clock()) > _CONNECTION_S:
            self._opened.pop(client, None)
            return True
        return False
