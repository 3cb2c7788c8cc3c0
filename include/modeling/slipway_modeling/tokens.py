"""A model's tokenizer. A control token that a user has typed is encoded as plain text."""

import json
import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from slipway.chat.formatter import Formatter
from slipway.chat.prompts.pieces import MarkedText
from slipway.checkpoint.family.dimensions import text_config
from slipway.checkpoint.vocabulary import TEKKEN

# Some families do not flag these as special, such as DeepSeek's roles and Qwen's tags.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|</?(\w+:)?(think|tool)\w*>")
_BRACKETED = re.compile(r"\s*[<\[].+[>\]]\s*")
_IMAGE_TOKEN_KEY = re.compile(r"(image|video|vision|boi|eoi)\w*_token_(id|index)")
_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest first, as a tokenizer matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    def __init__(self, tokenizer: Any, templates: str, rows: int, reserved: Collection[object] = ()) -> None:
        """Added tokens that are only words, white space or HTML are ordinary text, unless `templates` use them.

        One that is past the model's `rows` counts too. Typed by a user, it would otherwise be lost. So does one that
        is `reserved` for images.
        """
        self._tokenizer = tokenizer
        self.by_id: dict[int, str] = {
            index: text
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if len((text := token.content).strip()) > 2  # A pad token may be a plain "!".
            and (
                token.special
                or index >= rows
                or index in reserved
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


def _load(folder: Path) -> Any:
    """A file that defines the whole tokenizer is taken at its word.

    `AutoTokenizer` picks a class by the model's type, and that class may rebuild the file into another tokenizer.
    """
    if (folder / "tokenizer.json").exists():
        return transformers.TokenizersBackend.from_pretrained(folder)
    if (folder / TEKKEN).exists():  # Mistral's own library begins every text with a BOS, and the file does not say so.
        return transformers.TokenizersBackend.from_pretrained(
            folder, bos_token="<s>", eos_token="</s>", add_bos_token=True
        )
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _chat_template(loaded: Any, folder: Path) -> str | None:
    template = loaded.chat_template
    if not template and (path := folder / "chat_template.json").exists():  # A multimodal model's processor has it.
        template = json.loads(path.read_bytes()).get("chat_template")
    return (template.get("default") if isinstance(template, dict) else template) or None


class Tokens:
    def __init__(self, folder: Path, formatter: Formatter | None = None) -> None:
        """An added token that the `formatter` or the chat template uses counts as a control token."""
        loaded = _load(folder)
        self.chat_template = _chat_template(loaded, folder)
        self.named: dict[str, object] = loaded.special_tokens_map
        """`bos_token` and the like, for the chat template."""
        # The bare tokenizer holds no state between calls, so threads can share it.
        self._tokenizer = loaded.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        paths = (folder / "config.json", folder / "generation_config.json")
        configs = [json.loads(path.read_bytes()) for path in paths if path.exists()]
        ends = [loaded.eos_token_id, *(config.get("eos_token_id") for config in (*configs, text_config(configs[0])))]
        listed = (end for given in ends for end in (given if isinstance(given, list) else [given]))
        self.rows: int = text_config(configs[0]).get("vocab_size") or len(loaded)
        """How many tokens the model has an embedding for."""
        self.size: int = self._tokenizer.get_vocab_size()
        self.end_ids = {end for end in listed if isinstance(end, int) and 0 <= end < self.rows}
        """Only those that the model can emit: vLLM fails a request with an id past the vocabulary."""
        self.eos_id: int | None = loaded.eos_token_id
        """The tokenizer's own, with which vLLM ends a constrained reply."""
        sample = self._tokenizer.encode("a")
        # What the tokenizer puts before a text. It is usually a BOS, which tokenizer_config.json may fail to name.
        self._opening: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        self._bos: int | None = self._opening[0] if self._opening else loaded.bos_token_id
        self._word: list[int] = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._word_chars = len(self._tokenizer.decode(self._word, False))
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_by_id: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self.added: dict[str, int] = {token.content: index for index, token in added.items() if index < self.rows}
        self.special = {text: index for index, text in self.special_by_id.items()}
        templates = [self.chat_template or "", *(formatter.templates().values() if formatter else ())]
        for_images = [token for key, token in configs[0].items() if _IMAGE_TOKEN_KEY.fullmatch(key)]
        self._control = ControlTokens(self._tokenizer, "".join(templates), self.rows, for_images)
        self.control = list(self._control.by_id.values())
        self.reserved = len(self._opening)
        """How many tokens `encode` puts before those that `starts` counts."""

    def starts(self, text: MarkedText | str) -> list[int]:
        """The position of each token's first character, for `fit_draft`."""
        encoding = self._tokenize(text)
        return [start for start, _ in encoding.offsets[self._opening_in(encoding.ids) :]]

    def encode(self, prompt: MarkedText | str, *, add_opening: bool = True) -> list[int]:
        """With one BOS, whether the tokenizer adds it or the template does, and never an EOS.

        A model's own template writes all that the model was trained with, and needs no opening added.
        """
        ids = self._with_rows(self._tokenize(prompt))
        if add_opening:
            ids[: self._opening_in(ids)] = self._opening
        while ids[:2] == [self._bos, self._bos]:
            del ids[0]
        return ids or [self._bos if self._bos is not None else min(self.end_ids, default=0)]

    def encode_tail(self, text: MarkedText | str, window: int) -> list[int]:
        """For a classifier: the end of the text, inside the special tokens that the tokenizer puts around it."""
        encoding = self._tokenize(text)
        room = window - self._tokenizer.num_special_tokens_to_add(False)
        encoding.truncate(min(room, len(encoding) - self._opening_in(encoding.ids)), direction="left")
        return self._with_rows(self._tokenizer.post_process(encoding)) or [self._bos or 0]

    def decode(self, ids: list[int], *, continuing: bool) -> str:
        """SentencePiece drops the space that begins a text, so one that is `continuing` is decoded after a word."""
        if not continuing:
            return str(self._tokenizer.decode(ids, False))
        return str(self._tokenizer.decode(self._word + ids, False)[self._word_chars :])

    def bytes_of(self, token: int) -> bytes:
        """Exact even if the token is only a part of a character."""
        text, spelt = self.decode([token], continuing=True), self._tokenizer.id_to_token(token) or ""
        if found := _BYTE_TOKEN.fullmatch(spelt):
            return bytes.fromhex(found[1])
        if "\ufffd" in text and _BYTE_OF.keys() >= set(spelt):
            return bytes(_BYTE_OF[character] for character in spelt)
        return text.encode()

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def continues_bytes(self, token: int) -> bool:
        """A run of byte tokens is decoded as one, so a wrong byte at its end spoils characters that were whole."""
        text = self._tokenizer.id_to_token(token)
        return text is None or bool(_BYTE_TOKEN.fullmatch(text))  # Decoding skips an id that has no token.

    def count_control(self, text: MarkedText) -> Counter[str]:
        by_id = self._control.by_id
        return Counter(by_id[index] for index in self._tokenize(text).ids if index in by_id)

    def special_ids(self, words: Sequence[str]) -> set[int]:
        return {self.added[word] for word in words if word in self.special and word in self.added}

    def _opening_in(self, ids: list[int]) -> int:
        """How many of the first tokens are the tokenizer's own opening, written out by a template."""
        return self.reserved if ids[: self.reserved] == self._opening else 0

    def _tokenize(self, text: MarkedText | str) -> Any:
        """All of a plain string counts as a template's."""
        return self._control.tokenize(MarkedText.from_template(text) if isinstance(text, str) else text)

    def _with_rows(self, encoding: Any) -> list[int]:
        return [index for index in encoding.ids if index < self.rows]
