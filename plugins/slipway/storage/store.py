"""The interface that a folder and an S3 prefix share, and the store in a folder."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from slipway.core.errors import Code, SlipwayError

Write = Callable[[bytes | memoryview], object]
_UNFINISHED = ".slipway-unfinished"


class Store(Protocol):
    uri: str

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def write(self, name: str, data: bytes) -> None: ...

    def create(self, name: str) -> AbstractContextManager[Write]:
        """Stream a large file. It appears when the block ends without an error, and otherwise never."""

    def download(self, name: str, target: Path) -> None: ...

    def sizes(self) -> dict[str, int]:
        """Every finished file."""

    def walk(self) -> list[str]:
        """The paths of all files, at any depth."""

    def delete(self, names: Iterable[str]) -> None: ...

    def abort_unfinished(self) -> list[str]:
        """Removes the partial files of writers that were killed, and returns their names."""


class FolderStore:
    def __init__(self, path: Path) -> None:
        self.uri = str(path)
        self._path = path

    def read(self, name: str) -> bytes | None:
        path = self._path / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as write:
            write(data)

    @contextmanager
    def create(self, name: str) -> Iterator[Write]:
        unfinished = self._path / (name + _UNFINISHED)
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                with unfinished.open("wb") as file:
                    yield file.write
                unfinished.replace(self._path / name)
            finally:
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            message = f"Could not write {name} in {self._path}: {error.strerror}."
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, "Choose a writable folder with room.") from error

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self._path / name, target)

    def sizes(self) -> dict[str, int]:
        paths = self._path.iterdir() if self._path.is_dir() else ()
        return {path.name: path.lstat().st_size for path in paths if not path.name.endswith(_UNFINISHED)}

    def walk(self) -> list[str]:
        return [path.relative_to(self._path).as_posix() for path in self._path.rglob("*") if path.is_file()]

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)

    def abort_unfinished(self) -> list[str]:
        names = [path.name for path in self._path.glob(f"*{_UNFINISHED}")]
        self.delete(names)
        return names
