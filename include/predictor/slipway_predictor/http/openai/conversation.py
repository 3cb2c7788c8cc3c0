"""What chat and responses share: messages' text, tools, the choice among them, and the reply's format."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf
from pydantic_core import from_json

from slipway.chat.images import Image
from slipway.chat.messages import Chat, Message, Role, Tool
from slipway.chat.template_kwargs import RequestKwargs
from slipway.core.frozen import Frozen
from slipway.core.text import quote
from slipway_predictor.http.openai.request import Head, OpenAIRequest, refusal
from slipway_predictor.requests import Wanted

MAX_TOOLS = 128
MAX_SCHEMA_CHARS = 64 * 1024
MAX_DEPTH = 64


def _as_parts(content: object) -> object:
    return list(map(_part, content)) if isinstance(content, list) else [content or ""]


def _part(given: object) -> object:
    match given:
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return Image(url, "")
        case {"type": "input_image"}:
            return Image("", "")  # A file's id. A model that looks at it says that it needs a data: URL.
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise ValueError("only parts that are text or images are supported")


def message_of(role: Role, content: Sequence[str | Image], field: str) -> Message:
    parts = (
        part._replace(field=f"{field}.{at}") if isinstance(part, Image) else part for at, part in enumerate(content)
    )
    return Message.of(role, list(parts))


def _depth(value: object) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


def _bounded(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_CHARS or _depth(schema) > MAX_DEPTH:
        raise ValueError(f"a schema may have {MAX_SCHEMA_CHARS:,} characters, nested {MAX_DEPTH} deep")
    return schema


def _arguments(text: str) -> str:
    """Agents send back a call that was cut off, with its failure. Templates need an object, so it goes into one."""
    try:
        given = from_json(text := text.strip() or "{}")
    except ValueError:
        given = text
    if _depth(given) > MAX_DEPTH:
        raise ValueError(f"they may be nested {MAX_DEPTH} deep")
    return text if isinstance(given, dict) else "{}" if given is None else json.dumps({"invalid_json": text})


def _tool(given: Any) -> Any:
    """Chat nests a function's keys, and responses do not."""
    if not isinstance(given, dict):
        return given
    if given.get("type", "function") != "function":
        raise ValueError(f"only tools of the type function are supported, and this is {quote(given['type'])}")
    return given.get("function", {key: value for key, value in given.items() if key != "type"})


Content = Annotated[list[InstanceOf[Image] | str], BeforeValidator(_as_parts)]
Schema = Annotated[dict[str, Any], AfterValidator(_bounded)]
Arguments = Annotated[str, AfterValidator(_arguments)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class _Parameters(Frozen):
    type: Literal["object"] = "object"
    properties: dict[str, Any] = Field(default_factory=dict)
    required: list[str] = Field(default_factory=list, fail_fast=True)


def _describes_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    _Parameters.model_validate(schema)
    return schema


class _Function(Frozen):
    name: Name
    description: str | None = None
    parameters: Annotated[Schema, AfterValidator(_describes_an_object)] | None = None
    strict: bool | None = None


def _as_sent(given: dict[str, Any]) -> dict[str, Any]:
    """In the caller's order of keys, since a template prints them."""
    checked = _Function.model_validate(given)
    return {
        key: value for key in given if key in _Function.model_fields and (value := getattr(checked, key)) is not None
    }


class Format(Frozen):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = Field(None, alias="schema")

    @property
    def wanted(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise refusal("response_format", "The type json_schema needs a schema. Add it, or ask for json_object.")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema}[self.type]


class ConversationRequest(OpenAIRequest):
    tools: tuple[Annotated[dict[str, Any], BeforeValidator(_tool), AfterValidator(_as_sent)], ...] = Field(
        (), max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: RequestKwargs = Field(default_factory=dict)
    continue_final_message: bool = False

    def _chat(self, messages: Sequence[Message], effort: str | None, wanted: Wanted) -> Chat:
        """With `tool_choice` none the model is not shown the tools, which is what keeps it from calling one."""
        if self.continue_final_message:
            if messages[-1].role != "assistant" or messages[-1].calls or not messages[-1].text:
                raise refusal("continue_final_message", "The last message must be the assistant's, with text.")
            if wanted.is_constrained:
                raise refusal("continue_final_message", "A schema or a forced tool makes a whole reply. Leave one out.")
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Chat(
            messages,
            tools=self.tools if wanted.tools else (),
            variables=thinking | self.chat_template_kwargs,
            continues=self.continue_final_message,
        )

    def _without_cue(self, head: Head, start: str) -> str:
        return start.lstrip() if head.follows_cue and not self.continue_final_message else start

    def _wanted(self, format: Format) -> Wanted:
        if len({tool["name"] for tool in self.tools}) < len(self.tools):
            raise refusal("tools", "Two tools have the same name. Give each its own.")
        mode, tools = self._chosen_tools()
        if mode != "auto" and mode != "none" and not tools:
            raise refusal("tool_choice", "It asks for a tool that is not among the tools. Add the tool.")
        only_one = mode == "named" or not self.parallel_tool_calls
        return Wanted(format.wanted, () if mode == "none" else tools, mode in ("required", "named"), only_one)

    def _chosen_tools(self) -> tuple[str, list[Tool]]:
        match self.tool_choice:
            case "auto" | "none" | "required" as mode:
                return mode, list(self.tools)
            case {"type": "function"} as named:
                return "named", self._named([named])
            case {"type": "allowed_tools", "allowed_tools": allowed} | ({"type": "allowed_tools"} as allowed):
                match allowed:
                    case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
                        return mode, self._named(tools[:MAX_TOOLS])
        raise refusal("tool_choice", "Give auto, none, required, a function, or allowed_tools.")

    def _named(self, choices: list[Any]) -> list[Tool]:
        functions = (each.get("function", each) for each in choices if isinstance(each, dict))
        names = [function.get("name") for function in functions if isinstance(function, dict)]
        return [tool for tool in self.tools if tool["name"] in names]
