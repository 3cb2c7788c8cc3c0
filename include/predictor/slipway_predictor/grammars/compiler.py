"""Writes a reply's grammar in llguidance's Lark and compiles it, or says what is wrong with the caller's schema."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from slipway.bounded_process import BoundedProcess, ProcessEndedError
from slipway.chat.messages import Tool
from slipway.chat.reasoning import MARKS, left_open
from slipway.core.errors import RefusalError
from slipway.core.text import shorten
from slipway_modeling.tokens import Tokens, any_of
from slipway_predictor.grammars import schema_process
from slipway_predictor.tool_calls import Form, Spelling

MAX_CALLS = 16
# With free white space, a weak model writes it until its tokens run out.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise it tokenizes the text that a schema leaves no choice about, and fails where that spells a special token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_TEXT = r"/(?s:.*)/"
_SPACE = r"/[ \n]{0,4}/"
_KEPT = 32


class Lark:
    """Each method returns an expression, and may add the rules that it needs."""

    def __init__(self, added: Mapping[str, int]) -> None:
        """`added`: the tokenizer's added tokens, which a grammar must name by id."""
        self._added = {text: index for text, index in added.items() if re.fullmatch(r"<.+>|\[.+\]", text)}
        self._token = re.compile(f"({any_of(self._added).pattern})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._rules])

    def any_of(self, expressions: Iterable[str]) -> str:
        return f"({' | '.join(expressions)})"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}")

    def reasoning(self, prompt: str, template: str) -> str:
        """What may come before the reply: reasoning that the prompt has opened, or that the model may open itself."""
        marks = {opening: closings[0] for opening, closings in MARKS.items()}
        if opening := left_open(prompt):
            return f"{self._text_until(marks[opening])} {_SPACE}"
        own = [
            f"{self._literal(opening)} {self._text_until(closing)}"
            for opening, closing in marks.items()
            if (opening in template or opening in self._added) and not prompt.rstrip().endswith(closing)
        ]
        return f"({_SPACE} {own[0]})? {_SPACE}" if own else _SPACE

    def calls(self, spelling: Spelling, tools: Sequence[Tool], *, only_one: bool, begun: str = "") -> str:
        """`begun`: the start of the spelling that comes before this expression."""
        named = (f"{self._literal(tool['name'] + spelling.between)} {self.json(arguments(tool))}" for tool in tools)
        rest = self._rule(f"{self.any_of(named)} {self._literal(spelling.after)}")
        first = f"{self._literal(spelling.before.removeprefix(begun))} {rest}"
        more = f"({self._literal(spelling.separator + spelling.before)} {rest}){{0,{MAX_CALLS - 1}}}"
        return first if only_one else f"{first} {more}"

    def text_or_calls(self, form: Form, tools: Sequence[Tool], *, only_one: bool) -> str:
        """Free text, which may go on with calls that fit their tools."""
        assert form.spelling
        opening = form.openings[0]
        if form.only_at_start:
            self._rules.append(f"OTHER: {_TEXT} & ~({_SPACE} {json.dumps(opening)} {_TEXT})")
            return f"{self.calls(form.spelling, tools, only_one=only_one)} | OTHER?"
        calls = self.calls(form.spelling, tools, only_one=only_one, begun=opening)
        return f"{self._text_until(opening)} {calls} | {_TEXT}"

    def ending(self, tokens: Iterable[int]) -> str:
        """llguidance allows only the tokenizer's EOS, and a model that may not end in its own way goes on writing."""
        return self.any_of(f"<[{token}]>" for token in sorted(tokens)) + "?"

    def _text_until(self, mark: str) -> str:
        if self._token.match(mark):
            return f"{_TEXT} {self._literal(mark)}"
        return self._rule(f"{_TEXT} {json.dumps(mark)}", "[lazy]")

    def _literal(self, text: str) -> str:
        parts = filter(None, self._token.split(text))
        return " ".join(f"<[{self._added[part]}]>" if part in self._added else json.dumps(part) for part in parts)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def arguments(tool: Tool) -> dict[str, Any]:
    """The tool's schema. Unless that says otherwise, the model may make up no argument of its own."""
    schema: dict[str, Any] = {"properties": {}, **(tool.get("parameters") or {}), "type": "object"}
    lists_all = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} and all(
        name in schema["properties"] for name in schema.get("required", ())
    )
    return {"additionalProperties": False} | schema if lists_all else schema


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
            raise RefusalError(400, f"{param}: {fault}", field=param)

    def _try(self, grammar: str) -> str:
        try:
            return _explained(self._trial.ask(grammar))
        except ProcessEndedError:
            bounds = f"{schema_process.MAX_CPU_S} s and {schema_process.MAX_MEMORY_BYTES >> 20} MiB"
            return f"The schema is too large to compile within {bounds}. Use smaller bounds, or less nesting."

    def _compile(self, text: str, param: str) -> Grammar:
        matcher = LLMatcher(self._tokenizer, text, log_level=0)
        if fault := _explained(matcher.get_error()):
            raise RefusalError(400, f"{param}: {fault}", field=param)
        return Grammar(text, matcher)


def _explained(error: str) -> str:
    said = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    said = said.replace("NoExtensionBias", "no value fits it")
    return f"The schema cannot be used: {shorten(said, 300).rstrip('.')}. Correct it, or simplify it." if error else ""
