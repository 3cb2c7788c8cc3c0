"""A repo at one commit: a listing, and ranges of its files."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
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
