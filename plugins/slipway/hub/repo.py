"""A repo at one commit, as a listing and ranges of its files, and such a repo in a folder."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size

MAX_SMALL_FILE_BYTES = 64_000_000
REVISION = "revision"
"""As an error's field, until it is known which of a submission's repos this is."""
LFS_POINTER = b"version https://git-lfs"


def name_field(error: SlipwayError, kind: str) -> SlipwayError:
    """Points an error from the model's, the base's or the reward's repo at that field."""
    error.field = f"{kind}_revision" if error.field == REVISION else error.field or f"{kind}_repo"
    return error


@dataclass(frozen=True)
class RepoFile:
    size: int
    sha256: str | None = None


class Repo(ABC):
    name: str
    commit: str
    files: dict[str, RepoFile]
    """The top level only, which is all that loaders look at."""
    folders: Sequence[str] = ()
    """Of the top level."""

    @abstractmethod
    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill all of `buffer`. Safe to call from several threads."""

    def read(self, name: str, start: int, length: int) -> bytes:
        """Returns fewer bytes where the file ends first."""
        buffer = bytearray(max(0, min(length, self.files[name].size - start)))
        if buffer:
            self.read_into(name, start, memoryview(buffer))
        return bytes(buffer)

    def read_small(self, name: str) -> bytes:
        if (length := self.files[name].size) > MAX_SMALL_FILE_BYTES:
            raise self.damaged(name, f"has {format_size(length)}, and the limit is {format_size(MAX_SMALL_FILE_BYTES)}")
        data = self.read(name, 0, length)
        self.refuse_pointer(name, data)
        return data

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.read_small(name))
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise self.damaged(name, "is not a JSON object")
        return value

    def refuse_pointer(self, name: str, first_bytes: bytes) -> None:
        if first_bytes.startswith(LFS_POINTER):
            message = f"{name} in {self.name} is a Git LFS pointer, not the file that it points to."
            raise SlipwayError(Code.INCOMPLETE_REPO, message, "Run `git lfs pull`, then upload the real file.")

    def damaged(self, name: str, problem: str) -> SlipwayError:
        return SlipwayError(Code.INCOMPLETE_REPO, f"{name} in {self.name} {problem}.", "Save and upload it again.")

    def close(self) -> None:  # noqa: B027
        """Release connections, if there are any."""


def is_folder(name: str) -> bool:
    try:
        return Path(name).expanduser().is_dir()
    except (OSError, RuntimeError, ValueError):
        return False


class FolderRepo(Repo):
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name).expanduser()
        stats = {path.name: path.stat() for path in sorted(self.path.iterdir()) if path.is_file()}
        self.files = {name: RepoFile(stat.st_size) for name, stat in stats.items()}
        self.folders = [path.name for path in sorted(self.path.iterdir()) if path.is_dir()]
        # A folder has no commit, so use a hash that changes when a file does.
        state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        self.commit = hashlib.sha256(repr(state).encode()).hexdigest()[:40]

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise self.damaged(name, "became shorter while it was read")
