"""Reads a suite from the files that people have. `compare` reads its conversations from the same ones."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import Any, get_args

from pydantic import ValidationError

from slipway.chat.images import MAX_REQUEST_BYTES
from slipway.chat.protocol import Conversation, Turn
from slipway.core.errors import SlipwayError
from slipway.core.text import did_you_mean, list_first, printable, quote, shorten
from slipway.evaluation.suites import promptfoo
from slipway.evaluation.suites.cases import (
    MAX_CASES,
    MAX_SUITE_BYTES,
    Assertion,
    Case,
    GraderName,
    SuiteFile,
    bad_suite,
    header_line,
)
from slipway.evaluation.suites.graders import Patterns
from slipway.evaluation.suites.promptfoo import as_text
from slipway.evaluation.suites.records import ANSWER_KEYS, PROMPTFOO_COLUMN, QUESTION_KEYS, Record, read_records

_PASSED_ON = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_USED = {*QUESTION_KEYS, *ANSWER_KEYS, *_PASSED_ON, "system", "assert", "description"}
_JSON_COLUMNS = ("messages", "tools", "assert", "response_format")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_GRADERS = [name for name in get_args(GraderName) if name != "expected"]
_MAX_DEPTH, _MAX_ASSERTIONS = 64, 64
_LONG_ANSWER_CHARS = 200


def read_suite(data: bytes, filename: str, judge: str | None = None) -> SuiteFile:
    """`judge` takes the place of one that the file names."""
    lines, count, long_answers, unused, patterns = io.BytesIO(), 0, 0, Counter[str](), Patterns()
    for count, record in enumerate(read_records(data, filename), 1):
        if count > MAX_CASES or lines.tell() > 2 * MAX_SUITE_BYTES:
            limits = f"{MAX_CASES:,} cases, and {2 * MAX_SUITE_BYTES >> 20} MiB with its prompt filled in"
            raise bad_suite(f"A suite may have {limits}.", "Split it, or take a sample.")
        with _naming(record, count):
            judge, fields = judge or as_text(record.config.get("judge")) or None, _fields(record)
            request, reference = _request(fields)
            case = Case(
                request=request,
                assertions=_assertions(fields, reference),
                description=as_text(fields.get("description")),
            )
            for assertion in case.assertions:
                patterns.check(assertion)
                if assertion.type == "llm-rubric" and not judge:
                    raise ValueError("llm-rubric needs a judge. Name a deployed submission with --judge")
        lines.write(case.model_dump_json(exclude_defaults=True).encode() + b"\n")
        unused.update(map(str, fields.keys() - _USED))
        long_answers += any(
            each.type == "expected" and len(each.value) > _LONG_ANSWER_CHARS for each in case.assertions
        )
    if not count:
        raise bad_suite("The file has no cases.", "Check that it is the right file.")
    warnings = [f"Not used: {printable(list_first(sorted(unused), 10))}."] if unused else []
    if 2 * long_answers > count:
        warnings.append("Most expected answers are long, and a reply passes only if it is the same. Consider `assert`.")
    return SuiteFile(header_line(judge) + lines.getvalue(), count, judge, tuple(warnings))


def read_conversations(data: bytes, filename: str, most: int) -> list[Conversation]:
    """The first ones. They need no answers, and may also be plain messages or KServe's conversations."""
    conversations = []
    for number, record in enumerate(islice(read_records(data, filename), most), 1):
        with _naming(record, number):
            conversations.append(_conversation(record))
    if not conversations:
        raise bad_suite("The file has no conversations.", "Check that it is the right file.")
    return conversations


def _conversation(record: Record) -> Conversation:
    if isinstance(value := record.value, str):
        return Conversation(chat_history=(Turn(sender="User", message=value),))
    keys = set(value) if isinstance(value, dict) and not record.is_row else set()
    # Beside an answer, `prompt` is a question, and not a conversation's scene.
    if keys & Conversation.model_fields.keys() and not keys & {*ANSWER_KEYS, "assert"}:
        return Conversation.model_validate(value)
    request, _ = _request(_fields(record))
    if "tools" in request or any(each["role"] == "tool" or "tool_calls" in each for each in request["messages"]):
        raise ValueError("A comparison cannot use tools. Use `slipway eval` for that")
    senders = {"user": "User", "assistant": "Bot"}
    messages = [(senders.get(each["role"]), each["content"]) for each in request["messages"]]
    return Conversation(
        memory="\n\n".join(text for sender, text in messages if not sender),
        chat_history=tuple(Turn(sender=sender, message=text) for sender, text in messages if sender),
    )


@contextmanager
def _naming(record: Record, number: int) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{shorten('.'.join(map(str, first['loc'])))}: {first['msg']}"
    except SlipwayError as error:
        problem = error.message
    except (ValueError, RecursionError) as error:
        problem = str(error)
    else:
        return
    raise bad_suite(f"Line {record.line} (case {number}): {printable(problem).rstrip('.')}.", "")


def _fields(record: Record) -> dict[str, Any]:
    if not isinstance(fields := record.value, dict):
        raise ValueError('A case is an object, such as {"input": "2 + 2?", "expected": "4"}')
    _check_size([fields, record.config.get("defaultTest"), record.config.get("prompts")])
    return promptfoo.as_record(_from_row(fields) if record.is_row else fields, record.config)


def _from_row(row: dict[str, str]) -> dict[str, Any]:
    cells = {name: cell for name, cell in row.items() if cell and not name.startswith("__")}
    fields = {name: _parsed(cell, name) if name in _JSON_COLUMNS else cell for name, cell in cells.items()}
    if any(name.startswith(PROMPTFOO_COLUMN) for name in row):
        return (fields if fields.keys() & set(QUESTION_KEYS) else {}) | promptfoo.from_row(row)
    for name in cells.keys() & set(ANSWER_KEYS):
        if cells[name].partition(":")[0].removeprefix("not-") in _GRADERS:
            raise ValueError(f"`{name}` is the whole reply, but this looks like a grader. Name the column __expected")
    return fields


def _check_size(value: object) -> None:
    """Before anything else walks it, since YAML's aliases can make a short file endless."""
    pending, size = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        try:
            size += 1 + (len(item.encode()) if isinstance(item, str) else 0)
        except UnicodeEncodeError:
            raise ValueError("It holds half of a UTF-16 surrogate pair. Retype that character") from None
        if size + len(pending) > MAX_REQUEST_BYTES or depth > _MAX_DEPTH:
            raise ValueError(f"A case may have {MAX_REQUEST_BYTES >> 20} MiB, nested {_MAX_DEPTH} deep. Shorten it")
        if isinstance(item, dict | list):
            pending += [(each, depth + 1) for each in ([*item, *item.values()] if isinstance(item, dict) else item)]


def _parsed(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        raise ValueError(f"`{name}` is not JSON. Correct it") from None
    _check_size(value)
    return value


def _plain(value: object) -> Any:
    """With JSON's own types."""
    try:
        return json.loads(json.dumps(value, default=Decimal.__float__, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("It holds a value that JSON does not have, such as NaN. Put that in quotes") from None


def _one_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    if len(given := [key for key in keys if fields.get(key) is not None]) > 1:
        raise ValueError(f"It has both `{given[0]}` and `{given[1]}`. Keep one")
    return fields[given[0]] if given else None


def _request(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """And the last message, if that is the assistant's."""
    question = _one_of(fields, QUESTION_KEYS)
    if not isinstance(question, list) and not as_text(question).strip():
        raise ValueError("It has no `input` and no `messages`. Give one")
    if "functions" in fields:
        raise ValueError("`functions` is OpenAI's older form. Use `tools`")
    system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    given = question if isinstance(question, list) else [{"role": "user", "content": question}]
    messages = list(map(_message, system + given))
    reference = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise ValueError(
            "There is nothing to answer. End it with a user's or a tool's message, or with the reply to one"
        )
    options = {key: _plain(fields[key]) for key in _PASSED_ON if fields.get(key) not in (None, [])}
    return {"messages": messages} | options, reference


def _message(given: object) -> dict[str, Any]:
    if not isinstance(given, dict) or given.get("role") not in _ROLES or "function_call" in given:
        raise ValueError(f"Each message needs a `role` of {', '.join(_ROLES)}, and `content` or `tool_calls`")
    if isinstance(content := given.get("content"), list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ValueError("Only parts that are text are supported. Remove the others")
        content = "\n".join(as_text(part["text"]) for part in content)
    if content is None and not given.get("tool_calls"):
        raise ValueError(f"A message of the {given['role']} has no `content`. Give it")
    message: dict[str, Any] = {"role": given["role"], "content": as_text(content)}
    message |= {key: as_text(given[key]) for key in ("name", "tool_call_id") if given.get(key)}
    for place, (call, parsed) in enumerate(_calls(given.get("tool_calls") or [])):
        function = {"name": parsed["name"], "arguments": json.dumps(parsed["arguments"], ensure_ascii=False)}
        entry = {"id": as_text(call.get("id")) or f"call_{place}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    return message


def _calls(given: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each as it was given, and as its name and parsed arguments."""
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("A tool call needs a `name`, and perhaps `arguments`")
        arguments = function.get("arguments") or {}
        if not isinstance(
            arguments := _parsed(arguments, "arguments") if isinstance(arguments, str) else arguments, dict
        ):
            raise ValueError("A tool call's `arguments` are an object")
        yield call, {"name": function["name"], "arguments": _plain(arguments)}


def _assertions(fields: dict[str, Any], reference: dict[str, Any] | None) -> tuple[Assertion, ...]:
    if given := fields.get("assert"):
        if len(given) > _MAX_ASSERTIONS:
            raise ValueError(f"A case may have {_MAX_ASSERTIONS} assertions. Split it")
        return tuple(map(_assertion, given))
    if isinstance(expected := _one_of(fields, ANSWER_KEYS), dict | list):
        return (Assertion(type="equals", value=_plain(expected)),)
    if isinstance(expected, Decimal) and expected == expected.to_integral_value():  # As pandas writes whole numbers.
        raise ValueError(f"The number {expected} may stand for a reply with or without its point. Put it in quotes")
    if expected is None and reference and "tool_calls" in reference:
        return (Assertion(type="tool-calls", value=[parsed for _, parsed in _calls(reference["tool_calls"])]),)
    if text := as_text(reference["content"] if expected is None and reference else expected).strip():
        return (Assertion(type="expected", value=text),)
    raise ValueError("Nothing says what is right. Give `assert` or `expected`, or end with the assistant's message")


def _assertion(given: object) -> Assertion:
    if not (isinstance(given, dict) and isinstance(written := given.get("type"), str)):
        raise ValueError('Each of `assert` is an object, such as {"type": "contains", "value": "Paris"}')
    if (name := written.removeprefix("not-")) not in _GRADERS:
        advice = f"{did_you_mean(name, _GRADERS)} Use one of {', '.join(_GRADERS)}".lstrip()
        raise ValueError(f"There is no grader {quote(written)}. {advice}")
    if others := [key for key in given if key not in ("type", "value", "metric")]:
        raise ValueError(f"{quote(others[0])} is not supported in an assertion. Remove it")
    value = given.get("value")
    if name == "is-json":
        value = _plain(_parsed(value, "value") if isinstance(value, str) else value)
    elif name == "tool-calls":
        value = [parsed for _, parsed in _calls(value)]
    elif name == "equals" and isinstance(value, dict | list):
        value = _plain(value)
    elif value is None or not ((value := as_text(value)) or name == "equals"):
        raise ValueError(f"{written} needs a `value`. Give it")
    elif value.startswith("file://"):
        raise ValueError("Other files are not followed. Write the value out")
    return Assertion.model_validate({"type": name, "value": value, "negated": name != written})
