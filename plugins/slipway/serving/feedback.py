"""Thumbs up and down. An answer's id says whose it is, so nothing is stored until someone rates it."""

import hmac
import secrets
import struct
import zlib
from datetime import timedelta
from typing import NamedTuple, Self

from slipway.core.frozen import Frozen
from slipway.core.intervals import wilson_interval
from slipway.serving.access import derived

VOTING_TIME = timedelta(hours=24)
"""From an answer or a battle."""
CONVERSATION_BYTES = 5
_FIELDS, _RANDOM_BYTES, _SIGNATURE = struct.Struct(f">4IB{CONVERSATION_BYTES}s"), 6, 20


class Thumbs(Frozen):
    up: int
    down: int
    rate: float
    """The share that are up."""
    low: float
    high: float
    """Wilson's interval, at 95%."""

    @classmethod
    def of(cls, up: int, down: int) -> Self | None:
        if not (count := up + down):
            return None
        low, high = wilson_interval(up / count, count)
        return cls(up=up, down=down, rate=round(up / count, 3), low=round(low, 3), high=round(high, 3))

    def __str__(self) -> str:
        return f"{self.rate:.0%} up of {self.up + self.down:,} ({self.low:.0%} to {self.high:.0%})"


class Origin(NamedTuple):
    """Where an answer came from."""

    at: int
    """Unix time."""
    submission: int
    """Its number in the ledger."""
    route: int
    """The checksum of the name that was called."""
    canary: int
    """0 outside one, or if the other side answered."""
    weight: int = 0
    conversation: int = 0
    """In that canary."""

    def answer_id(self, secret: str, key_id: int) -> str:
        text = _FIELDS.pack(*self[:-1], self.conversation.to_bytes(CONVERSATION_BYTES)).hex() + secrets.token_hex(
            _RANDOM_BYTES
        )
        return text + _signature(secret, key_id, text)

    @classmethod
    def read(cls, answer_id: str, secret: str, key_id: int) -> Self | None:
        """None unless that key was given this id."""
        text, signature = answer_id[:-_SIGNATURE], answer_id[-_SIGNATURE:]
        if not (answer_id.isascii() and hmac.compare_digest(signature, _signature(secret, key_id, text))):
            return None
        *numbers, conversation = _FIELDS.unpack_from(bytes.fromhex(text))
        return cls._make((*numbers, int.from_bytes(conversation)))


def checksum(route_name: str) -> int:
    return zlib.crc32(route_name.encode())


def _signature(secret: str, key_id: int, text: str) -> str:
    return derived(secret, f"answer {key_id} {text}")[:_SIGNATURE]
