"""A repo on the Hub.

`huggingface_hub` builds file URLs and reads rate limits. The requests are ours, because that library lists files
without a timeout, waits out rate limits by rules of its own, and has no ranged reads that resume.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from typing import TypeVar
from urllib.parse import quote

import httpx
import tenacity
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from slipway import __version__
from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import REVISION, Repo, RepoFile

log = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_PAGES = 20
_MAX_REDIRECTS = 5
_LONGEST_BACKOFF_S = 60
_RATE_LIMIT_WINDOW_S = 300
_COMMIT = re.compile(r"[0-9a-f]{40}")
_BAD_TOKEN = re.compile(
    r"invalid (credentials|user token)|token\b.{0,100} (expired|revoked|invalidated)", re.IGNORECASE
)


tls_context = cache(httpx.create_ssl_context)
"""Loading the certificates takes as long as several requests, so it is done once."""


class _TryAgainError(Exception):
    """A failure that may pass."""


def _stated_wait_s(headers: httpx.Headers) -> int:
    """The Hub says `RateLimit: "resolvers";r=0;t=42`. Mirrors and CDNs say `Retry-After: 42`."""
    limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    until_reset_s = limit.reset_in_seconds if limit and not limit.remaining else 0
    return min(max(until_reset_s, int(retry_after) if retry_after.isdecimal() else 0), _RATE_LIMIT_WINDOW_S)


class HubRepo(Repo):
    def __init__(
        self, name: str, revision: str, *, endpoint: str, token: str | None = None, is_own: bool = False, tries: int = 3
    ) -> None:
        """`is_own` if the token is the submitter's. `tries` counts failures in a row that brought no bytes."""
        self._is_own = is_own
        self.name = name
        self._endpoint = endpoint.rstrip("/")
        self._tries = tries
        self.use_token(token)
        self._addresses: dict[str, httpx.URL] = {}
        self._locating = threading.Lock()
        self._blocked_until = 0.0
        self._http = httpx.Client(
            timeout=httpx.Timeout(30, connect=10),
            follow_redirects=True,
            verify=tls_context(),
            headers={"User-Agent": f"slipway/{__version__}"},
        )
        try:
            self.commit, self.files = self._pin(revision)
        except (ValueError, KeyError, TypeError) as error:
            self.close()
            raise self._unavailable(f"its answer was not the Hub's ({type(error).__name__})") from error
        except SlipwayError:
            self.close()
            raise

    def use_token(self, token: str | None) -> None:
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}

    def close(self) -> None:
        self._http.close()

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        filled = 0

        def fetch_more() -> None:
            nonlocal filled
            before = filled
            try:
                for chunk in self._range(name, start + filled, start + len(buffer)):
                    if len(chunk) > len(buffer) - filled:
                        raise self._unavailable(f"it sent more of {name} than was asked for")
                    buffer[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            except httpx.RequestError:
                if filled == before:
                    raise
            if filled == before:
                raise _TryAgainError(f"{name} ended early")

        while filled < len(buffer):
            self._with_retries(fetch_more)

    def _range(self, name: str, start: int, end: int) -> Iterator[bytes]:
        is_whole = (start, end) == (0, self.files[name].size)
        # A file that is read in one request needs no lasting address.
        address = self._addresses.get(name) or (self._file_url(name) if is_whole else self._locate(name))
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if self._is_hub(address):  # The token is not for the CDN.
            headers |= self._authorization
        with self._http.stream("GET", address, headers=headers) as answer:
            if not self._is_hub(answer.url) and answer.is_client_error and answer.status_code not in (408, 429):
                self._forget(name, address)  # Its signature has expired, most likely.
                raise _TryAgainError(f"the CDN answered {answer.status_code}")
            self._check_file(name, answer)
            if answer.status_code != 206 and not is_whole:
                raise self._unavailable("it does not serve ranges of files")
            yield from answer.iter_bytes()

    def _locate(self, name: str) -> httpx.URL:
        """An address that serves any range of the file. One request finds it for all threads."""
        with self._locating:
            if name not in self._addresses:
                self._wait_out_rate_limit()
                self._addresses[name] = self._follow_redirects(name)
            return self._addresses[name]

    def _follow_redirects(self, name: str) -> httpx.URL:
        # With a Range, the CDN's address would be signed for that range only, and each block would cost a request
        # against the Hub's rate limit.
        request = self._http.build_request("GET", self._file_url(name), headers=self._authorization)
        for _ in range(_MAX_REDIRECTS):
            with closing(self._http.send(request, stream=True, follow_redirects=False)) as answer:
                if answer.next_request is None:  # A mirror may serve the file itself.
                    self._check_file(name, answer)
                    return request.url
            request = answer.next_request
            if not self._is_hub(request.url):
                return request.url
        raise self._unavailable(f"it redirects {name} in a loop")

    def _forget(self, name: str, address: httpx.URL) -> None:
        with self._locating:
            if self._addresses.get(name) == address:  # Another thread may have renewed it already.
                del self._addresses[name]

    def _file_url(self, name: str) -> httpx.URL:
        return httpx.URL(hf_hub_url(self.name, name, revision=self.commit, endpoint=self._endpoint))

    def _is_hub(self, url: httpx.URL) -> bool:
        return url.netloc == httpx.URL(self._endpoint).netloc

    def _check_token(self, answer: httpx.Response) -> None:
        """Raises if a 401 is about our token. The Hub and its mirrors also answer 401 for a missing repo."""
        if answer.status_code != 401 or not self._authorization:
            return
        whoami = self._http.get(f"{self._endpoint}/api/whoami-v2", headers=self._authorization)
        said = " ".join(f"{each.headers.get('X-Error-Message')} {each.read()!r}" for each in (answer, whoami))
        with self._http.stream("GET", answer.url, follow_redirects=False) as anonymous:
            if not _BAD_TOKEN.search(said) and anonymous.is_error:
                return
        if self._is_own:
            message = f"The Hub refuses your token, so {self.name} cannot be read."
            raise SlipwayError(Code.REPO_NOT_FOUND, message, "Replace it with `slipway hub-token set`.")
        message = f"The Hub refuses the platform's token, so {self.name} cannot be read."
        remedy = "Replace the token, in Airflow's connection and in the pods' Secret. The submission is not at fault."
        raise SlipwayError(Code.HUB_UNAVAILABLE, message, remedy, permanent=True)

    def _check_file(self, name: str, answer: httpx.Response) -> None:
        self._check_token(answer)
        if answer.status_code in (401, 403):
            raise self._gated()
        if answer.status_code == 404:
            raise self.damaged(name, "is listed, but the Hub does not have it")
        self._check(answer)

    def _pin(self, revision: str) -> tuple[str, dict[str, RepoFile]]:
        """The commit and its files.

        Some mirrors serve files by commit, but answer their API only by branch. A branch then stands in for the commit,
        provided that it is at that commit both before and after it is listed.
        """
        branch = "main" if _COMMIT.fullmatch(revision) else revision
        commit = self._resolve(revision)
        if commit is None and revision != branch and self._resolve(branch) == revision:
            commit = revision
        if commit is None:
            raise self._not_found(revision, repo_exists=revision != "main" and self._resolve("main") is not None)
        if (files := self._list(commit)) is None:
            files = self._list(branch)
            if files is None or self._resolve(branch) != commit:
                raise self._unavailable(f"it does not list the files of commit {commit}")
        return commit, files

    def _resolve(self, revision: str) -> str | None:
        answer = self._get(self._api_url("revision", revision))
        if answer.headers.get("X-Error-Code") == "GatedRepo":
            raise self._gated()
        # The Hub does not tell a missing repo from a private one, and mirrors pick any of these.
        if answer.status_code in (401, 403, 404):
            return None
        commit: str = answer.json()["sha"]
        if not _COMMIT.fullmatch(commit):
            raise ValueError(commit)
        return commit

    def _list(self, revision: str) -> dict[str, RepoFile] | None:
        url, files, folders = self._api_url("tree", revision), {}, list[str]()
        self.folders = folders
        for _ in range(_MAX_PAGES):
            page = self._get(url)
            if page.status_code in (401, 403):
                raise self._gated()
            if page.status_code == 404:
                return None
            for entry in page.json():
                if entry["type"] == "file":
                    digest = (entry.get("lfs") or {}).get("oid", "")
                    # A gated repo's listing has stars for digests.
                    files[entry["path"]] = RepoFile(entry["size"], digest if digest.isalnum() else None)
                else:
                    folders.append(entry["path"])
            if "next" not in page.links:
                return files
            url = str(httpx.URL(url).copy_with(query=httpx.URL(page.links["next"]["url"]).query))
        message = f"{self.name} has more than {_MAX_PAGES} pages of files at its top level."
        raise SlipwayError(Code.TOO_LARGE, message, "Upload the model to a repo of its own.")

    def _api_url(self, route: str, revision: str) -> str:
        return f"{self._endpoint}/api/models/{self.name}/{route}/{quote(revision, safe='')}"

    def _get(self, url: str) -> httpx.Response:
        def attempt() -> httpx.Response:
            answer = self._http.get(url, headers=self._authorization)
            self._check_token(answer)
            if answer.status_code not in (401, 403, 404):
                self._check(answer)
            return answer

        return self._with_retries(attempt)

    def _check(self, answer: httpx.Response) -> None:
        if answer.status_code in (408, 429) or answer.is_server_error:
            self._blocked_until = max(self._blocked_until, time.monotonic() + _stated_wait_s(answer.headers))
            raise _TryAgainError(f"it answered {answer.status_code}")
        if not answer.is_success:
            raise self._unavailable(f"it answered {answer.status_code}")

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        def log_retry(state: tenacity.RetryCallState) -> None:
            cause = state.outcome and state.outcome.exception()
            wait_s = state.upcoming_sleep
            log.warning("Reading %s from the Hub failed (%r); trying again in %.1f s", self.name, cause, wait_s)

        backoff = tenacity.wait_exponential(0.5, max=_LONGEST_BACKOFF_S)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((_TryAgainError, httpx.RequestError)),
            stop=tenacity.stop_after_attempt(self._tries),
            wait=lambda state: max(backoff(state), self._blocked_until - time.monotonic()),
            before_sleep=log_retry,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except (_TryAgainError, httpx.RequestError) as error:
            raise self._unavailable(str(error) or type(error).__name__) from error

    def _wait_out_rate_limit(self) -> None:
        time.sleep(max(0, self._blocked_until - time.monotonic()))

    def _not_found(self, revision: str, *, repo_exists: bool) -> SlipwayError:
        if repo_exists:
            remedy = "Give one of its branches, tags or commits."
            return SlipwayError(Code.REPO_NOT_FOUND, f"{self.name} has no revision {revision}.", remedy, field=REVISION)
        what = self.name if revision == "main" else f"{self.name} at revision {revision}"
        return SlipwayError(
            Code.REPO_NOT_FOUND,
            f"The Hub has no {what}, or it is private.",
            "Check the spelling. If it is private, set a token that can read it, with `slipway hub-token set`.",
        )

    def _gated(self) -> SlipwayError:
        return SlipwayError(
            Code.REPO_GATED,
            f"{self.name} is gated: the Hub lists it, but refuses its files.",
            "Ask for access on the Hub, and set your token with `slipway hub-token set`.",
        )

    def _unavailable(self, reason: str) -> SlipwayError:
        message = f"Could not read {self.name} from the Hub: {reason}."
        return SlipwayError(
            Code.HUB_UNAVAILABLE, message, "Retry when the Hub is back. The submission is not at fault."
        )
