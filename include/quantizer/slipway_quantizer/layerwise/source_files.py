"""A source's weight files, whose tensors can be read in any order while they still download."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from itertools import accumulate
from tempfile import TemporaryFile
from threading import Event, Lock

import numpy as np

from slipway.checkpoint.weights.files import WeightFile
from slipway.checkpoint.weights.tensors import Tensor
from slipway.hub.repo import FolderRepo, Repo
from slipway_quantizer.streaming.readers import RANGE_BYTES, CorruptDownloadError, TensorFile

Fetch = tuple[int, Callable[[Executor], None]]
"""The first stage that needs a part of a file, and what starts its download."""


class SourceFile:
    """A safetensors file in a folder, which is read where it is."""

    def __init__(self, repo: Repo, file: WeightFile) -> None:
        self._repo, self._file, self._size = repo, file, repo.files[file.name].size
        *starts, total = accumulate((tensor.nbytes for tensor in file.tensors), initial=0)
        self.starts = {tensor.name: self._size - total + at for tensor, at in zip(file.tensors, starts, strict=True)}

    def fetches(self, stages: Mapping[str, int]) -> Iterator[Fetch]:
        """`stages` has each tensor's that is used, by its name."""
        yield from ()

    def read_into(self, tensor: Tensor, data: memoryview) -> None:
        self._repo.read_into(self._file.name, self.starts[tensor.name], data)

    def verify(self) -> None:
        """Waits for the whole file, and raises if its SHA-256 is not the one that the repo lists."""

    def close(self) -> None:
        pass


class _Download(SourceFile):
    """It arrives on disk in the order of the layers, which is not the file's."""

    def __init__(self, repo: Repo, file: WeightFile) -> None:
        super().__init__(repo, file)
        self._spool = TemporaryFile(buffering=0)  # noqa: SIM115
        self._open = Lock()  # A late write must not reach another file that has been given the same descriptor.
        self._arrivals: dict[int, Future[None]] = {}

    def fetches(self, stages: Mapping[str, int]) -> Iterator[Fetch]:
        def start(number: int) -> Callable[[Executor], None]:
            return lambda threads: self._arrivals.update({number: threads.submit(self._fetch, number)})

        first_needed = dict.fromkeys(_ranges(0, self._size), max(stages.values()))
        for tensor in self._file.tensors:
            for number in _ranges(self.starts[tensor.name], tensor.nbytes) if tensor.name in stages else ():
                first_needed[number] = min(first_needed[number], stages[tensor.name])
        return ((stage, start(number)) for number, stage in first_needed.items())

    def read_into(self, tensor: Tensor, data: memoryview) -> None:
        self._read(self.starts[tensor.name], data)

    def verify(self) -> None:
        digest, buffer = hashlib.sha256(), np.empty(RANGE_BYTES, np.uint8).data
        for start in range(0, self._size, RANGE_BYTES):
            digest.update(self._read(start, buffer[: self._size - start]))
        if self._repo.files[self._file.name].sha256 not in (None, digest.hexdigest()):
            raise CorruptDownloadError(self._file.name)

    def close(self) -> None:
        with self._open:
            self._spool.close()

    def _fetch(self, number: int) -> None:
        start = number * RANGE_BYTES
        self._repo.read_into(
            self._file.name, start, data := np.empty(min(RANGE_BYTES, self._size - start), np.uint8).data
        )
        while data:  # A full disk first writes less, and only then raises.
            with self._open:
                written = os.pwrite(self._spool.fileno(), data, start)
            start, data = start + written, data[written:]

    def _read(self, start: int, data: memoryview) -> memoryview:
        for number in _ranges(start, len(data)):
            self._arrivals[number].result()
        for at in range(0, len(data), RANGE_BYTES):  # One call reads at most 2 GB.
            os.preadv(self._spool.fileno(), [data[at : at + RANGE_BYTES]], start + at)
        return data


class _Pickle(SourceFile):
    """It can be read only as a whole."""

    def __init__(self, repo: Repo, file: WeightFile, abandoned: Event) -> None:
        super().__init__(repo, file)
        self._abandoned = abandoned
        self._unpickled: Future[TensorFile]

    def fetches(self, stages: Mapping[str, int]) -> Iterator[Fetch]:
        def start(threads: Executor) -> None:
            self._unpickled = threads.submit(TensorFile, self._repo, self._file, self._abandoned)

        yield min(stages.values()), start

    def read_into(self, tensor: Tensor, data: memoryview) -> None:
        self._unpickled.result().read_into(tensor, data)

    def verify(self) -> None:
        self._unpickled.result()

    def close(self) -> None:
        if self._unpickled.done() and not (self._unpickled.cancelled() or self._unpickled.exception()):
            self._unpickled.result().close()


def open_source_file(repo: Repo, file: WeightFile, abandoned: Event) -> SourceFile:
    if file.pickled:
        return _Pickle(repo, file, abandoned)
    return SourceFile(repo, file) if isinstance(repo, FolderRepo) else _Download(repo, file)


def _ranges(start: int, length: int) -> range:
    return range(start // RANGE_BYTES, -(-(start + length) // RANGE_BYTES))
