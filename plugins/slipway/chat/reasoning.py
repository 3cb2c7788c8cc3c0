"""Tells a thinking model's reasoning from its reply."""

import re
from collections.abc import Iterator

_HARMONY_REPLY = r"(<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
# How each family opens its reasoning, and the pattern that closes it.
_MARKS = {
    "<think>": "</think>",
    "[THINK]": r"\[/THINK\]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": r"<channel\|>",
    "<|channel|>analysis<|message|>": _HARMONY_REPLY,
    "<|channel|>": _HARMONY_REPLY,
}


def left_open(prompt: str) -> str:
    """The opening mark that a prompt ends with, if any. What the model writes then begins as reasoning."""
    return next((opening for opening in _MARKS if prompt.rstrip().endswith(opening)), "")


def spelt_marks() -> Iterator[tuple[str, str]]:
    """Each opening mark, with its closing as a model writes it in full."""
    for opening, closing in _MARKS.items():
        yield opening, re.sub(r"\\|[()?]", "", closing)


def may_yet_open(text: str) -> bool:
    return any(opening.startswith(text.lstrip()) for opening in _MARKS)


def find_reasoning(text: str) -> tuple[slice | None, int]:
    """Where the reasoning is, if the text begins with any, and where the reply starts.

    Reasoning that is never closed leaves no reply.
    """
    start = len(text) - len(text.lstrip())
    for opening, closing in _MARKS.items():
        if text.startswith(opening, start):
            closed = re.compile(rf"{closing}\s*").search(text, start)
            end, reply_start = closed.span() if closed else (len(text), len(text))
            return slice(start + len(opening), end), reply_start
    return None, 0


def is_only_reasoning(text: str) -> bool:
    reasoning, reply_start = find_reasoning(text)
    return reasoning is not None and reply_start == len(text)
