"""Normalizes the many ways of writing a submission into the fields of `Submission`."""

import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from slipway.chat.formatter import DEFAULT_PRESET, FORMATTERS, PLACEHOLDERS, PRESETS, Formatter, preset
from slipway.core.findings import Finding
from slipway.core.frozen import Frozen
from slipway.core.text import did_you_mean, printable, quote, shorten
from slipway.submission.generation import MAX_STOP_WORD_CHARS, GenerationParams
from slipway.submission.intake.limits import OLD_RECORD_KEYS, check_limits
from slipway.submission.intake.mistakes import (
    SPECIAL_TOKEN,
    STOP_WORDS,
    advice_on,
    repair_stop_words,
    repair_template,
    split_joined,
)
from slipway.submission.intake.parse import read_literal
from slipway.submission.intake.repo_names import read_repo_name
from slipway.submission.model import AUTO, PROFILE_CHOICES, Submission

_TOP_LEVEL_KEYS = [*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields]
_IN_ANY_FORMAT = {"<s>", "</s>", "<bos>", "<eos>", "<|begin_of_text|>", "<|endoftext|>"}
_NUMBERS = ("max_latency_s", "min_replicas", "max_replicas")


def _blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _keyword(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip().lower()


class Normalizer:
    """Holds the normalized `fields`, and the `errors` and `warnings` that were found."""

    def __init__(self, conf: Mapping[Any, Any], is_folder: Callable[[str], bool]) -> None:
        self.errors: list[Finding] = []
        self.warnings: list[Finding] = []
        if conf.keys() & OLD_RECORD_KEYS - {"status", "timestamp"}:  # Every record has those two.
            message = f"Ignored what the old platform had added: {', '.join(sorted(conf.keys() & OLD_RECORD_KEYS))}."
            self.warnings.append(Finding(code="ignored_fields", field=None, message=message))
        self._top = self._known({k: v for k, v in conf.items() if k not in OLD_RECORD_KEYS}, _TOP_LEVEL_KEYS, "")
        self.fields: dict[str, Any] = {
            name: str(value).strip() if type(value) in (str, int) and name not in _NUMBERS else value
            for name, value in self._top.items()
            if name in Submission.model_fields
        }
        self.fields["generation_params"] = self._generation_params()
        self.fields.pop("formatter", None)
        if formatter := self._formatter("formatter"):
            self.fields.pop("truncate_by_message", None)
            self.fields |= {"formatter": formatter} if formatter.keys() >= PLACEHOLDERS.keys() else formatter
        if kwargs := self.fields.get(field := "chat_template_kwargs"):
            self.fields[field] = self._unwrapped(field, kwargs) or {}
        for field in ("evals", "labels"):
            if given := self.fields.get(field):
                self.fields[field] = self._unwrapped(field, given)
        if self.fields.pop("reward_formatter", None):
            self.fields["reward_formatter"] = preset().model_dump() | self._formatter("reward_formatter")
        if isinstance(profile := self.fields.get("profile"), str):
            self.fields["profile"] = self._one_of("profile", profile, "profile", PROFILE_CHOICES) or AUTO
        for kind in ("model", "base", "reward"):
            self._name_repo(kind, is_folder)

    def _refuse(self, field: str, message: str) -> None:
        self.errors.append(Finding.invalid(field, message))

    def _one_of(self, field: str, typed: str, noun: str, choices: Collection[str], others: str = "") -> str | None:
        if (word := _keyword(typed)) in choices:
            return word
        advice = f"{did_you_mean(word, choices)} Use one of {', '.join(choices)}{others}.".lstrip()
        self._refuse(field, f"{quote(typed)} is not a {noun}. {advice}")
        return None

    def _known(self, given: Mapping[Any, Any], keys: Collection[str], path: str) -> dict[str, Any]:
        """Drops blank values, and reports unknown keys."""
        known = {}
        for key, value in given.items():
            if key not in keys:
                name = printable(shorten(str(key), 60))
                self._refuse(path + name, f"There is no such field. {advice_on(name, keys)}")
            elif key in PLACEHOLDERS:
                # At the top level, "" is a form field that was left empty. Inside a formatter, it is an empty template.
                if value is not None and (path or value != ""):
                    known[key] = value
            elif key == "stopping_words":
                if (words := self._stop_words(value)) is not None:
                    known[key] = words
            elif not _blank(value):
                known[key] = value
        return known

    def _unwrapped(self, field: str, value: object) -> object:
        """A form's text box gives an object or a list as text."""
        if not isinstance(value, str) or not isinstance(read := read_literal(value), dict | list):
            return value
        if problem := check_limits(read):
            self._refuse(field, problem.message)
            return None
        return read

    def _stop_words(self, value: object) -> object:
        field = STOP_WORDS
        value = self._unwrapped(field, value)
        if isinstance(value, str):
            return self._stop_words_in_text(value) if value else None
        if isinstance(value, list) and any(word in ("", None) for word in value):
            message = "An empty stop word would end every reply at once, so it is left out."
            self.warnings.append(Finding(code="empty_stop_word", field=field, message=message))
            value = [word for word in value if word not in ("", None)] or None
        if isinstance(value, list) and all(
            isinstance(word, str) and len(word) <= MAX_STOP_WORD_CHARS for word in value
        ):
            return repair_stop_words(value, self.warnings.append)
        return value

    def _stop_words_in_text(self, text: str) -> object:
        if text.lstrip().startswith(('["', "['")):
            self._refuse(STOP_WORDS, f'{quote(text)} is not a whole list. Write it as JSON: ["\\n", "User:"].')
            return [text]
        words = self._stop_words([text])
        if words == [text] and len(split_joined(text)) > 1:
            message = f'{quote(text)} may be one stop word or several. Write a JSON list: ["a, b"] or ["a", "b"].'
            self._refuse(STOP_WORDS, message)
        return words

    def _object(self, field: str, value: object, model: type[Frozen]) -> dict[str, Any]:
        if value is None or isinstance(value, dict):
            return self._known(value or {}, model.model_fields, f"{field}.")
        self._refuse(field, f"Expected an object, but found {quote(value)}.")
        return {}

    def _with_top_level(self, field: str, nested: dict[str, Any], model: type[Frozen]) -> dict[str, Any]:
        flat = {name: value for name, value in self._top.items() if name in model.model_fields}
        for name in sorted(flat.keys() & nested.keys()):
            if not _same(model, name, flat[name], nested[name]):
                self._refuse(
                    f"{field}.{name}",
                    f"Given as {quote(nested[name])} here and as {quote(flat[name])} at the top level. Keep one.",
                )
        return flat | nested

    def _generation_params(self) -> dict[str, Any]:
        field = "generation_params"
        nested = self._object(field, self._unwrapped(field, self._top.get(field)), GenerationParams)
        return self._with_top_level(field, nested, GenerationParams)

    def _formatter(self, field: str) -> dict[str, Any]:
        """With all five templates if a preset or any template was given. Otherwise only what was given."""
        value, name = self._unwrapped(field, self._top.get(field)), None
        if isinstance(value, str):
            name, value = self._one_of(field, value, "preset", FORMATTERS, ", or templates") or DEFAULT_PRESET, None
        given = self._object(field, value, Formatter)
        given = self._with_top_level(field, given, Formatter) if field == "formatter" else given
        templates = {key: text for key, text in given.items() if key in PLACEHOLDERS and isinstance(text, str)}
        templates = {
            key: repair_template(f"{field}.{key}", text, self.warnings.append) for key, text in templates.items()
        }
        if not name and given.keys() <= {"truncate_by_message"}:
            return given
        return preset(name or self._preset_for(field, templates)).model_dump() | given | templates

    def _preset_for(self, field: str, templates: dict[str, str]) -> str:
        """The one that has the templates that were not given."""
        name = next((each for each in PRESETS if templates.items() <= preset(each).templates().items()), None)
        if not templates or not (missing := ", ".join(key for key in PLACEHOLDERS if key not in templates)):
            return DEFAULT_PRESET
        if not name and set(SPECIAL_TOKEN.findall(" ".join(templates.values()))) - _IN_ANY_FORMAT:
            message = f"{missing}: not given, and the others belong to no preset. Give all five, or name a preset."
            self._refuse(field, message)
        else:
            message = f'{missing}: not given, so taken from {name or DEFAULT_PRESET}. Write "" for an empty template.'
            self.warnings.append(Finding(code="missing_template", field=field, message=message))
        return name or DEFAULT_PRESET

    def _name_repo(self, kind: str, is_folder: Callable[[str], bool]) -> None:
        field, revision_field = f"{kind}_repo", f"{kind}_revision"
        typed = self.fields.get(field)
        if not isinstance(typed, str) or is_folder(typed):
            return
        try:
            self.fields[field], revision = read_repo_name(typed)
        except ValueError as error:
            self._refuse(field, str(error))
            return
        if revision and self.fields.setdefault(revision_field, revision) != revision:
            self._refuse(revision_field, f"The URL in {field} names another revision, {quote(revision)}. Keep one.")


def _same(model: type[Frozen], name: str, one: object, other: object) -> bool:
    """Compare as the field's type, for which "0.9" and 0.9 are one value."""
    adapter: TypeAdapter[Any] = TypeAdapter(model.model_fields[name].annotation or object)
    try:
        return bool(adapter.validate_python(one) == adapter.validate_python(other))
    except ValidationError:
        return one == other
