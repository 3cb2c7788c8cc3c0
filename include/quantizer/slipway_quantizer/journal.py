"""Remembers finished shards beside them, so that a retry keeps them."""

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.text import list_first
from slipway.planning.builds.layout import Layout
from slipway.planning.builds.recipe import Recipe
from slipway.storage.builds import read_manifest
from slipway.storage.formats import Manifest, StoredFile
from slipway.storage.store import Store
from slipway_quantizer.shards import Shard

log = logging.getLogger(__name__)

JOURNAL_NAME = "slipway-journal.json"
_ELSEWHERE = "Choose a new or empty destination."


class Receipt(Frozen):
    file: StoredFile
    errors: dict[str, float]
    source_digest: str
    """The SHA-256 of the source file up to this shard's end. The Hub gives only that of the whole file."""


class _Entries(Frozen):
    job: str
    receipts: dict[str, Receipt]


def finished_build(store: Store, layout: Layout) -> Manifest | None:
    try:
        manifest = read_manifest(store)
    except ValueError:
        return None  # Not our manifest. `Journal` will refuse this destination.
    if manifest is None:
        return None
    if Recipe.of(manifest) != layout.recipe:
        message = f"{store.uri} holds another build: {manifest.repo} at {manifest.commit[:8]} as {manifest.profile}."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, _ELSEWHERE)
    if JOURNAL_NAME in store.sizes():
        store.delete([JOURNAL_NAME])
    return manifest


def _job(layout: Layout, shards: list[Shard]) -> str:
    return hashlib.sha256(b"".join([str(layout.recipe).encode(), *(shard.header for shard in shards)])).hexdigest()


class Journal:
    def __init__(
        self, store: Store, layout: Layout, shards: list[Shard], other_plan: Callable[[], list[Shard]]
    ) -> None:
        """`other_plan` gives the same build's shards with measuring the other way. A try at those is discarded."""
        self._store, self._job, self._saving = store, _job(layout, shards), threading.Lock()
        self._is_closed = False
        present, data = store.sizes(), store.read(JOURNAL_NAME)
        earlier = _Entries.model_validate_json(data) if data else None
        if earlier and earlier.job != self._job and earlier.job == _job(layout, other_plan()):
            with suppress(SlipwayError):  # A pod may delete no shard. Those that stay go when the build does.
                store.delete(sorted(present.keys() - {JOURNAL_NAME}))
            present, earlier = {}, None
        if present and (earlier is None or earlier.job != self._job):
            message = f"{store.uri} holds files that are not from this build: {list_first(sorted(present))}."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, _ELSEWHERE)
        for name in store.abort_unfinished():
            log.info("Aborted the unfinished upload of %s", name)
        receipts = earlier.receipts if earlier else {}
        self.receipts = {name: receipt for name, receipt in receipts.items() if present.get(name) == receipt.file.size}
        if self.receipts:
            log.info("Keeping %d of %d shards from an earlier try", len(self.receipts), len(shards))
        self._save()

    def record(self, receipt: Receipt) -> None:
        self.receipts[receipt.file.name] = receipt
        self._save()

    def forget(self, shards: list[Shard]) -> None:
        for shard in shards:
            self.receipts.pop(shard.name, None)
        self._save()

    def close(self) -> None:
        """After a failure, other lanes may still run. None of them writes once this has returned."""
        with self._saving:
            self._is_closed = True

    def discard(self) -> None:
        self._store.delete([JOURNAL_NAME])

    def _save(self) -> None:
        with self._saving:
            if not self._is_closed:
                entries = _Entries(job=self._job, receipts=self.receipts.copy())
                self._store.write(JOURNAL_NAME, entries.model_dump_json().encode())
