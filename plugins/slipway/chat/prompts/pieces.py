"""Prompt text that remembers which pieces came from a template, and which from a user."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

_TEMPLATE, _USER = b"t", b"u"


class Piece(NamedTuple):
    text: str
    from_user: bool


@dataclass(frozen=True, slots=True)
class MarkedText:
    """Can be sliced and added like a string. Each character keeps its mark."""

    text: str = ""
    _marks: bytes = b""

    @classmethod
    def from_template(cls, text: str) -> Self:
        return cls(text, _TEMPLATE * len(text))

    @classmethod
    def from_user(cls, text: str) -> Self:
        return cls(text, _USER * len(text))

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls("".join(part.text for part in parts), b"".join(part._marks for part in parts))

    @property
    def pieces(self) -> list[Piece]:
        runs = re.finditer(b"%b+|%b+" % (_TEMPLATE, _USER), self._marks)
        return [Piece(self.text[run.start() : run.end()], run[0].startswith(_USER)) for run in runs]

    @property
    def is_from_user(self) -> bool:
        """Whether any of it is."""
        return _USER in self._marks

    @property
    def users_text(self) -> str:
        if _TEMPLATE not in self._marks:
            return self.text
        return "".join(piece.text for piece in self.pieces if piece.from_user)

    def __str__(self) -> str:
        return self.text

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, span: slice) -> Self:
        return type(self)(self.text[span], self._marks[span])

    def __add__(self, other: Self) -> Self:
        return self.join([self, other])
