"""Compiles the grammar of a reply, or says what is wrong with the caller's schema."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from slipway.core.text import shorten
from slipway_modeling.bounded_process import BoundedProcess, ProcessEndedError
from slipway_modeling.tokens import Tokens
from slipway_predictor.asking import RequestRefusedError
from slipway_predictor.grammars import schema_process
from slipway_predictor.grammars.lark import Lark

_KEPT = 32


class Grammar(NamedTuple):
    text: str
    matcher: LLMatcher
    """At the start. Requests share it, so each candidate takes a copy."""


class Compiler:
    def __init__(self, tokens: Tokens) -> None:
        """Raises ValueError if llguidance cannot use the tokenizer."""
        if tokens.eos_id is None or tokens.eos_id >= tokens.rows:
            raise ValueError("the tokenizer has no token to end a reply with")
        self._tokenizer = LLTokenizer(tokens.as_json(), n_vocab=max(tokens.rows, tokens.size), eos_token=tokens.eos_id)
        self._trial = BoundedProcess(schema_process.__file__)
        self._tried, self.compile = lru_cache(_KEPT)(self._try), lru_cache(_KEPT)(self._compile)

    def check(self, schemas: list[Mapping[str, Any]], param: str) -> None:
        """Call this for every schema before it goes into a grammar."""
        lark = Lark({})
        if fault := self._tried(lark.grammar(lark.any_of(map(lark.json, schemas)))):
            raise RequestRefusedError(f"{param}: {fault}", param)

    def _try(self, grammar: str) -> str:
        try:
            return _explained(self._trial.ask(grammar))
        except ProcessEndedError:
            bounds = f"{schema_process.MAX_CPU_S} s and {schema_process.MAX_MEMORY_BYTES >> 20} MiB"
            return f"The schema is too large to compile within {bounds}. Use smaller bounds, or less nesting."

    def _compile(self, text: str, param: str) -> Grammar:
        matcher = LLMatcher(self._tokenizer, text, log_level=0)
        if fault := _explained(matcher.get_error()):
            raise RequestRefusedError(f"{param}: {fault}", param)
        return Grammar(text, matcher)


def _explained(error: str) -> str:
    said = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    said = said.replace("NoExtensionBias", "no value fits it")
    return f"The schema cannot be used: {shorten(said, 300).rstrip('.')}. Correct it, or simplify it." if error else ""
