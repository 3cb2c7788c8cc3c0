"""A submission's fields as forms show them: flat, and with titles."""

import json

from pydantic.fields import FieldInfo

from slipway.chat.formatter import PLACEHOLDERS, Formatter, allowed_in
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Submission

_TITLES = {"max_latency_s": "Latency limit", "stopping_words": "Stop words"}
_NATIVE_DEFAULTS = {
    **dict.fromkeys(("max_input_tokens", "max_output_tokens"), "as many as fit"),
    "stopping_words": "none",
    "best_of": "8 with a reward model, and otherwise 1",
}


def form_fields() -> dict[str, FieldInfo]:
    """In the model's order, with the parameters and templates where their groups stand."""
    fields: dict[str, FieldInfo] = {}
    for name, field in Submission.model_fields.items():
        if name == "truncate_by_message":
            continue  # It stands with the templates.
        fields |= (
            GenerationParams.model_fields | Formatter.model_fields if name == "generation_params" else {name: field}
        )
    del fields["applied_from"]
    del fields["auto_profile"], fields["native"]  # A form has them as values of profile and formatter.
    return fields


def title_of(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def default_of(name: str, field: FieldInfo) -> object:
    """None where it is not one value, but depends on the repo or the platform."""
    return (
        None
        if field.is_required() or name in (*GenerationParams.model_fields, "evals", "labels")
        else field.get_default()
    )


def help_for(name: str, field: FieldInfo) -> str:
    if name in GenerationParams.model_fields:
        own = _NATIVE_DEFAULTS.get(name, "the model's own")
        return f"{field.description} Default: {own}; with five templates, {as_typed(field.default)}."
    return f"{field.description} May use {allowed_in(name)}." if name in PLACEHOLDERS else field.description or ""


def as_typed(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
