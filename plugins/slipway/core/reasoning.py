"""Tells a thinking model's reasoning from its reply."""

# How each family opens its reasoning, and closes it.
_MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>": "<|channel|>final<|message|>",
}


def left_open(prompt: str) -> str:
    """The opening mark that a prompt ends with, if any. What the model writes then begins as reasoning."""
    return next((opening for opening in _MARKS if prompt.rstrip().endswith(opening)), "")


def may_yet_open(text: str) -> bool:
    return any(opening.startswith(text.lstrip()) for opening in _MARKS)


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The reasoning, if the text begins with any, and the reply. Reasoning that is never closed leaves no reply."""
    for opening, closing in _MARKS.items():
        if text.lstrip().startswith(opening):
            reasoning, _, reply = text.lstrip().partition(closing)
            return reasoning.removeprefix(opening).strip(), reply.lstrip()
    return None, text
