"""Decides how a request's tools and schema constrain its reply, and how calls are read from it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from slipway.chat.messages import Tool
from slipway.core.errors import RefusalError
from slipway_modeling.tokens import Tokens
from slipway_predictor.grammars.compiler import Compiler, Grammar, Lark, arguments
from slipway_predictor.requests import Wanted
from slipway_predictor.tool_calls import PLAIN, CallReader, Form

log = logging.getLogger(__name__)


class Shape(NamedTuple):
    grammar: Grammar | None = None
    calls: CallReader | None = None
    is_free: bool = True
    """The reply may be any text, so stop words apply."""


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
        own = self._form if self._form and self._form.spelling else None
        if wanted.must_call:
            return self._calling(wanted, own or PLAIN, prompt, closings)
        if not self._form:
            message = (
                "tool_choice is auto, and this model's template has no tools that Slipway can read. "
                "Set tool_choice to required or to a tool's name, or leave the tools out."
            )
            raise RefusalError(400, message, field="tool_choice", openai_code="unsupported_parameter")
        if own and self.compiler and any(tool.get("strict") for tool in wanted.tools):
            return self._calling(wanted._replace(tools=list(map(_loosened, wanted.tools))), own, prompt, closings)
        return Shape(calls=CallReader(self._form, wanted.tools, only_one=wanted.only_one_call))

    def _typed(self, schema: Mapping[str, Any], prompt: str, closings: tuple[str, ...]) -> Shape:
        compiler, lark = self._checked([schema], "response_format"), Lark(self._tokens.added)
        grammar = self._whole(lark, lark.json(schema), prompt, closings)
        return Shape(compiler.compile(grammar, "response_format"), is_free=False)

    def _calling(self, wanted: Wanted, form: Form, prompt: str, closings: tuple[str, ...]) -> Shape:
        assert form.spelling
        tools, only_one = wanted.tools, wanted.only_one_call
        compiler, lark = self._checked(list(map(arguments, tools)), "tools"), Lark(self._tokens.added)
        if wanted.must_call:
            reply = lark.calls(form.spelling, tools, only_one=only_one)
        else:
            reply = lark.text_or_calls(form, tools, only_one=only_one)
        grammar = compiler.compile(self._whole(lark, reply, prompt, closings + form.closings), "tools")
        return Shape(grammar, CallReader(form, tools, is_constrained=True, only_one=only_one), not wanted.must_call)

    def _checked(self, schemas: list[Mapping[str, Any]], param: str) -> Compiler:
        if not self.compiler:
            message = f"{param}: This model's tokenizer does not let its replies be constrained. Leave that out."
            raise RefusalError(400, message, field=param, openai_code="unsupported_parameter")
        self.compiler.check(schemas, param)
        return self.compiler

    def _whole(self, lark: Lark, reply: str, prompt: str, closings: tuple[str, ...]) -> str:
        reasoning = lark.reasoning(prompt, self._tokens.chat_template or "")
        ending = lark.ending(self._tokens.end_ids | self._tokens.special_ids(closings))
        return lark.grammar(f"{reasoning} ({reply}) {ending}")


def _loosened(tool: Tool) -> Tool:
    """Where the model chooses, only a strict tool holds it to its schema."""
    return tool if tool.get("strict") else {"name": tool["name"], "parameters": {"additionalProperties": True}}
