"""Compiles a reply's grammar and checks a finished reply, or says what is wrong with the caller's schema."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from slipway.bounded_process import BoundedProcess, ProcessEndedError
from slipway.core.errors import RefusalError
from slipway.core.text import shorten
from slipway_modeling.tokens import Tokens
from slipway_predictor.calls.places import Schema
from slipway_predictor.grammars import schema_process
from slipway_predictor.grammars.lark import GrammarTooLargeError, Lark

_KEPT = 32
_BOUNDS = f"{schema_process.MAX_CPU_S} s and {schema_process.MAX_MEMORY_BYTES >> 20} MiB"
_TOO_LARGE = f"The schema is too large to compile within {_BOUNDS}. Use smaller bounds, or less nesting."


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
        self._tokens, self._process = tokens, BoundedProcess(schema_process.__file__)
        self._asked, self._compiled = lru_cache(2 * _KEPT)(self._ask), lru_cache(_KEPT)(self._compile)

    def loosened(self, schemas: Sequence[Schema], param: str) -> list[Schema | None]:
        """For each, None if a grammar can hold all of it. Otherwise what it can hold, and replies need `breach`."""
        found, fault = self._asked("fit", json.dumps(schemas)) or (None, "")
        if found is None or fault:
            raise _refusal(param, _explained(fault) if fault else _TOO_LARGE)
        return list(found)

    def compile(self, write: Callable[[Lark], str], ends: set[int], param: str) -> Grammar:
        """`write` gives the reply's expression. It is first tried, without the tokenizer, in the bounded process."""
        trial, lark = Lark({}), Lark(self._tokens.added, self._tokens.special)
        try:
            fault = self._asked("fault", json.dumps(trial.grammar(write(trial))))
            text = lark.grammar(f"({write(lark)}) {lark.ending(ends)}")
        except (GrammarTooLargeError, RecursionError):
            fault = None
        if fault is None or fault:
            raise _refusal(param, _explained(fault) if fault else _TOO_LARGE)
        return self._compiled(text, param)

    def breach(self, text: str, schema: Schema) -> str:
        """How this JSON breaks the schema. Empty if it fits."""
        found = self._ask("breach", json.dumps([json.dumps(schema), text]))
        return f"it could not be checked within {_BOUNDS}" if found is None else shorten(found, 300)

    def _ask(self, question: str, about: str) -> Any:
        """None if the process went past its bounds."""
        try:
            return self._process.ask([question, json.loads(about)])
        except ProcessEndedError:
            return None

    def _compile(self, text: str, param: str) -> Grammar:
        matcher = LLMatcher(self._tokenizer, text, log_level=0)
        if fault := matcher.get_error():
            raise _refusal(param, _explained(fault))
        return Grammar(text, matcher)


def _refusal(param: str, message: str) -> RefusalError:
    return RefusalError(400, f"{param}: {message}", field=param)


def _explained(error: str) -> str:
    said = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    said = said.replace("NoExtensionBias", "no value fits it")
    return f"The schema cannot be used: {shorten(said, 300).rstrip('.')}. Correct it, or simplify it."
