"""`chat_template_kwargs`: the variables that a submitter or a caller gives to a model's own chat template."""

import json
import re
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from slipway.core.text import quote

_Value = bool | int | float | str | None

DEFAULT_KWARGS: dict[str, _Value] = {"enable_thinking": False}
_MAX_JSON_CHARS = 4096
# Slipway sets these, or transformers takes them as options of its own.
_RESERVED = re.compile(
    "messages|conversations|tools|documents|chat_template|add_generation_prompt|continue_final_message|"
    "return_assistant_tokens_mask"
)


def _checked(given: object) -> object:
    if not isinstance(given, dict):
        return given
    for name, value in given.items():
        if not str(name).isidentifier() or _RESERVED.fullmatch(name):
            raise ValueError(f"{quote(name)} cannot be given to a chat template. Remove it.")
        if not isinstance(value, _Value):
            raise ValueError(f"{quote(name)} is {quote(value)}. Give text, a number, true or false.")
    if len(json.dumps(given)) > _MAX_JSON_CHARS:
        raise ValueError(f"They may have {_MAX_JSON_CHARS:,} characters as JSON. Put long texts in the memory.")
    return {name: _from_text(name, value) for name, value in given.items()}


def _with_defaults(given: object) -> object:
    return DEFAULT_KWARGS | checked if isinstance(checked := _checked(given), dict) else checked


def _from_text(name: str, value: object) -> object:
    """YAML files and the form give every value as text, and to a template the text "false" is true."""
    if name in DEFAULT_KWARGS or str(value).lower() in ("true", "false"):
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise ValueError(f"{name} is {quote(value)}. Give true or false.") from None
    return int(value) if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,15}", value) else value


TemplateKwargs = Annotated[dict[str, _Value], BeforeValidator(_with_defaults)]
RequestKwargs = Annotated[dict[str, _Value], BeforeValidator(_checked)]
"""Without defaults, which would replace the submission's values."""
