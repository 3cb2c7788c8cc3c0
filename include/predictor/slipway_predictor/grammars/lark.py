"""Writes a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from slipway.chat.reasoning import MARKS, left_open
from slipway_modeling.tokens import any_of
from slipway_predictor.grammars.schema_process import JSON_OPTIONS

TEXT = r"/(?s:.*)/"
SPACE = r"/[ \n]{0,4}/"
MAX_CHARS = 16 << 20
# Otherwise it tokenizes the text that a schema leaves no choice about, and fails where that spells a special token.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarTooLargeError(Exception):
    pass


class Lark:
    """Each method returns an expression, and may add the rules that it needs."""

    def __init__(self, added: Mapping[str, int], special: Iterable[str] = ()) -> None:
        """`added`: the tokenizer's added tokens. A grammar must name some of them by id."""
        by_id = {*special, *filter(re.compile(r"<.+>|\[.+\]").fullmatch, added)}
        self._added = {text: index for text, index in added.items() if text in by_id}
        self._token = re.compile(f"({any_of(self._added).pattern})")
        self._rules: list[str] = []
        self._names = self._chars = 0

    def grammar(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._rules])

    def any_of(self, expressions: Iterable[str]) -> str:
        return f"({' | '.join(expressions)})"

    def json(self, schema: Mapping[str, Any]) -> str:
        """What llguidance lacks is left out. The compiler says whether a finished reply needs a check for that."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS | {'lenient': True}})}")

    def reasoning(self, prompt: str, template: str) -> str:
        """What may come before the reply: reasoning that the prompt has opened, or that the model may open itself."""
        marks = {opening: closings[0] for opening, closings in MARKS.items()}
        if opening := left_open(prompt):
            return f"{self.text_until(marks[opening])} {SPACE}"
        own = [
            f"{self.literal(opening)} {self.text_until(closing)}"
            for opening, closing in marks.items()
            if (opening in template or opening in self._added) and not prompt.rstrip().endswith(closing)
        ]
        return f"({SPACE} {own[0]})? {SPACE}" if own else SPACE

    def ending(self, tokens: Iterable[int]) -> str:
        """llguidance allows only the tokenizer's EOS, and a model that may not end in its own way goes on writing."""
        return self.any_of(f"<[{token}]>" for token in sorted(tokens)) + "?"

    def text_until(self, mark: str) -> str:
        if token := self._token.search(mark):
            return f"{TEXT} {self.literal(mark[token.start() :])}"
        return self.rule(f"{TEXT} {json.dumps(mark)}", "[lazy]")

    def text_before(self, text: str, closing: str, never: Iterable[str]) -> str:
        """`text` is a terminal. It is joined to the closing, since the lexer never looks more than a byte ahead."""
        plain, *rest = self._token.split(closing, maxsplit=1)
        marks = " | ".join(json.dumps(mark) for mark in never)
        body = f"(({text}) & ~({TEXT} ({marks}) {TEXT})) {json.dumps(plain) if plain else ''}"
        return f"{self.terminal(body)} {self.literal(''.join(rest))}"

    def literal(self, text: str) -> str:
        parts = filter(None, self._token.split(text))
        return " ".join(f"<[{self._added[part]}]>" if part in self._added else json.dumps(part) for part in parts)

    def terminal(self, body: str) -> str:
        return self.rule(body, name=self.new_name().upper())

    def new_name(self) -> str:
        """For a rule that refers to itself."""
        self._names += 1
        return f"rule_{self._names}"

    def rule(self, body: str, options: str = "", name: str = "") -> str:
        self._rules.append(f"{(name := name or self.new_name())}{options}: {body}")
        self._chars += len(self._rules[-1])
        if self._chars > MAX_CHARS:
            raise GrammarTooLargeError
        return name
