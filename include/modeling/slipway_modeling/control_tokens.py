"""Keeps a control token that a user has typed from being one."""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from slipway.chat.prompts.pieces import MarkedText

# Some families do not flag these as special, such as DeepSeek's roles and Qwen's tags.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|</?(\w+:)?(think|tool)\w*>")
_BRACKETED = re.compile(r"\s*[<\[].+[>\]]\s*")
_PRIVATE_USE = range(0xF0000, 0xFFFFE)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest first, as a tokenizer matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    def __init__(self, tokenizer: Any, templates: str, rows: int) -> None:
        """Added tokens that are only words, white space or HTML are ordinary text, unless `templates` use them.

        One that is past the model's `rows` counts too. Typed by a user, it would otherwise be lost.
        """
        self._tokenizer = tokenizer
        self.by_id: dict[int, str] = {
            index: text
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if len((text := token.content).strip()) > 2  # A pad token may be a plain "!".
            and (
                token.special
                or index >= rows
                or _LOOKS_LIKE_CONTROL.fullmatch(text)
                or (_BRACKETED.fullmatch(text) and text in templates)
            )
        }
        unknown = getattr(tokenizer.model, "unk_token", None) or "<unk>"
        self._unknown = tokenizer.token_to_id(unknown)

    def tokenize(self, text: MarkedText) -> Any:
        """As one string, since a token can span two pieces. Only a text with a forged token takes the second way."""
        encoding = self._tokenizer.encode(text.text, add_special_tokens=False)
        found = (
            (index, encoding.token_to_chars(place)) for place, index in enumerate(encoding.ids) if index in self.by_id
        )
        if not any(self._is_forged(index, text[slice(*span)]) for index, span in found):
            return encoding
        aliases, pattern, tokenizer = self._renamed
        pieces = (
            piece.text if piece.from_user else pattern.sub(lambda token: aliases[token[0]], piece.text)
            for piece in text.pieces
        )
        return tokenizer.encode("".join(pieces), add_special_tokens=False)

    def _is_forged(self, index: int, span: MarkedText) -> bool:
        if index == self._unknown and self.by_id[index] not in span.text:
            return False  # A character that the vocabulary lacks.
        # A control token may take in the white space around it.
        return span[len(span) - len(span.text.lstrip()) : len(span.text.rstrip())].is_from_user

    @cached_property
    def _renamed(self) -> tuple[dict[str, str], re.Pattern[str], Any]:
        """A copy of the tokenizer in which each control token has its id, and a secret spelling of the same length."""
        aliases = {text: "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in text) for text in self.by_id.values()}
        file = json.loads(self._tokenizer.to_str())
        for token in file["added_tokens"]:
            if token["content"] in aliases:
                token |= {"content": aliases[token["content"]], "normalized": False}
        model = file["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(text, text): index for text, index in model["vocab"].items()}
        else:
            model["vocab"] = [(aliases.get(text, text), score) for text, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        return aliases, any_of(aliases), Tokenizer.from_str(json.dumps(file))
