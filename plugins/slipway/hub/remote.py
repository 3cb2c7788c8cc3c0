"""A repo on the Hub.

This speaks the Hub's HTTP API itself: `huggingface_hub` lists without a timeout, and has no ranged reads that resume.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import quote

import httpx

from slipway import __version__
from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import Repo, RepoFile

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_PAGES = 20
_LONGEST_WAIT_S = 60


class _TryAgainError(Exception):
    def __init__(self, reason: str, after_s: float = 0) -> None:
        super().__init__(reason)
        self.after_s = after_s


class HubRepo(Repo):
    def __init__(self, name: str, revision: str, *, endpoint: str, token: str | None = None, tries: int = 3) -> None:
        """`tries` counts failures in a row that brought no bytes."""
        self.name = name
        self._endpoint = endpoint.rstrip("/")
        self._tries = tries
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}
        self._redirects: dict[str, str] = {}
        self._http = httpx.Client(
            timeout=httpx.Timeout(30, connect=10),
            follow_redirects=True,
            headers={"User-Agent": f"slipway/{__version__}"},
        )
        try:
            self.commit = self._resolve(revision)
            self.files = dict(self._list())
        except (ValueError, KeyError, TypeError) as error:
            self.close()
            raise self._unavailable(f"its answer was not the Hub's ({type(error).__name__})") from error
        except SlipwayError:
            self.close()
            raise

    def close(self) -> None:
        self._http.close()

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        filled = 0

        def fetch_the_rest() -> None:
            nonlocal filled
            for chunk in self._range(name, start + filled, start + len(buffer)):
                if len(chunk) > len(buffer) - filled:
                    raise self._unavailable(f"it sent more of {name} than was asked for")
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
            if filled < len(buffer):
                raise _TryAgainError(f"{name} ended early")

        self._persist(fetch_the_rest, progress=lambda: filled)

    def _range(self, name: str, start: int, end: int) -> Iterator[bytes]:
        origin = f"{self._endpoint}/{self.name}/resolve/{self.commit}/{quote(name)}"
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        # Going straight to the CDN's signed address spares the Hub's rate limit. The token is not for that host.
        known = self._redirects.get(name)
        with self._http.stream("GET", known or origin, headers=headers | ({} if known else self._authorization)) as got:
            if known and got.is_error:
                self._redirects.pop(name, None)
                raise _TryAgainError(f"the CDN answered {got.status_code}")
            if got.status_code in (401, 403):
                raise self._gated()
            if got.status_code == 404:
                raise self.damaged(name, "is listed, but the Hub does not have it")
            self._check(got)
            if got.status_code != 206 and (start, end) != (0, self.files[name].size):
                raise self._unavailable("it does not serve ranges of files")
            if got.history and got.url.netloc != httpx.URL(origin).netloc:
                self._redirects[name] = str(got.url)
            yield from got.iter_bytes()

    def _resolve(self, revision: str) -> str:
        answer = self._get(f"{self._endpoint}/api/models/{self.name}/revision/{quote(revision, safe='')}")
        if answer.headers.get("X-Error-Code") == "GatedRepo":
            raise self._gated()
        # The Hub does not tell a missing repo from a private one, and mirrors pick any of these.
        if answer.status_code in (401, 403, 404):
            what = self.name if revision == "main" else f"{self.name} at revision {revision}"
            raise SlipwayError(
                Code.REPO_NOT_FOUND,
                f"The Hub has no {what}, or it is private.",
                "Check the spelling. If it is private, give the platform's Hub account the right to read it.",
            )
        self._check(answer)
        commit: str = answer.json()["sha"]
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise ValueError(commit)
        return commit

    def _list(self) -> Iterator[tuple[str, RepoFile]]:
        url = f"{self._endpoint}/api/models/{self.name}/tree/{self.commit}"
        for _ in range(_MOST_PAGES):
            page = self._get(url)
            if page.status_code in (401, 403):
                raise self._gated()
            self._check(page)
            for entry in page.json():
                if entry["type"] == "file":
                    digest = (entry.get("lfs") or {}).get("oid", "")
                    # A gated repo's listing has stars for digests.
                    yield entry["path"], RepoFile(entry["size"], digest if digest.isalnum() else None)
            if "next" not in page.links:
                return
            url = str(httpx.URL(url).copy_with(query=httpx.URL(page.links["next"]["url"]).query))
        message = f"{self.name} has more than {_MOST_PAGES} pages of files at its top level."
        raise SlipwayError(Code.TOO_LARGE, message, "Upload the model to a repo of its own.")

    def _get(self, url: str) -> httpx.Response:
        def attempt() -> httpx.Response:
            answer = self._http.get(url, headers=self._authorization)
            if answer.status_code not in (401, 403, 404):
                self._check(answer)
            return answer

        return self._persist(attempt)

    def _check(self, answer: httpx.Response) -> None:
        if answer.status_code in (408, 429) or answer.is_server_error:
            after = answer.headers.get("Retry-After", "")
            raise _TryAgainError(f"it answered {answer.status_code}", int(after) if after.isdecimal() else 0)
        if not answer.is_success:
            raise self._unavailable(f"it answered {answer.status_code}")

    def _persist(self, attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
        failures = 0
        while True:
            before = progress()
            try:
                return attempt()
            except (_TryAgainError, httpx.RequestError) as error:
                if progress() > before:
                    failures = 0
                    continue
                failures += 1
                reason = str(error) or type(error).__name__
                if failures >= self._tries:
                    raise self._unavailable(reason) from error
                wait = min(max(0.25 * 2**failures, getattr(error, "after_s", 0)), _LONGEST_WAIT_S)
                log.warning("Reading %s from the Hub failed (%s); trying again in %.1f s", self.name, reason, wait)
                time.sleep(wait)

    def _gated(self) -> SlipwayError:
        return SlipwayError(
            Code.REPO_GATED,
            f"{self.name} is gated: the Hub lists it, but refuses its files.",
            "Have the platform's Hub account granted access, or submit a copy that is not gated.",
        )

    def _unavailable(self, reason: str) -> SlipwayError:
        message = f"Could not read {self.name} from the Hub: {reason}."
        return SlipwayError(
            Code.HUB_UNAVAILABLE, message, "Retry when the Hub is back. The submission is not at fault."
        )
