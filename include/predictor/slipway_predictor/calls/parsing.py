"""Reads a model's calls of tools, with transformers' parser."""

import json
import secrets
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from slipway.chat.prompts.rewrites import CALL_ID_CHARS
from slipway.chat.tools import Tool, ToolCall
from slipway_predictor.calls.forms import FORMS, Form

_SAMPLE_TOOL = {
    "name": "get_weather",
    "description": "Gets the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "A city."},
            "days": {"type": "integer", "description": "How many days."},
        },
        "required": ["city", "days"],
    },
}
_SAMPLE_CALL = ToolCall("a" * CALL_ID_CHARS, "get_weather", '{"city": "Oslo", "days": 2}')


class CallReader(NamedTuple):
    form: Form
    tools: Sequence[Tool]
    is_constrained: bool = False
    """A grammar made the model write the form's spelling."""
    only_one: bool = False

    def read(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls, and the text between and after them. There are none unless all are whole and name a tool.

        Only a constrained call can be cut off, as at OpenAI.
        """
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found, rest = self._parse(text)
            calls = [ToolCall(_new_id(), each["name"], self._arguments(each)) for each in found]
            if {call.name for call in calls} <= {tool["name"] for tool in self.tools}:
                return calls[:1] if self.only_one else calls, rest
        return [], text

    def _parse(self, text: str) -> tuple[list[Any], str]:
        field = self.form.spelling.field if self.is_constrained and self.form.spelling else self.form.field
        template = {
            "start_anchor": "\0",
            "fields": {"calls": {**field, "repeats": True}, "rest": {"repeats": True, "join": ""}},
        }
        # With the tools, it would read constrained arguments anew, and they are right as they are.
        parsed = parse_response(text, template, prefix="", tools=None if self.is_constrained else self.tools)
        flat = (each for found in parsed["calls"] for each in (found if isinstance(found, list) else [found]))
        calls = [each.get("function", each) for each in flat]
        return calls, "" if self.is_constrained else parsed.get("rest", "")

    def _arguments(self, call: Any) -> str:
        arguments = call["arguments"] if "arguments" in call else call["parameters"]
        if self.is_constrained:
            return str(arguments)
        if not isinstance(given := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise TypeError("arguments must be an object")
        return json.dumps(given, ensure_ascii=False, allow_nan=False)


def find_form(write_call: Callable[[Tool, ToolCall], str]) -> Form | None:
    """The one that reads back a call as the model's template has written it."""
    written = write_call(_SAMPLE_TOOL, _SAMPLE_CALL)
    for form in FORMS:
        starts = [written.index(opening) for opening in form.openings if opening in written]
        calls, _ = CallReader(form, [_SAMPLE_TOOL]).read(written[min(starts, default=len(written)) :])
        if [(call.name, call.arguments) for call in calls] == [(_SAMPLE_CALL.name, _SAMPLE_CALL.arguments)]:
            return form
    return None


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_CHARS))
