"""Lets callers move to another pod without losing a request.

The gateway and a Kubernetes Service both take a moment to learn that a pod is stopping.
"""

import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slipway.pod_main import LEAST_DRAIN_S

_QUIET_S, _LONGEST_S = 2, 10


class Draining:
    def __init__(self, app: ASGIApp, clock: Callable[[], float] = time.monotonic) -> None:
        self._app, self._clock = app, clock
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
            if message["type"] == "http.response.start" and self._stopping_since:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        if is_work:
            self._last_request = self._clock()
        await self._app(scope, receive, send_closing)
