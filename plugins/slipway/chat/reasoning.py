"""Tells a thinking model's reasoning from its reply."""

_HARMONY_REPLY = "<|channel|>final<|message|>"
_HARMONY_CLOSINGS = (f"<|end|><|start|>assistant{_HARMONY_REPLY}", _HARMONY_REPLY)
MARKS = {
    "<think>": ("</think>",),
    "[THINK]": ("[/THINK]",),
    "<seed:think>": ("</seed:think>",),
    "<|channel>thought": ("<channel|>",),
    "<|channel|>analysis<|message|>": _HARMONY_CLOSINGS,
    "<|channel|>": _HARMONY_CLOSINGS,
}
"""How each family opens its reasoning, and how it may close it. The first closing is the usual one."""


def left_open(prompt: str) -> str:
    """The opening mark that a prompt ends with, if any. What the model writes then begins as reasoning."""
    return next((opening for opening in MARKS if prompt.rstrip().endswith(opening)), "")


def opening_of(text: str) -> str | None:
    return next((opening for opening in MARKS if text.lstrip().startswith(opening)), None)


def may_yet_open(text: str) -> bool:
    """Whether more text could change how it opens."""
    begun = text.lstrip()
    return any(mark.startswith(begun) and mark != begun for mark in (*MARKS, _HARMONY_REPLY))


def is_only_reasoning(text: str) -> bool:
    """Reasoning that is never closed leaves no reply."""
    if not (opening := opening_of(text)):
        return False
    return not any(text.partition(closing)[2].strip() for closing in MARKS[opening])
