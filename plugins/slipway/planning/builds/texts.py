"""The texts that builds are calibrated and measured on. All are model-written, and ship in `data/`."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

from slipway.planning.plan import CalibrationSuite

ROW_TOKENS = 512
FIRST_TOKEN_WEIGHT = 16
"""A row's first token counts as this many. Every later token attends to it, so its error reaches them all."""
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


def calibration_digest(chat_template: str, suite: CalibrationSuite | None) -> str:
    """Of all that decides the tokens. With a suite's owner in it, no other owner's submission gets that build."""
    # The chats may reach a template that knows of content parts in that form, which makes another text of them.
    form = "as parts" if re.search(r"""['"]text['"]|\.text\b""", chat_template) else ""
    own = f" {suite.digest} of {suite.owner}" if suite else ""
    text = f"{_read('calibration.toml')}{form} in rows of {ROW_TOKENS}, the first as {FIRST_TOKEN_WEIGHT}{own}"
    return hashlib.sha256(text.encode()).hexdigest() if suite else _digest(text)  # A short hash could be forged.


PROBE = _read("probe.txt").strip()
"""A build records its log-probabilities of this text, and the gate asks the service for its own."""
PROBE_DIGEST = _digest(PROBE)
