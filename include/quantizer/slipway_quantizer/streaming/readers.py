"""Reads the tensors of a repo's weight files."""

import hashlib
import os
import zipfile
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Event

import numpy as np

from slipway.checkpoint.weights.files import WeightFile
from slipway.checkpoint.weights.tensors import Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import FolderRepo, Repo
from slipway_quantizer.converting.blocks import not_finite
from slipway_quantizer.converting.floats import Array, bits_type, from_bits

RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8
Pieces = Generator[memoryview, None, None]
_COPY_BYTES = 4 << 20


class Reader:
    """Reads straight from a file on disk."""

    def __init__(self, repo: Repo, name: str) -> None:
        self._repo, self._name = repo, name
        self._position = 0

    def read_into(self, buffer: memoryview) -> None:
        self._repo.read_into(self._name, self._position, buffer)
        self._position += len(buffer)

    def skip(self, count: int) -> None:
        self._position += count

    def digest(self) -> str:
        """The SHA-256 of all that was read or skipped so far. Empty for a local file, which is not verified."""
        return ""

    def verify(self) -> None:
        """Reads the rest of the file, and raises if its SHA-256 is not the one that the repo lists."""

    def close(self) -> None:
        pass


class _PieceReader(Reader):
    def __init__(self, repo: Repo, name: str, pieces: Pieces) -> None:
        super().__init__(repo, name)
        self._pieces = pieces
        self._unread = memoryview(b"")

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            piece = self.take(len(buffer))
            buffer[: len(piece)] = piece
            buffer = buffer[len(piece) :]

    def skip(self, count: int) -> None:
        while count:
            count -= len(self.take(count))

    def take(self, most: int) -> memoryview:
        self._unread = self._unread or next(self._pieces)
        piece, self._unread = self._unread[:most], self._unread[most:]
        return piece

    def close(self) -> None:
        self._pieces.close()


class _Download(_PieceReader):
    def __init__(self, repo: Repo, name: str) -> None:
        super().__init__(repo, name, _ranges(repo, name))
        self._hash = hashlib.sha256()

    def take(self, most: int) -> memoryview:
        self._hash.update(piece := super().take(most))
        return piece

    def digest(self) -> str:
        return self._hash.hexdigest()

    def verify(self) -> None:
        self._hash.update(self._unread)
        for piece in self._pieces:
            self._hash.update(piece)
        if self._repo.files[self._name].sha256 not in (None, self.digest()):
            raise CorruptDownloadError(self._name)


class CorruptDownloadError(SlipwayError):
    def __init__(self, name: str) -> None:
        message = f"The bytes of {name} from the Hub do not match its SHA-256."
        super().__init__(Code.HUB_UNAVAILABLE, message, "Retry. If it happens again, check the Hub's mirror.")


def open_tensors(repo: Repo, file: WeightFile) -> Reader:
    if file.pickled:
        return _PieceReader(repo, file.name, _unpickled(repo, file))
    reader = Reader(repo, file.name) if isinstance(repo, FolderRepo) else _Download(repo, file.name)
    reader.skip(repo.files[file.name].size - sum(tensor.nbytes for tensor in file.tensors))
    return reader


def _ranges(repo: Repo, name: str) -> Pieces:
    """The file in order, fetched ahead in parallel. A piece's memory is reused once the next is asked for."""
    size = repo.files[name].size
    starts = iter(range(0, size, RANGE_BYTES))
    ahead: deque[tuple[Future[None], memoryview]] = deque()
    threads = ThreadPoolExecutor(RANGES_AT_ONCE, thread_name_prefix="download")

    def fetch(spare: memoryview | None) -> None:
        if (start := next(starts, None)) is not None:
            buffer = (spare or memoryview(bytearray(RANGE_BYTES)))[: size - start]
            ahead.append((threads.submit(repo.read_into, name, start, buffer), buffer))

    try:
        for _ in range(RANGES_AT_ONCE):
            fetch(None)
        while ahead:
            fetched, buffer = ahead.popleft()
            fetched.result()
            yield buffer
            fetch(buffer)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _unpickled(repo: Repo, file: WeightFile) -> Pieces:
    """A pickle cannot be streamed, so one from the Hub passes through the disk."""
    import torch

    with TemporaryDirectory() as scratch:
        path = repo.path / file.name if isinstance(repo, FolderRepo) else _saved(repo, file.name, Path(scratch))
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # A damaged pickle can raise anything.
            raise repo.damaged(file.name, f"does not load ({type(error).__name__})") from error
        for tensor in state.values():
            if tensor.numel():
                yield tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _saved(repo: Repo, name: str, folder: Path) -> Path:
    path = folder / "weights.bin"
    with path.open("wb") as saved, closing(_Download(repo, name)) as download:
        while saved.tell() < repo.files[name].size:
            saved.write(download.take(RANGE_BYTES))
        download.verify()
    return path


class TensorFile:
    def __init__(self, repo: Repo, file: WeightFile, abandoned: Event | None = None) -> None:
        *starts, total = accumulate((tensor.nbytes for tensor in file.tensors), initial=0)
        self.starts = dict(zip((tensor.name for tensor in file.tensors), starts, strict=True))
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        buffer = memoryview(bytearray(_COPY_BYTES))
        with closing(open_tensors(repo, file)) as reader:
            for start in range(0, total, _COPY_BYTES):
                if abandoned and abandoned.is_set():
                    return
                reader.read_into(piece := buffer[: total - start])
                self._file.write(piece)
            reader.verify()

    def read_into(self, tensor: Tensor, data: memoryview) -> None:
        for start in range(0, len(data), _COPY_BYTES):  # One call reads at most 2 GB.
            os.preadv(self._file.fileno(), [data[start : start + _COPY_BYTES]], self.starts[tensor.name] + start)

    def read(self, tensor: Tensor) -> Array:
        """As 32-bit floats."""
        self.read_into(tensor, data := np.empty(tensor.nbytes, np.uint8).data)
        bits = np.frombuffer(data, bits_type(tensor.dtype))
        if not np.isfinite(values := from_bits(np, bits, tensor.dtype).reshape(tensor.shape)).all():
            raise not_finite(tensor.name)
        return values

    def close(self) -> None:
        self._file.close()
