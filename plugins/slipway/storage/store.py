"""The interface that a folder and an S3 prefix share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

Write = Callable[[bytes | memoryview], object]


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
