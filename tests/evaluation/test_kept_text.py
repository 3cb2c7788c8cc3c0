"""An agent's kept conversation is the same case, whichever API it came by."""

import json

import pytest

from slipway.core.errors import SlipwayError
from slipway.evaluation.suites.cases import stored_cases
from slipway.evaluation.suites.reader import read_suite
from slipway.serving.kept_text import KeptText, StoredText

TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
QUESTION = {"role": "user", "content": "Is it cold?"}
CHAT = {
    "messages": [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c1", "content": "No data"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
}
RESPONSE = {
    "input": [
        QUESTION,
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "function_call_output", "call_id": "c1", "output": "No data"},
    ],
    "tools": [{"type": "function", **TOOL}],
    "tool_choice": {"type": "function", "name": "weather"},
}
PIECES = ({"name": "weather", "arguments": '{"city": '}, {"arguments": '"Oslo"}'})


def kept(path, request, *answers):
    events = "".join(f"data: {json.dumps(each)}\n\n" for each in answers) + "data: [DONE]\n\n"
    response = events if len(answers) > 1 else json.dumps(answers[0])
    return KeptText.of(StoredText(path=f"/openai/v1/{path}", request=json.dumps(request), response=response))


def as_case(chat):
    return next(stored_cases(read_suite(json.dumps(chat | {"expected": "x"}).encode(), "").stored.splitlines()))


@pytest.mark.parametrize(
    ("path", "asked", "answers"),
    [
        ("chat/completions", CHAT, [{"choices": [{"index": 0, "message": {"tool_calls": [{"function": CALL}]}}]}]),
        (
            "chat/completions",
            CHAT,
            [{"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, "function": each}]}}]} for each in PIECES],
        ),
        ("responses", RESPONSE, [{"output": [{"type": "function_call", **CALL}]}]),
    ],
)
def test_its_tools_and_calls_are_kept(path, asked, answers):
    text = kept(path, asked, *answers)
    assert (text.tool_calls, as_case(text.chat)) == ((CALL,), as_case(CHAT))
    assert text.turns[1][1] == text.turns[-1][1] == 'weather({"city": "Oslo"})'


def test_text_of_a_newer_format_says_to_upgrade():
    with pytest.raises(SlipwayError, match="Upgrade"):
        StoredText.read(b'{"format_version": 99, "path": "", "request": "", "response": ""}')
