"""Decides how a request's tools and schema constrain its reply, and how calls are read from it."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from slipway.chat.messages import ToolCall
from slipway.core.errors import RefusalError
from slipway_modeling.tokens import Tokens
from slipway_predictor.calls.forms import PLAIN, Form
from slipway_predictor.calls.places import Schema
from slipway_predictor.calls.reader import Calling
from slipway_predictor.grammars.calls import CallGrammar, arguments
from slipway_predictor.grammars.compiler import Compiler, Grammar
from slipway_predictor.grammars.lark import Lark
from slipway_predictor.requests import Wanted

log = logging.getLogger(__name__)

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


class Shape(NamedTuple):
    grammar: Grammar | None = None
    calls: Calling | None = None
    is_free: bool = True
    """The reply may be any text, so stop words apply."""
    check: Schema | None = None
    """The grammar cannot hold all of this schema, so the finished text is checked against it."""

    @property
    def has_checks(self) -> bool:
        return bool(self.check or (self.calls and self.calls.checks))


class Shaper:
    def __init__(self, tokens: Tokens, form: Form | None) -> None:
        """`form`: that of the model's own calls, if it has one."""
        self._tokens, self._form = tokens, form
        self.compiler: Compiler | None = None
        try:
            self.compiler = Compiler(tokens)
        except ValueError as error:
            log.warning("Replies cannot be constrained: %s", error)

    def shape(self, wanted: Wanted, prompt: str, closings: tuple[str, ...]) -> Shape:
        """`closings`: what the template ends a reply with. With tools, the schema does not apply."""
        if not wanted.tools:
            return Shape() if wanted.schema is None else self._typed(wanted.schema, prompt, closings)
        if wanted.must_call:  # Only in JSON can a grammar hold patterns and formats.
            return self._calling(wanted, self._form if self._form and self._form.is_json else PLAIN, prompt, closings)
        if not self._form:
            message = (
                "tool_choice is auto, and this model's template has no tools that Slipway can read. "
                "Set tool_choice to required or to a tool's name, or leave the tools out."
            )
            raise RefusalError(400, message, field="tool_choice", openai_code="unsupported_parameter")
        if self.compiler and any(tool.get("strict") for tool in wanted.tools):
            return self._calling(wanted, self._form, prompt, closings)
        return Shape(calls=Calling(self._form, wanted.tools, only_one=wanted.only_one_call))

    def breach(self, shape: Shape, text: str, calls: Sequence[ToolCall]) -> str:
        """How a finished reply breaks what its grammar could not hold. Empty if it does not."""
        assert self.compiler
        checks = shape.calls.checks if shape.calls else {}
        for call in calls:
            if call.name in checks and (breach := self.compiler.breach(call.arguments, checks[call.name])):
                return f"The call of {call.name} breaks its schema: {breach}"
        breach = self.compiler.breach(text, shape.check) if shape.check else ""
        return breach and f"The reply breaks its schema: {breach}"

    def _typed(self, schema: Schema, prompt: str, closings: tuple[str, ...]) -> Shape:
        compiler = self._compiler_for(param := "response_format")
        [loosened] = compiler.loosened([schema], param)

        def write(lark: Lark) -> str:
            return f"{self._reasoning(lark, prompt)} {lark.json(schema if loosened is None else loosened)}"

        grammar = compiler.compile(write, self._ends(closings), param)
        return Shape(grammar, is_free=False, check=None if loosened is None else schema)

    def _calling(self, wanted: Wanted, form: Form, prompt: str, closings: tuple[str, ...]) -> Shape:
        """Where the model chooses, only a strict tool holds it to its schema."""
        compiler, is_forced, only_one = self._compiler_for("tools"), wanted.must_call, wanted.only_one_call
        held = {tool["name"]: arguments(tool) for tool in wanted.tools if is_forced or tool.get("strict")}
        loosened = dict(zip(held, compiler.loosened(list(held.values()), "tools"), strict=True))
        names = (tool["name"] for tool in wanted.tools)
        schemas = {name: loosened.get(name) or held.get(name) or _ANY_ARGUMENTS for name in names}

        def write(lark: Lark) -> str:
            calls = CallGrammar(lark, form, schemas, only_one=only_one)
            return (calls.forced if is_forced else calls.free)(self._reasoning(lark, prompt))

        # In free text, a model can get past the grammar by spelling a call in another way.
        checks = {name: schema for name, schema in held.items() if loosened[name] or not is_forced}
        grammar = compiler.compile(write, self._ends(closings + form.closings), "tools")
        return Shape(grammar, Calling(form, wanted.tools, form.is_json, only_one, checks), not is_forced)

    def _compiler_for(self, param: str) -> Compiler:
        if not self.compiler:
            message = f"{param}: This model's tokenizer does not let its replies be constrained. Leave that out."
            raise RefusalError(400, message, field=param, openai_code="unsupported_parameter")
        return self.compiler

    def _reasoning(self, lark: Lark, prompt: str) -> str:
        return lark.reasoning(prompt, self._tokens.chat_template or "")

    def _ends(self, closings: tuple[str, ...]) -> set[int]:
        return self._tokens.end_ids | self._tokens.special_ids(closings)
