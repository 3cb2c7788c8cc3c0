"""Repairs of a repo's small files, where the repo has one clear meaning. Each is part of the build's recipe."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import json5

from slipway.checkpoint.family.architectures import Architecture
from slipway.checkpoint.family.dimensions import TIED, Dimensions
from slipway.checkpoint.weights.quantized import QUANTIZATION_KEYS, quantization_of
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first, quote
from slipway.hub.repo import Repo

GENERATION_CONFIG = "generation_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MAX_JSON5_BYTES = 4096  # The parser is slow.

Json = dict[str, Any]


class Repair(NamedTuple):
    code: str
    message: str
    """What was found, and what the build has instead."""


class Repairs:
    """Holds a copy of the `config`, the other `files` that were rewritten, and the repairs that were `made`."""

    def __init__(self, config: Json) -> None:
        self.config = copy.copy(config)
        self.text = self.config
        if isinstance(nested := config.get("text_config"), dict):
            self.text = self.config["text_config"] = copy.copy(nested)
        self.files: dict[str, Json] = {}
        self.made: list[Repair] = []

    def note(self, code: str, message: str) -> None:
        self.made.append(Repair(code, message))

    def drop_quantization(self) -> None:
        if quantization_of(self.config):
            for part in self._parts():
                for key in QUANTIZATION_KEYS:
                    part.pop(key, None)
            self.note("stale_quantization", "config.json names a quantization, but the weights are floats. Removed it.")

    def fix_number_types(self, architecture: Architecture) -> None:
        """Tools that rewrite JSON turn 1.0 into 1 and back, and transformers checks the type."""
        sizes = [architecture.aliases.get(key, key) for key in Dimensions.keys_read()]
        floats = {key: float(self.text[key]) for key in architecture.floats if _is_small_int(self.text.get(key))}
        whole = {key: int(size) for key in sizes if isinstance(size := self.text.get(key), float) and size.is_integer()}
        if changed := floats | whole:
            self.text.update(changed)
            self.note("number_types", f"Gave {list_first(list(changed))} in config.json the right type of number.")

    def fit_layer_types(self, layers: int) -> None:
        """After pruning or stacking layers. Where they are not all alike, nobody can tell which were kept."""
        for key in ("layer_types", "mlp_layer_types"):
            kinds = self.text.get(key)
            if isinstance(kinds, list) and len(kinds) not in (0, layers) and kinds.count(kinds[0]) == len(kinds):
                self.text[key] = kinds[:1] * layers
                self.note("layer_types", f"{key} in config.json lists {len(kinds)} layers. Made that {layers}.")

    def match_bias_flags(self, architecture: Architecture, patterns: Collection[str]) -> None:
        for flag, modules in architecture.bias_flags.items():
            biased = {f"{module}.bias" in patterns for module in modules if f"{module}.weight" in patterns}
            if len(biased) == 1 and (found := biased.pop()) != self.text.get(flag, architecture.defaults.get(flag)):
                self.text[flag] = found
                has = "have biases" if found else "have no biases"
                self.note("bias_flags", f"The weights {has}, so set {flag} in config.json to {found}.")

    def untie(self) -> None:
        for part in self._parts():
            part[TIED] = False
        self.note("untied", f"The weights have a head of their own, so set {TIED} in config.json to False.")

    def drop_foreign_token_ids(self, repo: Repo, embeddings: int) -> None:
        """They are often left from another vocabulary. A pad id fails the load, and a stop id every request."""
        generation = self._generation_config(repo)
        for name, part in (*(("config.json", part) for part in self._parts()), (GENERATION_CONFIG, generation)):
            for key in _TOKEN_IDS:
                ids = given if isinstance(given := part.get(key), list) else [given]
                if foreign := [each for each in ids if isinstance(each, int) and not 0 <= each < embeddings]:
                    part[key] = [each for each in ids if each not in foreign] or None
                    self.files |= {name: part} if part is generation else {}
                    message = f"{key} in {name} has {quote(foreign[0])}, which is not in the vocabulary. Removed it."
                    self.note("token_ids", message)

    def drop_empty_special_tokens(self, repo: Repo) -> None:
        """Early conversions of LLaMA have them. The tokenizer's own file knows the real ones."""
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            config = repo.read_json(name) if name in repo.files else {}
            if empty := [key for key, token in config.items() if key.endswith("_token") and _content(token) == ""]:
                self.files[name] = {key: value for key, value in config.items() if key not in empty}
                self.note("empty_tokens", f"{name} gives an empty text for {list_first(empty)}. Removed that.")

    def _generation_config(self, repo: Repo) -> Json:
        if GENERATION_CONFIG not in repo.files:
            return {}
        try:
            return repo.read_json(GENERATION_CONFIG)
        except SlipwayError as error:
            if error.code is not Code.INCOMPLETE_REPO:
                raise
            with suppress(ValueError, RecursionError):
                if isinstance(lenient := json5.loads(repo.read(GENERATION_CONFIG, 0, _MAX_JSON5_BYTES)), dict):
                    self.files[GENERATION_CONFIG] = lenient
                    self.note("generation_config", f"{GENERATION_CONFIG} is not strict JSON. Rewrote it.")
                    return lenient
            raise

    def _parts(self) -> Iterator[Json]:
        yield self.config
        if self.text is not self.config:
            yield self.text


def _is_small_int(value: object) -> bool:
    return type(value) is int and abs(value) < 2**53


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token
