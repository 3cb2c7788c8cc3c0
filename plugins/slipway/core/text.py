"""Text for people: quoting others' text safely, and sizes and lengths of time."""

import difflib
import re
from collections.abc import Iterable
from datetime import timedelta

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def parse_duration(text: str) -> timedelta:
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?([a-z]+)", text.strip().lower())) or not (
        unit := next((each for each in _UNITS if each.startswith(found[2])), None)
    ):
        raise ValueError("Write a number of seconds, minutes, hours, days or weeks, such as 30 days or 7d.")
    return timedelta(**{unit: int(found[1])})


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def shorten(text: str, most: int = 80) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def quote(value: object) -> str:
    return shorten(repr(value))


def list_first(names: list[str], most: int = 3) -> str:
    """List the first few names and count the rest."""
    shown = ", ".join(shorten(name, 120) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(shorten(typed).lower(), choices, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def format_duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:,.1f} h"
    )


def listed_names(given: object) -> object:
    """A form gives them in one text."""
    return re.findall(r"[^\s,]+", given) if isinstance(given, str) else () if given is None else given
