"""The trigger form, generated from the submission model.

Airflow refuses a conf that breaks a Param with its first error only and leaves no report. So every Param here takes
anything, and only `admit` validates.
"""

from typing import Any

from airflow.sdk import Param, get_parsing_context
from airflow.sdk.definitions._internal.types import NOTSET
from pydantic.fields import FieldInfo

from slipway.chat.formatter import FORMATTERS, PLACEHOLDERS, Formatter
from slipway.submission.fields import as_typed, default_of, form_fields, help_for, title_of
from slipway.submission.generation import GenerationParams
from slipway.submission.model import PROFILE_CHOICES

# The form draws the first type that is not null.
_ANYTHING = ["null", "string", "number", "boolean", "array", "object"]
_SUGGESTIONS = {
    "model_repo": ["HuggingFaceTB/SmolLM2-135M-Instruct"],
    "profile": list(PROFILE_CHOICES),
    "rollout": ["immediate", "canary"],
    "placement": ["dedicated", "shared"],
    "calibrate": ["true", "false"],
    "images": ["true", "false"],
    "truncate_by_message": ["true", "false"],
}
_MAY_BE_JSON = ("formatter", "reward_formatter", "chat_template_kwargs", "stopping_words", "evals", "labels")
_ADVICE = {
    **dict.fromkeys(("formatter", "reward_formatter"), f"Names: {', '.join(FORMATTERS)}."),
    "stopping_words": 'Write several as a JSON list: ["User:", "Sam:"].',
    "submission_id": "When you run an earlier conf again, clear this: an id can be submitted only once.",
}


class _UncheckedParam(Param):
    """Each task parses the DAG file again. Checking and copying the form's Params would take a sixth of its time."""

    def resolve(self, value: Any = NOTSET, suppress_exception: bool = False) -> Any:
        self.value = self.value if value is NOTSET else value
        return self.value

    def __deepcopy__(self, memo: object) -> "_UncheckedParam":
        return _UncheckedParam(self.value)


def _section(name: str) -> str | None:
    if name in ("model_repo", "model_revision", "profile", "calibrate", "calibration", "formatter"):
        return None
    if name in GenerationParams.model_fields:
        return "Generation"
    if name in Formatter.model_fields or name == "chat_template_kwargs":
        return "Templates (each replaces the preset's)"
    if name.startswith("base_"):
        return "LoRA adapter"
    if name in ("images", "endpoint", "rollout", "evals", "arena", "placement", "min_replicas", "max_replicas"):
        return "Serving"
    return "Reward model" if name.startswith("reward_") else "Identity and limits"


def _param(name: str, field: FieldInfo) -> Param:
    default = default_of(name, field)
    typed = [] if default is None else [as_typed(default)]
    advice = [_ADVICE[name]] if name in _ADVICE else []
    options: dict[str, Any] = {"section": section} if (section := _section(name)) else {}
    if name in PLACEHOLDERS:
        options["format"] = "multiline"
    # With examples, even none, the form sends text as typed. Without, it would make the revision 1.10 a number.
    # But its box for text shows an object as [object Object], and joins a list with commas.
    if name not in _MAY_BE_JSON:
        options["examples"] = _SUGGESTIONS.get(name, typed)
    description = " ".join([help_for(name, field), *advice, *(f"Default: {each}." for each in typed)])
    return Param(None, type=_ANYTHING, title=title_of(name), description=description, **options)


def submission_params() -> dict[str, Param]:
    if get_parsing_context().task_id:
        return {name: _UncheckedParam(None) for name in form_fields()}
    return {name: _param(name, field) for name, field in form_fields().items()}
