"""A local Hub that serves folders. Like the real one it signs CDN addresses and limits its rate. It can misbehave."""

import hashlib
import math
import re
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.support.serving import serving

TOKEN = "the-platform-s-token"
_PAGE = 4
_CHUNK = 256 * 1024


@cache
def _sha256(path, _modified):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _new_commit():
    return hashlib.sha1(uuid.uuid4().bytes).hexdigest()


@dataclass
class Published:
    name: str
    folder: Path
    commit: str = field(default_factory=_new_commit)
    gated: bool = False
    private: bool = False
    readers: tuple[str, ...] = (TOKEN,)
    """The tokens that can read it if it is private."""
    statuses: list[int] = field(default_factory=list)
    """Answered, one to a request, before anything else."""
    drops: int = 0
    """This many large reads break off halfway."""
    flip_byte: int | None = None
    bytes_per_s: float | None = None
    hold_from: int | None = None
    """A large read of weights waits at this offset, until it is None again."""
    held: threading.Event = field(default_factory=threading.Event)
    reads: list[tuple[str, int, int]] = field(default_factory=list)
    free_at: float = 0
    resolves: Counter = field(default_factory=Counter)
    """By file, refused ones included."""
    rate_limit: tuple[int, float] = (3000, 300)
    """So many resolves in so many seconds."""
    window: list[float] = field(default_factory=list)
    address_lifetime_s: float = 3600
    cdn_status: int | None = None
    """What the CDN answers instead of the file."""
    on_cdn: bool = True
    """False for a mirror, which serves weights itself."""
    by_branch_only: tuple[str, ...] = ()
    """The routes of the API at which a mirror knows no commit."""
    pushed_when_listed: bool = False

    @property
    def bytes_read(self):
        return sum(length for _, _, length in self.reads)


class LocalHub:
    def __enter__(self):
        self.repos, self.cdn_headers, self.signed = {}, [], {}
        self.accounts = {TOKEN: "platform"}
        self._lock, self._stack = threading.Lock(), ExitStack()
        self.url = self._stack.enter_context(serving(self._answer))
        self._cdn = self._stack.enter_context(serving(self._answer_as_cdn))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def publish(self, folder, name=None, **behaviour):
        name = name or f"acme/chat-{uuid.uuid4().hex[:6]}"
        self.repos[name] = repo = Published(name, Path(folder), **behaviour)
        return repo

    def token_for(self, account):
        self.accounts[token := f"hf_{uuid.uuid4().hex}"] = account
        return token

    def expire_addresses(self, repo):
        self.signed |= {key: (*signed[:3], 0) for key, signed in self.signed.items() if signed[0] is repo}

    def _answer(self, exchange):
        url = urlsplit(exchange.path)
        token = exchange.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and token not in self.accounts:
            return exchange.reply(401, None, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if url.path == "/api/whoami-v2":
            return exchange.reply(200, {"name": self.accounts[token]}) if token else exchange.reply(401)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        repo = found and self.repos.get(found[1])
        if not repo or (repo.private and token not in repo.readers):
            return exchange.reply(401, {"error": "Invalid username or password."})
        _, route, revision, name = found.groups()
        if repo.statuses:
            return exchange.reply(repo.statuses.pop(0))
        if revision != "main" and (revision != repo.commit or route in repo.by_branch_only):
            return exchange.reply(404, {"error": "Revision not found"})
        if route == "revision":
            return exchange.reply(200, {"sha": repo.commit})
        if route == "tree":
            if repo.pushed_when_listed:
                repo.commit = _new_commit()
            return self._list(exchange, repo, url)
        if repo.gated:
            return exchange.reply(403, {"error": "Access is restricted"})
        if wait_s := self._count_resolve(repo, name := unquote(name)):
            return exchange.reply(429, None, {"RateLimit": f'"resolvers";r=0;t={wait_s}'})
        if repo.on_cdn and name.endswith((".safetensors", ".bin")):
            signature = f"/{uuid.uuid4().hex}"
            self.signed[signature] = repo, name, exchange.headers["Range"], time.monotonic() + repo.address_lifetime_s
            return exchange.reply(302, None, {"Location": self._cdn + signature})
        return self._send(exchange, repo, name)

    def _count_resolve(self, repo, name):
        """The seconds to wait, if it is over the limit."""
        (most, window_s), now = repo.rate_limit, time.monotonic()
        with self._lock:
            repo.resolves[name] += 1
            if repo.window and now >= repo.window[0] + window_s:
                repo.window.clear()
            repo.window.append(now)
            return math.ceil(repo.window[0] + window_s - now) if len(repo.window) > most else 0

    def _answer_as_cdn(self, exchange):
        self.cdn_headers.append(exchange.headers)
        repo, name, signed_range, expiry = self.signed[exchange.path]
        if repo.cdn_status:
            return exchange.reply(repo.cdn_status)
        if signed_range not in (None, exchange.headers["Range"]) or time.monotonic() > expiry:
            return exchange.reply(403, "AccessDenied")
        return self._send(exchange, repo, name)

    def _list(self, exchange, repo, url):
        entries = []
        for path in sorted(repo.folder.iterdir()):
            entry = {"type": "file" if path.is_file() else "directory", "path": path.name, "size": path.stat().st_size}
            if path.suffix in (".safetensors", ".bin"):
                entry["lfs"] = {"oid": _sha256(path, path.stat().st_mtime_ns), "size": entry["size"]}
            entries.append(entry)
        start = int(url.query.removeprefix("cursor=") or 0)
        more = {"Link": f'<{self.url}{url.path}?cursor={start + _PAGE}>; rel="next"'}
        exchange.reply(200, entries[start : start + _PAGE], more if start + _PAGE < len(entries) else None)

    def _send(self, exchange, repo, name):
        asked = exchange.headers["Range"]
        first, last = map(int, re.findall(r"\d+", asked)) if asked else (0, (repo.folder / name).stat().st_size - 1)
        length = last + 1 - first
        is_bulk = length > 128 * 1024 and name.endswith((".safetensors", ".bin"))
        with self._lock:
            repo.reads.append((name, first, length))
            if breaks := is_bulk and repo.drops > 0:
                repo.drops -= 1
        exchange.begin(206 if asked else 200, length)
        with (repo.folder / name).open("rb") as file:
            file.seek(first)
            while (position := file.tell()) < (end := first + (length // 2 if breaks else length)):
                chunk = bytearray(file.read(min(_CHUNK, end - position)))
                while is_bulk and repo.hold_from is not None and position >= repo.hold_from:
                    repo.held.set()
                    time.sleep(0.05)
                if is_bulk and repo.flip_byte is not None and 0 <= repo.flip_byte - position < len(chunk):
                    chunk[repo.flip_byte - position] ^= 1
                self._throttle(repo, len(chunk))
                exchange.wfile.write(chunk)
        if breaks:
            exchange.hang_up()

    def _throttle(self, repo, count):
        """One link for all connections. Time in which nobody reads is lost, but for a socket buffer's worth."""
        if repo.bytes_per_s:
            with self._lock:
                repo.free_at = due = max(repo.free_at, time.monotonic() - 0.02) + count / repo.bytes_per_s
            time.sleep(max(0, due - time.monotonic()))
