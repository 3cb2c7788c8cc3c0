"""Brings builds and compiled kernels to the pod: from the node's cache where there is one, and otherwise from S3."""

import logging
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from slipway.core.errors import Code, SlipwayError
from slipway.storage.builds import fetch_build, require_manifest
from slipway.storage.cache import NodeCache
from slipway.storage.formats import Manifest
from slipway.storage.uris import open_store
from slipway.submission.model import Kind

log = logging.getLogger(__name__)

_ARCHIVE = "kernels.zip"


class Fetched(NamedTuple):
    folder: Path
    manifest: Manifest


class Files:
    def __init__(self, scratch: Path, cache: NodeCache | None) -> None:
        self.scratch, self._cache = scratch, cache

    @contextmanager
    def build(self, uri: str, kind: Kind, name: str) -> Iterator[Fetched]:
        """Every file has been checked against the manifest in S3. `name` is its folder in the pod's own scratch."""
        with ExitStack() as stack:
            try:
                manifest = require_manifest(store := open_store(uri))
                fetch = partial(fetch_build, store, manifest=manifest)
                if not (folder := self._cached(stack, uri, manifest.stored_bytes, fetch)):
                    fetch(folder := self.scratch / name)
            except SlipwayError as error:
                if error.code is Code.STORAGE_UNAVAILABLE and not error.retryable:
                    error.field = f"{kind}_build"  # Tells Airflow which build is damaged.
                raise
            yield Fetched(folder, manifest)

    @contextmanager
    def kernels(self, build_uri: str, engine: str) -> Iterator[Path]:
        """A folder with what that engine has compiled before. If there was nothing, what the block compiles is kept."""
        (folder := self.scratch / "kernels").mkdir(parents=True, exist_ok=True)
        was_cached = self._restore(build_uri, engine, folder)
        yield folder
        if self._cache and not was_cached and any(each.is_file() for each in folder.rglob("*")):
            archive = Path(shutil.make_archive(str(folder), "zip", folder))
            with ExitStack() as stack:
                self._cached(stack, build_uri, archive.stat().st_size, partial(shutil.copy, archive), engine)

    def _restore(self, build_uri: str, engine: str, folder: Path) -> bool:
        if not (self._cache and (size := self._cache.size_of(build_uri, engine))):
            return False
        try:
            with self._cache.using(build_uri, engine, size, lambda entry: _unpack(entry / _ARCHIVE, folder)):
                log.info("Took the compiled kernels from the node's cache")
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            log.warning("The cached kernels are damaged, and will be compiled again: %s", error)
            shutil.rmtree(folder)
            folder.mkdir()
            return False
        return True

    def _cached(
        self, stack: ExitStack, uri: str, size: int, write: Callable[[Path], object], part: str = ""
    ) -> Path | None:
        try:
            return stack.enter_context(self._cache.using(uri, part, size, write)) if self._cache else None
        except OSError as error:
            log.warning("Going on without the node's cache: %s", error)
            return None


def _unpack(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)  # It checks each file's CRC.
