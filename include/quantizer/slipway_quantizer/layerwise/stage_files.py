"""Writes a few stages' shards at once while the next stage runs, and reads back those that an earlier try finished."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from threading import Event, Lock
from typing import NamedTuple

from slipway.planning.builds.layout import Conversion
from slipway.storage.formats import StoredFile
from slipway.storage.store import Store
from slipway_quantizer.converting.floats import Array
from slipway_quantizer.journal import Journal, Receipt
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.shards import Shard
from slipway_quantizer.threads import lanes

_PART_BYTES = 16 << 20
_LAST_WAIT_S = 5


class Packed(NamedTuple):
    """One quantized matrix."""

    data: memoryview
    scales: memoryview
    error: float = 0
    """The norm of what rounding changed, over the matrix's own."""
    resident: Array = None
    """`data`, where a GPU holds it already."""


def module_of(step: Conversion) -> str:
    assert step.scales
    return step.scales.name.removesuffix(".weight_scale")


class StageFiles:
    """A shard gets its receipt only once its sources are verified, so a retry never keeps a damaged download."""

    def __init__(self, shards: list[Shard], store: Store, journal: Journal, source: Source) -> None:
        self._shards, self._store, self._journal, self._source = shards, store, journal, source
        self._at_once, self._abandoned, self._recording = lanes(), Event(), Lock()
        self._threads = ThreadPoolExecutor(self._at_once, "write")
        self._writing: set[Future[None]] = set()
        self._unverified: list[tuple[int, Receipt]] = []

    def write(self, number: int, read: Callable[[Conversion], memoryview], packed: Mapping[str, Packed]) -> None:
        """Waits for a free thread, and returns while this stage is written."""
        self._wait_until_at_most(self._at_once - 1)
        self._writing.add(self._threads.submit(self._write_stage, number, read, packed))

    def _wait_until_at_most(self, writing: int) -> None:
        while len(self._writing) > writing or any(each.done() for each in self._writing):
            ended, self._writing = wait(self._writing, return_when=FIRST_COMPLETED)
            for stage in ended:
                stage.result()

    def finished(self, number: int) -> Iterator[tuple[str, Packed]]:
        """The stage's quantized matrices from an earlier try. A shard that has changed since is made again."""
        for shard in self._shards_of(number):
            if receipt := self._journal.receipts.get(shard.name):
                data = memoryview(bytearray(self._store.read(shard.name) or b""))
                if hashlib.sha256(data).hexdigest() == receipt.file.sha256:
                    yield from _matrices(shard, data)
                else:
                    self._journal.forget([shard])

    def finish(self) -> None:
        self._wait_until_at_most(0)
        for check in self._source.checks(len(self._source.stages)):
            check.result()
        self._record_verified()

    def close(self) -> None:
        """After a failure, it aborts the uploads under way and keeps what it can."""
        self._abandoned.set()
        if not wait(self._writing, _LAST_WAIT_S).not_done and self._unverified:
            wait(self._source.checks(max(number for number, _ in self._unverified)), _LAST_WAIT_S)
            self._record_verified()
        self._threads.shutdown(wait=False)

    def _shards_of(self, number: int) -> list[Shard]:
        return [shard for shard in self._shards if shard.source == str(number)]

    def _write_stage(self, number: int, read: Callable[[Conversion], memoryview], packed: Mapping[str, Packed]) -> None:
        for shard in self._shards_of(number):
            if shard.name not in self._journal.receipts:
                self._unverified.append((number, self._write_shard(shard, read, packed)))
                self._record_verified()

    def _write_shard(
        self, shard: Shard, read: Callable[[Conversion], memoryview], packed: Mapping[str, Packed]
    ) -> Receipt:
        digest, size = hashlib.sha256(), 0
        with self._store.create(shard.name) as write:

            def add(*parts: memoryview) -> int:
                for piece in (part[at : at + _PART_BYTES] for part in parts for at in range(0, len(part), _PART_BYTES)):
                    if self._abandoned.is_set():
                        raise CancelledError
                    digest.update(piece)
                    write(piece)
                return sum(map(len, parts))

            size += add(memoryview(shard.header))
            for step in shard.steps:
                size += add(*packed[module_of(step)][:2]) if step.scales else add(read(step))
        errors = {module_of(step): round(packed[module_of(step)].error, 5) for step in shard.steps if step.scales}
        file = StoredFile(name=shard.name, size=size, sha256=digest.hexdigest())
        return Receipt(file=file, errors=errors, source_digest="")

    def _record_verified(self) -> None:
        with self._recording:
            for number, receipt in self._unverified.copy():
                if all(map(_has_passed, self._source.checks(number))):
                    self._journal.record(receipt)
                    self._unverified.remove((number, receipt))


def _has_passed(check: Future[None]) -> bool:
    return check.done() and not (check.cancelled() or check.exception())


def _matrices(shard: Shard, data: memoryview) -> Iterator[tuple[str, Packed]]:
    start = len(shard.header)
    for step in shard.steps:
        if step.stored and step.scales:
            middle = start + step.stored.nbytes
            # Copied, since a tensor's memory must be aligned.
            yield module_of(step), Packed(data[start:middle], memoryview(bytearray(data[middle : start + step.nbytes])))
        start += step.nbytes
