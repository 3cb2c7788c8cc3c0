"""A submission's fields as forms show them: flat, and with titles."""

import json

from pydantic.fields import FieldInfo

from slipway.core.formatter import Formatter
from slipway.core.generation import GenerationParams
from slipway.core.placeholders import PLACEHOLDERS, allowed_in
from slipway.core.submission import Submission

_TITLES = {"max_latency_s": "Latency limit", "stopping_words": "Stop words"}


def form_fields() -> dict[str, FieldInfo]:
    """In the model's order, with the parameters and templates where their groups stand."""
    fields: dict[str, FieldInfo] = {}
    for name, field in Submission.model_fields.items():
        fields |= (
            GenerationParams.model_fields | Formatter.model_fields if name == "generation_params" else {name: field}
        )
    del fields["auto_profile"], fields["native"]  # A form has them as values of profile and formatter.
    return fields


def title_of(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def help_for(name: str, field: FieldInfo) -> str:
    return f"{field.description} May use {allowed_in(name)}." if name in PLACEHOLDERS else field.description or ""


def as_typed(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
