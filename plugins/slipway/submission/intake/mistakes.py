"""Common mistakes in a submission. One with a single clear meaning is repaired, and the others are explained."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from slipway.core.findings import Finding
from slipway.core.text import did_you_mean, list_first
from slipway.submission.generation import MAX_STOP_WORDS

_MEANT = {
    "max_output_tokens": ("max_tokens", "max_new_tokens", "max_completion_tokens"),
    "stopping_words": ("stop", "stop_words", "stop_sequences", "stop_strings"),
    "model_repo": ("model", "repo", "model_id", "repo_id"),
    "model_revision": ("revision",),
    "base_repo": ("base_model",),
    "profile": ("quantization",),
    "min_replicas": ("replicas",),
}
_ELSEWHERE = {
    "A system message is a part of each request. Remove it.": ("system_prompt", "system", "system_message"),
    "Give an adapter as model_repo, in a submission of its own.": ("adapter", "adapters", "lora", "loras"),
    "Remove it, and set your token with `slipway hub-token set`.": ("hf_token_secret", "token_secret"),
}
STOP_WORDS = "generation_params.stopping_words"
_TYPED_NEWLINE = re.compile(r"(?:\\r)?(?<!\\)\\++n")
_BACKSLASH_BEFORE_NEWLINE = re.compile(r"(?<!\\)\\++\n")
# What people stop at, and ordinary prose has no use for: a line end, a speaker's name, a tag or a rule.
_MARKER = re.compile(r"\s*(?:[^,]+:|<[^,]+>|\[[^,]+\]|#{2,}|-{3,})?\s*")
_QUOTED = re.compile(r""" *(?:'(.+)'|"(.+)"|\u201c(.+)\u201d|\u2018(.+)\u2019)""", re.DOTALL)
Report = Callable[[Finding], None]
SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]{1,40}\|>|</?s>|<(?:bos|eos|(?:start|end)_of_turn)>")
UNUSED_KWARGS = Finding(
    code="unused_field",
    field="chat_template_kwargs",
    message="Only the formatter native reads these. Choose that, or remove them.",
)


def advice_on(name: str, fields: Collection[str]) -> str:
    meant = (f"Did you mean {field}?" for field, names in _MEANT.items() if name in names and field in fields)
    elsewhere = (advice for advice, names in _ELSEWHERE.items() if name in names)
    return next(meant, None) or next(elsewhere, None) or did_you_mean(name, fields) or "Remove it."


def repair_template(field: str, template: str, warn: Report) -> str:
    for code, pattern, found in (
        ("backslash_before_newline", _BACKSLASH_BEFORE_NEWLINE, "a backslash before a line end, and it was removed"),
        ("typed_newline", _TYPED_NEWLINE, "a backslash and an n, which was made a line end"),
    ):
        if (repaired := pattern.sub("\n", template)) != template:
            warn(Finding(code=code, field=field, message=f"This had {found}."))
            template = repaired
    return template


def repair_stop_words(words: list[str], warn: Report) -> list[str]:
    """Adds the words that were meant. Those that were given stay, unless there is no room for both."""
    meant, code, found = words, "", ""
    if (with_line_ends := [_TYPED_NEWLINE.sub("\n", word) for word in meant]) != meant:
        meant, code, found = with_line_ends, "typed_newline", "A backslash and an n stand for a line end"
    if (bare := _without_list_syntax(meant)) != meant:
        meant, code, found = bare, "pasted_stop_words", "The trailing commas or quotes were pasted from a list"
    if len(meant) == 1 and len(parts := split_joined(meant[0])) > 1 and all(map(_MARKER.fullmatch, parts)):
        meant, code, found = parts, "joined_stop_words", "These are several stop words, joined by commas"
    elif meant == words and len(words) == 1 and len(split_joined(words[0])) > 1:
        message = "This is taken as one stop word, with its commas. If you meant several, list each by itself."
        warn(Finding(code="joined_stop_words", field=STOP_WORDS, message=message))
    if set(meant) <= set(words):
        return words
    message = f"{found}, so replies stop at {json.dumps(meant, ensure_ascii=False)} too."
    warn(Finding(code=code, field=STOP_WORDS, message=message))
    both = list(dict.fromkeys([*words, *meant]))
    return both if len(both) <= MAX_STOP_WORDS else meant


def split_joined(word: str) -> list[str]:
    return [_unquoted(part.strip(" ")) for part in word.split(",") if part.strip(" ")]


def _without_list_syntax(words: list[str]) -> list[str]:
    """One word that ends in a comma or is in quotes may be meant as it is, unless what is left is a marker."""
    bare = [_unquoted(re.sub(r"(?<=.), *\Z", "", word, flags=re.DOTALL)) for word in words]
    changed = [after for before, after in zip(words, bare, strict=True) if after != before]
    return bare if len(changed) > 1 or all(map(_MARKER.fullmatch, changed)) else words


def _unquoted(word: str) -> str:
    return next(filter(None, quoted.groups())) if (quoted := _QUOTED.fullmatch(word)) else word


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
