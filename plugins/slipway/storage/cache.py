"""A node's cache of builds and compiled kernels, which its pods share.

File locks keep them apart, and the kernel frees those of a pod that dies. Nothing here is trusted: whoever takes a
build checks it against its manifest in S3.
"""

import errno
import fcntl
import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from slipway.core.frozen import Frozen

log = logging.getLogger(__name__)

_LABEL, _IN_USE, _WRITING = "label.json", "in-use.lock", "writing.lock"


class S3Address(Frozen):
    s3_region: str | None = None
    s3_endpoint_url: str | None = None


class _Label(Frozen):
    """Its file's time is when the entry was last used."""

    build_uri: str
    size: int
    address: S3Address | None = None
    """Where its pod found S3, so that the tidier needs no settings."""


class NodeCache:
    def __init__(self, root: Path, limit_bytes: float = float("inf"), address: S3Address | None = None) -> None:
        self._root, self._limit, self._address = root, limit_bytes, address

    @contextmanager
    def using(self, build_uri: str, part: str, size: int, write: Callable[[Path], object]) -> Iterator[Path]:
        """A folder for `size` bytes, which stays until the block ends. Raises OSError if no room can be made.

        `write` completes or checks it first, in one pod at a time.
        """
        entry = self._entry(build_uri, part)
        with ExitStack() as in_use:
            with _locked(self._root / _WRITING):
                self._make_room(entry, size)
                (folder := entry / "files").mkdir(parents=True, exist_ok=True)
                in_use.enter_context(_locked(entry / _IN_USE, fcntl.LOCK_SH))
                label = _Label(build_uri=build_uri, size=size, address=self._address)
                (entry / _LABEL).write_text(label.model_dump_json())
            with _locked(entry / _WRITING):
                write(folder)
            try:
                yield folder
            finally:
                with suppress(OSError):
                    (entry / _LABEL).touch()

    def size_of(self, build_uri: str, part: str) -> int | None:
        return label.size if (label := _label_of(self._entry(build_uri, part))) else None

    def drop_deleted(self, exists: Callable[[str, S3Address | None], bool]) -> None:
        """With all that was compiled for them. One that is in use goes at a later call."""
        for entry in self._entries():
            if (label := _label_of(entry)) and not exists(label.build_uri, label.address):
                with _locked(self._root / _WRITING):
                    _drop(entry)

    def _entry(self, build_uri: str, part: str) -> Path:
        return self._root / f"entry-{hashlib.sha256(f'{build_uri} {part}'.encode()).hexdigest()[:32]}"

    def _entries(self) -> list[Path]:
        return list(self._root.glob("entry-*"))

    def _make_room(self, own: Path, size: int) -> None:
        labels = {entry: _label_of(entry) for entry in self._entries() if entry != own}
        for entry in [entry for entry, label in labels.items() if label is None]:  # Its pod died as it made it.
            _drop(entry)
        sizes = {entry: label.size for entry, label in labels.items() if label}
        for entry in sorted(sizes, key=lambda each: (each / _LABEL).stat().st_mtime_ns):
            if size <= self._limit < size + sum(sizes.values()) and _drop(entry):
                del sizes[entry]
        if size + sum(sizes.values()) > self._limit:
            raise OSError(errno.ENOSPC, "It does not fit beside what is in use")


def _label_of(entry: Path) -> _Label | None:
    try:
        return _Label.model_validate_json((entry / _LABEL).read_bytes())
    except (OSError, ValueError):
        return None


def _drop(entry: Path) -> bool:
    """False if it is in use."""
    with suppress(BlockingIOError, FileNotFoundError), _locked(entry / _IN_USE, fcntl.LOCK_EX | fcntl.LOCK_NB):
        log.info("Dropping %s from the node's cache", entry.name)
        shutil.rmtree(entry)
    return not entry.exists()


@contextmanager
def _locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, how)
        yield
