"""Prompt templates: Python's brace syntax, with bare names only."""

import string
from collections.abc import Iterator

from slipway.core.text import shorten

_NAMES = ("bot_name", "user_name")
PLACEHOLDERS = {
    "memory_template": (*_NAMES, "memory"),
    "prompt_template": (*_NAMES, "prompt"),
    "bot_template": (*_NAMES, "message"),
    "user_template": (*_NAMES, "message"),
    "response_template": _NAMES,
}


def placeholders(template: str) -> Iterator[str]:
    """What stands between each pair of braces, conversion and width included."""
    for _, name, spec, conversion in string.Formatter().parse(template):
        if name is not None:
            yield name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")


def allowed_in(field: str) -> str:
    return ", ".join(f"{{{name}}}" for name in PLACEHOLDERS[field])


def check_template(field: str, template: str) -> str:
    braces = "Write {{ or }} for a literal brace."
    try:
        unknown = [name for name in dict.fromkeys(placeholders(template)) if name not in PLACEHOLDERS[field]]
    except ValueError:
        raise ValueError(f"The template has an unmatched brace. {braces}") from None
    if unknown:
        found = ", ".join(f"{{{shorten(name, 40)}}}" for name in unknown[:5])
        raise ValueError(f"{found} cannot be used here. Only these bare names can: {allowed_in(field)}. {braces}")
    return template
