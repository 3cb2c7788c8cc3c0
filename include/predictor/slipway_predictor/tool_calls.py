"""How each family writes a call of a tool, and how transformers' parser reads it."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from slipway.chat.messages import Tool, ToolCall
from slipway.chat.prompts.native import CALL_ID_CHARS

# Skips one JSON object or list, so that a closing mark inside one of its strings does not end the call.
# It is optional because transformers matches a closing a second time, from where it was found.
_AFTER_JSON = r'(?:\G(?=\[?\s*\{)([{\[](?:"(?:\\.|[^"\\])*+"|[^"{}\[\]]++|(?1))*+[}\]])\K)?+'
_NAME = r"(?P<name>[\w.:-]+)"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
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


class Spelling(NamedTuple):
    """A call whose arguments are JSON, exactly: `before`, the name, `between`, the arguments, `after`."""

    before: str
    between: str
    after: str
    separator: str = "\n"

    @property
    def field(self) -> dict[str, Any]:
        """Leaves the arguments as they were written."""
        return {
            "open_pattern": re.escape(self.before) + _NAME + re.escape(self.between),
            "close_pattern": _AFTER_JSON + re.escape(self.after),
            "transform": _NAMED,
        }


class Form(NamedTuple):
    name: str
    openings: tuple[str, ...]
    """One of these begins the first call."""
    field: Mapping[str, Any]
    spelling: Spelling | None = None
    """Only a form that has one can be constrained."""
    only_at_start: bool = False
    """Its opening may also be ordinary text, so it counts only as the start of a reply."""
    closings: tuple[str, ...] = ()
    """What the model writes to wait for results."""


def _json(opening: str, closing: str = "") -> dict[str, Any]:
    """The name is inside the JSON, which may also be a list of calls."""
    return {"open_pattern": opening + r"\s*", "close_pattern": _AFTER_JSON + closing, "content": "json"}


def _tagged(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Each argument is text between tags, and the tool's schema says what type it has."""
    patterns = {"open_pattern": opening, "close_pattern": closing}
    return patterns | {"content": "xml-inline", "content_args": {"tag_pattern": argument}, "transform": _NAMED}


_PLAIN = Spelling('{"name": "', '", "arguments": ', "}")
PLAIN = Form("json", (_PLAIN.before,), _PLAIN.field, _PLAIN, only_at_start=True)
"""For a model that is made to call a tool, and has no form of its own that can be constrained."""

FORMS = (
    Form(
        "hermes",
        ("<tool_call>",),
        _json("<tool_call>", r"(?:\s*</tool_call>)?"),
        Spelling('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    ),
    Form(
        "qwen_xml",
        ("<tool_call>",),
        _tagged(
            rf"<tool_call>\s*<function={_NAME}>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    Form(
        "glm",
        ("<tool_call>",),
        _tagged(
            rf"<tool_call>\s*{_NAME}",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        closings=("<|observation|>",),
    ),
    Form(
        "mistral",
        ("[TOOL_CALLS]",),
        _json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]") | {"transform": _NAMED},
        Spelling("[TOOL_CALLS]", "[ARGS]", "", separator=""),
    ),
    Form("mistral_list", ("[TOOL_CALLS]",), _json(r"\[TOOL_CALLS\]")),
    Form(
        "gemma",
        ("<|tool_call>",),
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        closings=("<|tool_response>",),
    ),
    Form(
        "pythonic",
        ("<|tool_call_start|>",),
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    ),
    Form(
        "llama3",
        ('{"name"', '{"type": "function"', "<|python_tag|>"),
        _json(r"(?:<\|python_tag\|>|[;,]\s*)?(?=\{)"),
        Spelling('{"name": "', '", "parameters": ', "}", separator="; "),
        only_at_start=True,
        closings=("<|eom_id|>",),
    ),
)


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
