"""Streams blocks from the source, through the threads that convert them, to the output files.

For each of a few files at once, a thread reads into blocks, and another stores them in order. Between them, workers
convert them. Blocks come from a fixed pool, so the slowest sets the pace and memory stays flat.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from queue import Empty, SimpleQueue
from threading import Event
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from slipway.checkpoint.weights.tensors import ITEM_BYTES
from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.layout import Conversion, Layout, Scheme
from slipway.storage.formats import StoredFile
from slipway.storage.store import Store
from slipway_quantizer.converting.blocks import Block, Converted, all_finite, not_finite
from slipway_quantizer.converting.device import Device
from slipway_quantizer.converting.merge import Merge
from slipway_quantizer.journal import Journal, Receipt
from slipway_quantizer.progress import Progress
from slipway_quantizer.shards import Shard
from slipway_quantizer.streaming.readers import CorruptDownloadError, Reader, TensorFile, open_tensors
from slipway_quantizer.threads import cores, lanes

# Large enough to outweigh the calls that a block takes, and on a GPU the launches of their kernels.
_BLOCK_BYTES = 4 << 20
# Past this, the threads only wait for Python's lock, the hashing and the network.
_MAX_WORKERS = 8
# In the order of the shard's bytes. None tells the writer that the reader gave up.
_Queue = SimpleQueue[tuple[Block, Future[Converted]] | None]


def row_bytes(step: Conversion) -> int:
    return step.source.shape[1] * ITEM_BYTES[step.source.dtype]


class Workers:
    def __init__(self, scheme: Scheme | None, device: str, widest_row: int, files: int) -> None:
        self._size = max(_BLOCK_BYTES, 4 * widest_row)
        count = min(cores(), _MAX_WORKERS)
        self._threads = ThreadPoolExecutor(count, "convert")
        # A GPU takes seconds to open. Meanwhile the embeddings, which come first and stay as they are, go through.
        self._device = scheme and self._threads.submit(Device, device, scheme, self._size)
        self.free: SimpleQueue[Block] = SimpleQueue()
        for _ in range(count + 3 + 2 * files):
            self.free.put(Block(self._size))

    def block_bytes(self, step: Conversion) -> int:
        """How much of this tensor goes into a block: whole rows, where they are quantized or merged."""
        if any(update.needs_all_rows for update in step.updates):
            return step.source.nbytes
        row = row_bytes(step) if step.scales or step.updates else 1
        return self._size // row * row

    def submit(
        self, step: Conversion, block: Block, length: int, merge: Callable[[memoryview], None] | None = None
    ) -> Future[Converted]:
        return self._threads.submit(self._convert, step, block, length, merge)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _convert(
        self, step: Conversion, block: Block, length: int, merge: Callable[[memoryview], None] | None
    ) -> Converted:
        source = step.source
        if merge:
            with np.errstate(all="ignore"):  # NaN and infinity are found below.
                merge(block.source[:length])
        if step.scales and self._device:
            converted = self._device.result().quantize(block, length, source.dtype, source.shape[1])
            is_finite = math.isfinite(converted.squared_weight)
        else:
            converted = Converted(block.source[:length])
            is_finite = not step.is_run or all_finite(converted.data, source.dtype)
        if not is_finite:
            raise not_finite(source.name)
        return converted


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
        # A pickle is loaded whole, and the pod has memory for one.
        files = 1 if any(file.pickled for file in layout.checkpoint.files) else lanes()
        self._workers = Workers(layout.scheme, device, max(widths, default=0), files)
        self._readers, self._writers = ThreadPoolExecutor(files, "read"), ThreadPoolExecutor(files, "write")
        self._abandoned = Event()
        self._queues: set[_Queue] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self._readers.shutdown(wait=False, cancel_futures=True)
        for queue in self._queues.copy():  # Its reader may hang, and its upload must be aborted now.
            queue.put(None)
        self._writers.shutdown()
        self._workers.close()
        if self._adapter:
            self._adapter.close()
        if self._blas:
            self._blas.restore_original_limits()

    def convert(self, shards: list[Shard], journal: Journal, progress: Progress) -> None:
        files = [
            self._readers.submit(self._convert_file, source, list(its_shards), journal, progress)
            for source, its_shards in groupby(shards, key=lambda shard: shard.source)
        ]
        for file in as_completed(files):
            file.result()

    def _convert_file(self, source: str, shards: list[Shard], journal: Journal, progress: Progress) -> None:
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
                self._go_on()
                reader.skip(step.source.nbytes)
                progress.advance(step.source.nbytes)
            if reader.digest() != kept.source_digest:
                raise CorruptDownloadError(shard.source)
            return kept
        queue: _Queue = SimpleQueue()
        self._queues.add(queue)
        try:
            self._go_on()
            written = self._writers.submit(self._write, shard, queue)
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
            self._queues.remove(queue)
        return Receipt(file=file, errors=errors, source_digest=reader.digest())

    def _block_lengths(self, step: Conversion) -> Iterator[int]:
        total, most = step.source.nbytes if step.stored else 0, self._workers.block_bytes(step)
        return (min(most, total - start) for start in range(0, total, most))

    def _free_block(self, written: Future[tuple[StoredFile, dict[str, float]]]) -> Block:
        while True:
            self._go_on()
            if written.done():
                written.result()
            with suppress(Empty):
                return self._workers.free.get(timeout=0.1)

    def _go_on(self) -> None:
        if self._abandoned.is_set():
            raise _AbandonedError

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
