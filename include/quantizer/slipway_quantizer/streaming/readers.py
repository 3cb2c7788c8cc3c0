"""Reads the tensors of one weight file as a single run of bytes, wherever the file is and however it was saved."""

import hashlib
import zipfile
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from slipway.checkpoint.weights.files import WeightFile
from slipway.core.errors import Code, SlipwayError
from slipway.hub.folder_repo import FolderRepo
from slipway.hub.repo import Repo

RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8

Pieces = Generator[memoryview, None, None]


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
