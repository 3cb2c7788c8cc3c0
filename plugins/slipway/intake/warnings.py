"""Warnings about input that is legal but probably not what was meant. Nothing is changed."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slipway.core.findings import Finding
from slipway.core.text import list_first

_STOP_WORDS = "generation_params.stopping_words"
_SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]{1,40}\|>|</?s>|<(?:bos|eos|(?:start|end)_of_turn)>")


def find_warnings(fields: Mapping[str, Any]) -> Iterator[Finding]:
    """Works on fields before validation, so that a refused submission gets its warnings too."""
    words = fields["generation_params"].get("stopping_words", [])
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        yield from _in_stop_words(words)
    for path in ("formatter", "reward_formatter"):
        for name, template in fields.get(path, {}).items():
            if isinstance(template, str) and name.endswith("_template"):
                yield from _in_template(f"{path}.{name}", template)


def unknown_special_tokens(texts: Mapping[str, str], known: Callable[[str], bool], repo: str) -> Iterator[Finding]:
    """Warns once about special tokens in `texts` (by field) that the tokenizer lacks."""
    fields: dict[str, str] = {}
    for field, text in texts.items():
        for token in _SPECIAL_TOKEN.findall(text):
            if not known(token):
                fields.setdefault(token, field)
    if fields:
        yield Finding(
            code="unknown_special_token",
            field=next(iter(fields.values())),
            message=f"The tokenizer of {repo} has no {list_first(list(fields), 6)}, which it will read as plain text. "
            "Use the tokens that the model was trained with.",
        )


def _in_stop_words(words: list[str]) -> Iterator[Finding]:
    meant = [_without_list_syntax(word) for word in words]
    if meant != words:
        yield Finding(
            code="pasted_stop_words",
            field=_STOP_WORDS,
            message="The trailing commas or quotes look pasted, and stop words are matched byte for byte. "
            f"You probably meant {json.dumps(meant, ensure_ascii=False)}.",
        )
    elif len(words) == 1 and len(parts := [part.strip(" ") for part in words[0].split(",") if part.strip(" ")]) > 1:
        yield Finding(
            code="joined_stop_words",
            field=_STOP_WORDS,
            message="This is one stop word, with its commas. "
            f"If you meant several, write them as a list: {json.dumps(parts, ensure_ascii=False)}.",
        )
    if any("\\n" in word for word in words):
        yield _typed_newline(_STOP_WORDS)


def _without_list_syntax(word: str) -> str:
    bare = word.rstrip(" ").removesuffix(",") if len(word.rstrip(" ")) > 1 and word.rstrip(" ")[-1] == "," else word
    quoted = re.fullmatch(r""" *(?:'(.+)'|"(.+)"|\u201c(.+)\u201d|\u2018(.+)\u2019)""", bare, re.DOTALL)
    return next(filter(None, quoted.groups())) if quoted else bare


def _in_template(field: str, template: str) -> Iterator[Finding]:
    if "\\\n" in template:
        message = "A backslash stands before a line end, and the model will see it. Remove it unless it is meant."
        yield Finding(code="backslash_before_newline", field=field, message=message)
    if "\\n" in template:
        yield _typed_newline(field)
    if field.endswith((".bot_template", ".user_template")) and "{message}" not in template:
        message = "The template has no {message}, so the model will not see what was said. Add it."
        yield Finding(code="no_message", field=field, message=message)


def _typed_newline(field: str) -> Finding:
    message = "This holds a backslash and an n, not a line end. Type a real line end, or use double quotes in YAML."
    return Finding(code="typed_newline", field=field, message=message)
