"""HTTP to Airflow: logs in, renews its token, and tries again where that is safe."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx
import tenacity
from httpx_sse import EventSource

from slipway.chat import protocol
from slipway.core.errors import Code, ProblemKind, SlipwayError
from slipway.core.text import shorten

_WAITS_S = (0.25, 0.5, 1, 2)
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)


class ApiError(SlipwayError):
    """Airflow answered, and refused. `kind` says how."""

    def __init__(self, answer: httpx.Response) -> None:
        self.status, self.kind = answer.status_code, ProblemKind.of(answer.status_code)
        try:
            problem = answer.json()
            code, message, remedy = Code(problem["code"]), problem["message"], problem["remedy"]
        except (ValueError, KeyError, TypeError):  # It came from Airflow itself.
            message = f"Airflow answered {self.status} to {answer.request.url.path}: {shorten(answer.text, 300)}."
            code, remedy = Code.INTERNAL_ERROR, "Check that Slipway's DAGs and plugin are installed there."
            if self.is_about_access:
                code, remedy = Code.INVALID_SUBMISSION, "Check the user's password and rights."
        super().__init__(code, message, remedy)

    @property
    def is_about_access(self) -> bool:
        return self.kind in (ProblemKind.LOGIN_EXPIRED, ProblemKind.NOT_ALLOWED)


class Session:
    def __init__(self, url: str, username: str | None, password: str | None, token: str | None) -> None:
        self._http = httpx.Client(base_url=url, timeout=httpx.Timeout(150, connect=10))
        self._login = {"username": username, "password": password} if username and password else None
        self._token = token
        self.username = username if self._login else None

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, *, repeatable: bool = True, **options: Any) -> Any:
        """`repeatable`: doing it twice does no more than doing it once."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(len(_WAITS_S) + 1 if repeatable else 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _WAITS_S)),
            reraise=True,
        )
        return retrying(self._call, method, path, options)

    def events(self, path: str, body: object) -> Iterator[str]:
        """Posts once, and gives the data of each server-sent event as it comes."""
        with closing(self._answer("POST", path, {"json": body}, stream=True)) as answer, self._reaching():
            if not answer.headers.get("Content-Type", "").startswith(protocol.EVENT_STREAM):
                answer.read()
                raise ApiError(answer)
            yield from (event.data for event in EventSource(answer).iter_sse())

    def _call(self, method: str, path: str, options: dict[str, Any]) -> Any:
        return _read(self._answer(method, path, options))

    def _answer(self, method: str, path: str, options: dict[str, Any], *, stream: bool = False) -> httpx.Response:
        if self._token is None:
            self._log_in()
        answer = self._send(method, path, options, stream=stream)
        # An expired token is 401, and one that a restarted server no longer trusts is 403.
        if answer.status_code in (401, 403) and self._login:
            answer.close()
            self._log_in()
            answer = self._send(method, path, options, stream=stream)
        return answer

    def _log_in(self) -> None:
        if self._login:
            self._token = None
            self._token = _read(self._send("POST", "/auth/token", {"json": self._login}))["access_token"]

    def _send(self, method: str, path: str, options: dict[str, Any], *, stream: bool = False) -> httpx.Response:
        headers = {"Accept": "application/json"} | options.get("headers", {})
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        request = self._http.build_request(method, path, **options | {"headers": headers})
        with self._reaching():
            return self._http.send(request, stream=stream)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            message = f"Could not reach Airflow at {self._http.base_url}: {error or type(error).__name__}."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Check the address, and that it is running.") from error


def _may_pass(error: BaseException) -> bool:
    return error.status in _TRANSIENT_STATUSES if isinstance(error, ApiError) else isinstance(error, SlipwayError)


def _read(answer: httpx.Response) -> Any:
    if answer.status_code == 204:
        return None
    # Airflow answers a path that it does not know with its home page.
    if not answer.is_success or "json" not in answer.headers.get("Content-Type", ""):
        raise ApiError(answer)
    return answer.json()
