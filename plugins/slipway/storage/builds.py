"""Fetches a stored build, and checks it against its manifest."""

import hashlib
import logging
import operator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tenacity
from pydantic import ValidationError

from slipway.core.errors import Code, SlipwayError
from slipway.storage.formats import MANIFEST_NAME, Manifest, StoredFile
from slipway.storage.store import Store

log = logging.getLogger(__name__)

_REBUILD = "Retry or redeploy the submission, which makes the build again."


def read_manifest(store: Store) -> Manifest | None:
    data = store.read(MANIFEST_NAME)
    return Manifest.read(data) if data else None


def require_manifest(store: Store) -> Manifest:
    with suppress(ValidationError):
        if manifest := read_manifest(store):
            return manifest
    raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"{store.uri} holds no finished build.", _REBUILD, permanent=True)


def fetch_build(store: Store, folder: Path, manifest: Manifest | None = None) -> Manifest:
    """Files that `folder` has already are kept if they are sound. Any other goes, since a loader might read it."""
    manifest = manifest or require_manifest(store)
    for path in folder.glob("*"):
        if path.name not in manifest.object_names and path.is_file():
            path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda file: _fetch(store, file, folder / file.name), manifest.files))
    return manifest


def _fetch(store: Store, file: StoredFile, target: Path) -> None:
    if not (_is_sound(target, file) or _download(store, file, target)):
        message = f"{file.name} in {store.uri} does not match its manifest's SHA-256."
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, _REBUILD, permanent=True)


@tenacity.retry(
    retry=tenacity.retry_if_result(operator.not_),
    stop=tenacity.stop_after_attempt(3),
    retry_error_callback=lambda _: False,
)
def _download(store: Store, file: StoredFile, target: Path) -> bool:
    """Returns whether the download matches the manifest."""
    if target.exists():
        log.warning("%s does not match the manifest; fetching it again", file.name)
        target.unlink()
    store.download(file.name, target)
    return _is_sound(target, file)


def _is_sound(path: Path, file: StoredFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == file.sha256
