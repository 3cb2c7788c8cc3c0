"""Overlaps reading, converting and writing.

This thread reads into blocks, workers convert them, and a writer thread stores them in order. Blocks come from a
fixed pool, so the slowest of the three sets the pace and memory stays flat.
"""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self

from threadpoolctl import threadpool_limits

from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.layout import Conversion, Layout
from slipway.storage.formats import StoredFile
from slipway.storage.store import Store
from slipway_quantizer.converting.blocks import Block, Converted
from slipway_quantizer.converting.merge import Merge
from slipway_quantizer.journal import Journal, Receipt
from slipway_quantizer.progress import Progress
from slipway_quantizer.shards import Shard
from slipway_quantizer.streaming.readers import CorruptDownloadError, Reader, open_tensors
from slipway_quantizer.streaming.tensor_file import TensorFile
from slipway_quantizer.streaming.workers import Workers, row_bytes

# In the order of the shard's bytes. None tells the writer that the reader gave up.
_Queue = SimpleQueue[tuple[Block, Future[Converted]] | None]


class _AbandonedError(Exception):
    pass


class Pipeline:
    def __init__(self, layout: Layout, store: Store, device: str) -> None:
        self._layout, self._store = layout, store
        steps = [step for steps in layout.conversions.values() for step in steps]
        widths = [step.source.shape[1] for step in steps if step.scales or step.updates]
        self._adapter = TensorFile(adapter.repo, adapter.file) if (adapter := layout.checkpoint.adapter) else None
        # The workers use every core already, and BLAS's own threads would spin against them.
        self._blas = threadpool_limits(1, "blas") if self._adapter else None
        self._workers = Workers(layout.scheme, device, max(widths, default=0))
        self._writer = ThreadPoolExecutor(1, "write")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        self._workers.close()
        if self._adapter:
            self._adapter.close()
        if self._blas:
            self._blas.restore_original_limits()

    def convert_file(self, source: str, shards: list[Shard], journal: Journal, progress: Progress) -> None:
        file = next(file for file in self._layout.checkpoint.files if file.name == source)
        repo = self._layout.checkpoint.repo_with(file)
        if all(shard.name in journal.receipts for shard in shards):
            progress.keep(repo.files[source].size)
            return
        try:
            with closing(open_tensors(repo, file)) as reader:
                for shard in shards:
                    receipt = self._convert_shard(shard, reader, journal.receipts.get(shard.name), progress)
                    if shard is shards[-1]:
                        reader.verify()
                    journal.record(receipt)
        except CorruptDownloadError:
            journal.forget(shards)
            raise

    def _convert_shard(self, shard: Shard, reader: Reader, kept: Receipt | None, progress: Progress) -> Receipt:
        if kept:
            # The file's digest needs these bytes again, and proves that they were sound the first time.
            for step in shard.steps:
                reader.skip(step.source.nbytes)
                progress.advance(step.source.nbytes)
            if reader.digest() != kept.source_digest:
                raise CorruptDownloadError(shard.source)
            return kept
        queue: _Queue = SimpleQueue()
        written = self._writer.submit(self._write, shard, queue)
        try:
            for step in shard.steps:
                if not step.stored:
                    reader.skip(step.source.nbytes)
                merge = Merge(step, self._adapter) if step.updates and self._adapter else None
                done = 0
                for length in self._block_lengths(step):
                    block = self._free_block(written)
                    reader.read_into(block.room_for(length))
                    its_merge = partial(merge, first_row=done // row_bytes(step)) if merge else None
                    queue.put((block, self._workers.submit(step, block, length, its_merge)))
                    progress.advance(length)
                    done += length
            file, errors = written.result()
        except SlipwayError as error:
            if error.code is Code.BAD_WEIGHTS:
                reader.verify()  # A NaN from a corrupt download is not the submitter's fault.
            raise
        finally:
            queue.put(None)
        return Receipt(file=file, errors=errors, source_digest=reader.digest())

    def _block_lengths(self, step: Conversion) -> Iterator[int]:
        total, most = step.source.nbytes if step.stored else 0, self._workers.block_bytes(step)
        return (min(most, total - start) for start in range(0, total, most))

    def _free_block(self, written: Future[tuple[StoredFile, dict[str, float]]]) -> Block:
        while True:
            try:
                return self._workers.free.get(timeout=0.1)
            except Empty:
                if written.done():
                    written.result()

    def _write(self, shard: Shard, queue: _Queue) -> tuple[StoredFile, dict[str, float]]:
        digest, size, errors = hashlib.sha256(), 0, {}
        with self._store.create(shard.name) as write:

            def emit(data: bytes | memoryview) -> None:
                nonlocal size
                digest.update(data)
                write(data)
                size += len(data)

            emit(shard.header)
            for step in shard.steps:
                parts = []
                for _ in self._block_lengths(step):
                    if (item := queue.get()) is None:
                        raise _AbandonedError
                    parts.append(item[1].result())
                    emit(parts[-1].data)
                    self._workers.free.put(item[0])
                if step.scales:
                    emit(b"".join(part.scales for part in parts))
                    errors[step.scales.name.removesuffix(".weight_scale")] = _relative_error(parts)
        return StoredFile(name=shard.name, size=size, sha256=digest.hexdigest()), errors


def _relative_error(parts: list[Converted]) -> float:
    weight = sum(part.squared_weight for part in parts)
    return round(math.sqrt(sum(part.squared_error for part in parts) / weight), 5) if weight else 0.0
