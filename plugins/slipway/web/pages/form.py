"""Fills the submission form from a conf, however wrong that was."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from slipway.chat.formatter import FORMATTERS, preset
from slipway.core.findings import Finding
from slipway.core.text import shorten
from slipway.submission.fields import as_typed
from slipway.submission.intake.limits import MAX_ITEMS, check_limits
from slipway.submission.intake.normalize import Normalizer
from slipway.submission.intake.validate import unwrap_conf
from slipway.submission.model import AUTO

CUSTOM = "custom"
_FORMATTER_FIELDS = ("formatter", "reward_formatter")


class Filled(NamedTuple):
    values: dict[str, Any]
    """By each field's path."""
    left_out: list[Finding]
    """What the form has no place for."""


def fill_form(record: object) -> Filled:
    conf = unwrap_conf(record)
    safe, left_out = _within_limits(conf if isinstance(conf, dict) else {})
    normalized = Normalizer(safe, is_folder=lambda _: False)
    values: dict[str, Any] = {}
    for name, value in normalized.fields.items():
        if name in _FORMATTER_FIELDS:
            values[name] = _choice_of(value)
        if name in (*_FORMATTER_FIELDS, "generation_params"):
            values |= {f"{name}.{key}": _shown(key, inner) for key, inner in value.items()}
        else:
            values[name] = as_typed(value)
    if values.pop("auto_profile", None) == "true":
        values["profile"] = AUTO
    for error in normalized.errors:
        given = safe.get(str(error.field))
        if error.field in values and isinstance(given, str):
            values[error.field] = given  # The form will find the same error, and show it there.
        else:
            was = "" if given is None else f" It was {shorten(as_typed(given), 200)}."
            left_out.append(error.model_copy(update={"message": error.message + was}))
    return Filled(values, left_out)


def _within_limits(conf: Mapping[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """Drops each value that is too large or holds a credential."""
    problems = {name: check_limits({name: conf[name]}) for name in list(conf)[:MAX_ITEMS]}
    safe = {name: conf[name] for name, problem in problems.items() if not problem}
    return safe, list(dict.fromkeys(filter(None, problems.values())))


def _choice_of(formatter: Mapping[str, Any]) -> str:
    def is_like(name: str) -> bool:
        return (
            formatter.get("native", False) == preset(name).native
            and preset(name).templates().items() <= formatter.items()
        )

    return next(filter(is_like, FORMATTERS), CUSTOM)


def _shown(name: str, value: object) -> object:
    if name == "stopping_words":
        return list(map(as_typed, value if isinstance(value, list) else [value]))
    return as_typed(value)
