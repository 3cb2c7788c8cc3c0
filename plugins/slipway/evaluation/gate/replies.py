"""Checks replies for being empty, repetitive or only reasoning."""

import re
from collections import Counter
from collections.abc import Sequence

from slipway.chat.reasoning import is_only_reasoning


def is_degenerate(reply: str) -> bool:
    """One token over and over, with or without spaces."""
    words = reply.split()
    if len(words) >= 6 and Counter(words).most_common(1)[0][1] >= 0.8 * len(words):
        return True
    repeats = re.finditer(r"(.{1,20}?)\1{5,}", solid := "".join(words)[:2000])
    return len(solid) >= 12 and any(len(found[0]) >= 0.8 * len(solid) for found in repeats)


def find_fault(replies: Sequence[str]) -> tuple[str, str] | None:
    """What is wrong with most of these replies, and the remedy."""
    empty = sum(not reply.strip() for reply in replies)
    degenerate = sum(map(is_degenerate, replies))
    thinking = sum(map(is_only_reasoning, replies))
    if 2 * (empty + degenerate + thinking) <= len(replies):
        return None
    if thinking >= max(empty, degenerate):
        remedy = (
            "Turn thinking off: choose the formatter native, and leave enable_thinking false in chat_template_kwargs. "
            "If the model always thinks, raise max_output_tokens."
        )
        return f"Of {len(replies)} replies, {thinking} were only reasoning, such as <think>, with no answer.", remedy
    found = f"Of {len(replies)} replies, {empty} were empty and {degenerate} repeated one token."
    if empty >= degenerate:
        return found, "Check that the templates are the model's own, and that no stop word begins its replies."
    return found, "Check the weights, the templates and the penalties, or choose a finer profile."
