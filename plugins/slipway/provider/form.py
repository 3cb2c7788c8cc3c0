"""The trigger form, generated from the submission model.

Airflow refuses a conf that breaks a Param with its first error only and leaves no report. So every Param here takes
anything, and only `admit` validates.
"""

import json
from typing import Any

from airflow.sdk import Param, get_parsing_context
from airflow.sdk.definitions._internal.types import NOTSET
from pydantic.fields import FieldInfo

from slipway.core.formatter import Formatter
from slipway.core.generation import GenerationParams
from slipway.core.placeholders import PLACEHOLDERS, allowed_in
from slipway.core.submission import PROFILE_CHOICES, Submission
from slipway.prompts.presets import DEFAULT_PRESET, FORMATTERS

# The form draws the first type that is not null.
_ANYTHING = ["null", "string", "number", "boolean", "array", "object"]
_SUGGESTIONS = {
    "model_repo": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
    "profile": list(PROFILE_CHOICES),
    "calibrate": ["true", "false"],
    "formatter": list(FORMATTERS),
    "reward_formatter": list(FORMATTERS),
    "truncate_by_message": ["true", "false"],
}
_TITLES = {"top_p": "Top p", "top_k": "Top k", "min_p": "Min p", "max_latency_s": "Latency limit"}


class _UncheckedParam(Param):
    """Each task parses the DAG file again. Checking and copying the form's Params would take a sixth of its time."""

    def resolve(self, value: Any = NOTSET, suppress_exception: bool = False) -> Any:
        self.value = self.value if value is NOTSET else value
        return self.value

    def __deepcopy__(self, memo: object) -> "_UncheckedParam":
        return _UncheckedParam(self.value)


def _section(name: str) -> str | None:
    if name in ("model_repo", "model_revision", "profile", "calibrate", "formatter"):
        return None
    if name in GenerationParams.model_fields:
        return "Generation"
    if name in Formatter.model_fields or name == "chat_template_kwargs":
        return "Templates (each replaces the preset's)"
    if name.startswith("base_"):
        return "LoRA adapter"
    return "Reward model" if name.startswith("reward_") else "Identity and limits"


def _param(name: str, field: FieldInfo) -> Param:
    default = DEFAULT_PRESET if name == "formatter" else None if field.is_required() else field.get_default()
    typed = [] if default is None else [default if isinstance(default, str) else json.dumps(default)]
    words = [field.description or "", *(f"Default: {each}." for each in typed)]
    options: dict[str, Any] = {"section": section} if (section := _section(name)) else {}
    if name in PLACEHOLDERS:
        words.append(f"May use {allowed_in(name)}.")
        options["format"] = "multiline"
    return Param(
        None,
        type=_ANYTHING,
        title=_TITLES.get(name, name.replace("_", " ").capitalize()),
        description=" ".join(words),
        # Without examples, even none, the form would guess each value's type, and make the revision 1.10 a number.
        examples=_SUGGESTIONS.get(name, typed),
        **options,
    )


def submission_params() -> dict[str, Param]:
    """In the model's order, with the parameters and templates where their groups stand."""
    fields: dict[str, FieldInfo] = {}
    for name, field in Submission.model_fields.items():
        fields |= (
            GenerationParams.model_fields | Formatter.model_fields if name == "generation_params" else {name: field}
        )
    del fields["auto_profile"], fields["native"]  # The form has them as values of profile and formatter.
    if get_parsing_context().task_id:
        return {name: _UncheckedParam(None) for name in fields}
    return {name: _param(name, field) for name, field in fields.items()}
