"""Turns promptfoo's tests into plain records. What would change a grade, and is not supported, is refused."""

import json
import re
from collections.abc import Mapping
from typing import Any

from slipway.core.text import list_first, quote
from slipway.evaluation.suites.records import PROMPTFOO_COLUMN, QUESTION_KEYS

_VARIABLE = re.compile(r"\{\{\s*+([\w-]++)\s*+\}\}")
_SHORTHAND = re.compile(
    r"(is-json|not-is-json|[a-z]+-(?:json|html|sql|xml|refusal))|([a-z][a-z0-9-]*)(?:\([\d.]+\))?:(.*)", re.DOTALL
)
_UNSUPPORTED = ("threshold", "options", "provider", "providerOutput", "assertScoringFunction", "prefix", "suffix")


def as_text(value: object) -> str:
    """As it was written."""
    if isinstance(value, dict | list):
        raise ValueError(f"Expected text, but found {'a list' if isinstance(value, list) else 'an object'}")
    return json.dumps(value) if isinstance(value, bool) else "" if value is None else str(value)


def from_row(row: dict[str, str]) -> dict[str, Any]:
    """A row with `__expected` columns. The columns without underscores are its variables."""
    test: dict[str, Any] = {"vars": {name: cell for name, cell in row.items() if not name.startswith("__")}}
    test["assert"] = [_assertion(cell) for name, cell in row.items() if name.startswith(PROMPTFOO_COLUMN) and cell]
    return test | {
        name[2:]: row[name] for name in ("__description", *(f"__{key}" for key in _UNSUPPORTED)) if row.get(name)
    }


def _assertion(cell: str) -> dict[str, Any]:
    if not (found := _SHORTHAND.fullmatch(cell)):
        return {"type": "equals", "value": cell}
    name = found[1] or found[2]
    return {"type": "llm-rubric" if name == "grade" else name, "value": (found[3] or "").strip() or None}


def as_record(test: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """With the config's `defaultTest` and `prompts` applied. Any other record comes back as it is."""
    default = _object(config.get("defaultTest"), "defaultTest")
    if used := [key for key in _UNSUPPORTED if test.get(key) or default.get(key)]:
        raise ValueError(f"`{used[0]}` is not supported. Remove it")
    variables = _object(default.get("vars"), "vars") | _object(test.get("vars"), "vars")
    record = {key: value for key, value in test.items() if key not in ("vars", "metadata")}
    if assertions := [*_list(default.get("assert")), *_list(test.get("assert"))]:
        record["assert"] = _rendered(assertions, variables) if variables else assertions
    if variables and not record.keys() & set(QUESTION_KEYS):
        record |= _question(variables, config.get("prompts"))
    return record


def _question(variables: dict[str, Any], prompts: object) -> dict[str, Any]:
    if not prompts:
        if len(variables) > 1:
            names = list_first(list(map(quote, variables)))
            raise ValueError(f"It has the variables {names}, and there are no `prompts` to put them in. Add one prompt")
        return {"input": _value(*next(iter(variables.items())))}
    if len(listed := _list(prompts)) > 1:
        raise ValueError("There are several `prompts`, and a suite has one. Keep the one that your app sends")
    prompt = listed[0].get("raw", listed[0].get("id")) if isinstance(listed[0], dict) else listed[0]
    if isinstance(prompt, str) and re.match(r'\s*\[\s*\{\s*"', prompt):
        prompt = json.loads(prompt)
    return {"messages" if isinstance(prompt, list) else "input": _rendered(prompt, variables)}


def _rendered(value: Any, variables: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_rendered(each, variables) for each in value]
    if isinstance(value, dict):
        return {key: _rendered(each, variables) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if value.startswith("file://") or re.search(r"\{[{%]", _VARIABLE.sub("", value)):
        raise ValueError(f"{quote(value)} names a file, or has more than plain {{{{variables}}}}. Write it out")
    return _VARIABLE.sub(lambda found: _value(found[1], variables.get(found[1])), value)


def _value(name: str, value: object) -> str:
    if value is None:
        raise ValueError(f"The variable {quote(name)} has no value. Give it one")
    if isinstance(value, dict | list) or as_text(value).startswith("file://"):
        raise ValueError(f"The variable {quote(name)} is not plain text. Write a test for each value")
    return as_text(value)


def _object(value: object, name: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"`{name}` is not an object, and other files are not followed. Write it out")
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
