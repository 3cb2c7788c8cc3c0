"""Warnings about input that is served as it was given, and may not be what was meant."""

import re
from collections.abc import Callable, Iterator, Mapping

from slipway.core.findings import Finding
from slipway.core.text import list_first

SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]{1,40}\|>|</?s>|<(?:bos|eos|(?:start|end)_of_turn)>")
UNUSED_KWARGS = Finding(
    code="unused_field",
    field="chat_template_kwargs",
    message="Only the formatter native reads these. Choose that, or remove them.",
)


def unknown_special_tokens(texts: Mapping[str, str], known: Callable[[str], bool], repo: str) -> Iterator[Finding]:
    """Warns once about special tokens in `texts` (by field) that the tokenizer lacks."""
    fields: dict[str, str] = {}
    for field, text in texts.items():
        for token in SPECIAL_TOKEN.findall(text):
            if not known(token):
                fields.setdefault(token, field)
    if fields:
        yield Finding(
            code="unknown_special_token",
            field=next(iter(fields.values())),
            message=f"The tokenizer of {repo} has no {list_first(list(fields), 6)}, which it will read as plain text. "
            "Use the tokens that the model was trained with.",
        )
