"""The texts that builds are calibrated and measured on. All are model-written, and ship in `data/`."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

_DATA = Path(__file__).with_name("data")


class Texts(NamedTuple):
    chats: list[list[str]]
    """Each begins with the user's message, and then they take turns."""
    documents: list[str]


def _read(name: str) -> str:
    return (_DATA / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def calibration_texts() -> Texts:
    return Texts(**tomllib.loads(_read("calibration.toml")))


def calibration_digest(chat_template: str) -> str:
    """The chats may reach a template that knows of content parts in that form, which makes another text of them."""
    knows_parts = re.search(r"""['"]text['"]|\.text\b""", chat_template)
    return _digest(_read("calibration.toml") + ("as parts" if knows_parts else ""))


PROBE = _read("probe.txt").strip()
"""A build records its log-probabilities of this text, and the gate asks the service for its own."""
PROBE_DIGEST = _digest(PROBE)
