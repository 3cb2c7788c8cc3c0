"""A push: the files of a user's folder in S3, and what the client and the route say to each other about them.

Each owner's files are stored once, and are known by their content. A push is a list of them, and never changes.
"""

import hashlib
from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.submission.model import TeamName

PUSH_FORMAT = 1
LISTING_NAME, DATA_NAME = "push.json", "data"
PART_BYTES = 16 << 20
MAX_FILE_BYTES = 10_000 * PART_BYTES  # S3 takes no more parts.
MAX_FILES = 1100
PushName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,39}$")]


def part_starts(size: int) -> range:
    """An empty file has one part, too."""
    return range(0, max(size, 1), PART_BYTES)


class OfferedFile(Frozen):
    size: int = Field(ge=0, le=MAX_FILE_BYTES)
    parts: tuple[Annotated[str, Field(pattern="^[0-9a-f]{64}$")], ...]
    """The SHA-256 of each. S3 takes no other bytes."""

    @model_validator(mode="after")
    def _parts_make_its_size(self) -> Self:
        if len(self.parts) != len(part_starts(self.size)):
            raise ValueError(f"Give one digest for each {PART_BYTES >> 20} MiB of a file.")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.size} {''.join(self.parts)}".encode()).hexdigest()

    def part_size(self, number: int) -> int:
        return min(PART_BYTES, self.size - (number - 1) * PART_BYTES)


class PushRequest(Frozen):
    name: PushName
    team: TeamName | None = Field(None, description="The team that owns it. Left out, it is yours.")
    files: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}$")], OfferedFile] = Field(
        min_length=1, max_length=MAX_FILES
    )

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            repr(sorted((name, each.digest) for name, each in self.files.items())).encode()
        ).hexdigest()


class SignedPart(Frozen):
    """Where to PUT a part."""

    file: str
    number: int
    """From 1."""
    url: str
    headers: dict[str, str]


class PushState(Frozen):
    model_repo: str | None
    """None until every part has arrived."""
    missing_bytes: int = 0
    parts: tuple[SignedPart, ...] = ()
    """The first of those that are missing. Send them, and then ask again."""


class Push(Frozen):
    """A row in the list of pushes."""

    name: str
    model_repo: str
    owner: str
    size: int
    is_complete: bool
    created_at: datetime
    needed_by: tuple[str, ...]
    """While any submission is, it is kept."""


class ListedFile(Frozen):
    key: str
    """Under the installation's `pushes/`."""
    size: int


class Listing(Frozen):
    """What stands at a push's address."""

    format_version: int = PUSH_FORMAT
    digest: str
    files: dict[str, ListedFile]

    @classmethod
    def read(cls, data: bytes) -> Self:
        if (listing := cls.model_validate_json(data)).format_version > PUSH_FORMAT:
            message = f"This push has format {listing.format_version}, and this Slipway reads up to {PUSH_FORMAT}."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Upgrade Slipway.", permanent=True)
        return listing
