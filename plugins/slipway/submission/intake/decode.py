"""Turns a file's bytes into text."""

import json

from slipway.core.errors import Code, SlipwayError


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. The same bytes mean other letters in each code page, so none is guessed."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = (
            f"The file is not valid Unicode: line {line} has the byte 0x{error.object[error.start]:02X}. "
            "It was probably saved in a code page such as Windows-1252."
        )
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Save it as UTF-8.") from None
