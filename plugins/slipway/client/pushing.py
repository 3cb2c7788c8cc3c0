"""Sends a folder to the platform's S3, in parts that each have a signed address."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import tenacity

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size, shorten
from slipway.hub.repo import FolderRepo, is_folder
from slipway.storage.pushes import (
    MAX_FILE_BYTES,
    PART_BYTES,
    OfferedFile,
    PushRequest,
    PushState,
    SignedPart,
    part_starts,
)
from slipway.submission.intake.repo_names import REPO_FIELDS

OnProgress = Callable[[str, int, int], None]
"""It is given what is being done, the bytes so far, and all of them."""
_AT_ONCE, _CHUNK_BYTES = 8, 1 << 20
_TRAINERS_NAMES = re.compile(r"checkpoint-\d+")


def is_path(given: object) -> bool:
    """owner/name is a repo on the Hub, even where a folder has that name."""
    return isinstance(given, os.PathLike) or (isinstance(given, str) and given.startswith((".", "/", "~")))


def with_pushes(record: Mapping[str, Any], push: Callable[[str], str]) -> dict[str, Any]:
    """With a push's address in place of each folder, and of the folder that an adapter names as its base."""
    folders = {name: os.fspath(record[name]) for name in REPO_FIELDS if is_path(record.get(name))}
    if "model_repo" in folders and not record.get("base_repo"):
        from slipway.checkpoint.needed import local_base

        with _reading(folders["model_repo"]):
            folders |= {"base_repo": base} if (base := local_base(_open(folders["model_repo"]))) else {}
    return {**record} | {name: push(folder) for name, folder in folders.items()}


def _open(folder: str) -> FolderRepo:
    if not is_folder(folder):
        raise SlipwayError(Code.REPO_NOT_FOUND, f"There is no folder {folder}.", "Give the one that the trainer saved.")
    return FolderRepo(folder)


@contextmanager
def _reading(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Could not read {error.filename or folder}: {error.strerror}."
        raise SlipwayError(
            Code.INCOMPLETE_REPO, message, "Check that it is there, and that you may read it."
        ) from error


def _name_of(folder: Path) -> str:
    folder = Path(os.path.normpath(folder.absolute()))
    name = folder.parent.name if _TRAINERS_NAMES.fullmatch(folder.name) else folder.name
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "model"


class _ExpiredError(Exception):
    """S3 no longer takes an address. The route gives a new one."""


class Pusher:
    def __init__(self, folder: str, ask: Callable[[PushRequest], PushState], on_progress: OnProgress | None) -> None:
        from slipway.checkpoint.needed import needed_files  # It takes a second to import.

        with _reading(folder):
            self._repo = _open(folder)
            self._stats = {name: (self._repo.path / name).stat() for name in needed_files(self._repo)}
        self._ask, self._on_progress = ask, on_progress or (lambda *_: None)
        self._is_stopping = False
        for name, stat in self._stats.items():
            if stat.st_size > MAX_FILE_BYTES:
                message = f"{name} has {format_size(stat.st_size)}, and the limit is {format_size(MAX_FILE_BYTES)}."
                raise SlipwayError(Code.TOO_LARGE, message, "Save it again with a smaller max_shard_size.")

    def push(self, team: str | None) -> str:
        timeout = httpx.Timeout(120, connect=10)
        with _reading(self._repo.name), httpx.Client(timeout=timeout) as http, self._threads() as threads:
            # The route says what is wrong with it, if anything.
            request = PushRequest.model_construct(name=_name_of(self._repo.path), team=team, files=self._offer(threads))
            whole, refusal = sum(each.size for each in request.files.values()), None
            missing = whole + 1
            while not (state := self._ask(request)).model_repo:
                if state.missing_bytes >= missing:
                    remedy = "Check Airflow's rights to `pushes/` in S3, and SLIPWAY_S3_PUBLIC_URL."
                    raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"S3 takes no parts: {refusal}.", remedy)
                missing = state.missing_bytes
                sent = whole - missing
                try:
                    for part in threads.map(lambda part: self._send(http, part), state.parts):
                        self._on_progress(
                            "sending", sent := sent + request.files[part.file].part_size(part.number), whole
                        )
                except _ExpiredError as error:
                    refusal = error
        return state.model_repo

    @contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        threads = ThreadPoolExecutor(_AT_ONCE, "push")
        try:
            yield threads
        finally:
            self._is_stopping = True
            threads.shutdown(cancel_futures=True)

    def _offer(self, threads: ThreadPoolExecutor) -> dict[str, OfferedFile]:
        def digest(name: str, start: int) -> tuple[str, int, str]:
            hashed, size = hashlib.sha256(), 0
            for chunk in self._chunks(name, start):
                hashed.update(chunk)
                size += len(chunk)
            return name, size, hashed.hexdigest()

        sizes = {name: stat.st_size for name, stat in self._stats.items()}
        parts: dict[str, list[str]] = {name: [] for name in sizes}
        starts, read = [(name, start) for name, size in sizes.items() for start in part_starts(size)], 0
        for name, size, found in threads.map(lambda part: digest(*part), starts):
            parts[name].append(found)
            self._on_progress("reading", read := read + size, sum(sizes.values()))
        self._require_unchanged()
        return {name: OfferedFile(size=size, parts=tuple(parts[name])) for name, size in sizes.items()}

    def _chunks(self, name: str, start: int) -> Iterator[bytes]:
        end = min(start + PART_BYTES, self._stats[name].st_size)
        with (self._repo.path / name).open("rb", buffering=0) as file:
            for place in range(start, end, _CHUNK_BYTES):
                if self._is_stopping:
                    raise InterruptedError
                if len(chunk := os.pread(file.fileno(), size := min(_CHUNK_BYTES, end - place), place)) < size:
                    raise self._changed(name)
                yield chunk

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, SlipwayError) and error.retryable),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(0.5),
        reraise=True,
    )
    def _send(self, http: httpx.Client, part: SignedPart) -> SignedPart:
        start, remedy = (part.number - 1) * PART_BYTES, "Run it again, and it goes on from where it was."
        headers = part.headers | {"Content-Length": str(min(PART_BYTES, self._stats[part.file].st_size - start))}
        try:
            answer = http.put(part.url, content=self._chunks(part.file, start), headers=headers)
        except httpx.TransportError as error:
            message = f"Could not reach S3 at {httpx.URL(part.url).host}: {error or type(error).__name__}."
            remedy += " If S3 has another address for you, an admin sets SLIPWAY_S3_PUBLIC_URL."
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, remedy) from None
        if answer.is_success:
            return part
        self._require_unchanged()
        code = re.search(r"<Code>(\w+)<", answer.text)
        said = f"{answer.status_code} {shorten(code[1]) if code else ''}".strip()
        if answer.status_code in (403, 404) or said.endswith("ExpiredToken"):
            raise _ExpiredError(said)
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"S3 answered {said} to a part of {part.file}.", remedy)

    def _require_unchanged(self) -> None:
        for name, checked in self._stats.items():
            found = (self._repo.path / name).stat()
            if (found.st_size, found.st_mtime_ns) != (checked.st_size, checked.st_mtime_ns):
                raise self._changed(name)

    def _changed(self, name: str) -> SlipwayError:
        message = f"{name} in {self._repo.name} was changed after it was checked."
        return SlipwayError(Code.INCONSISTENT_REPO, message, "Push it again once the trainer has finished.")
