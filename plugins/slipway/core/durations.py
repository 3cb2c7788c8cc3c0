"""Lengths of time, as people write them."""

import re
from datetime import timedelta

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_duration(text: str) -> timedelta:
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?([smhdw])", text.strip().lower())):
        raise ValueError("Write a number and one of s, m, h, d and w, such as 7d.")
    return timedelta(**{_UNITS[found[2]]: int(found[1])})
