"""Renders a conversation with a model's own chat template, and rewrites one that the template refuses."""

import hashlib
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from slipway.chat.images import Image
from slipway.chat.messages import Chat, Message, Role, Tool, ToolCall, describe, with_one_system
from slipway.chat.prompts.fit import Draft
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.template_calls import (
    CALL_ID_CHARS,
    SAMPLE,
    CountControl,
    MaskingTemplate,
    Options,
    RunTemplate,
    TemplateRefusedError,
    adapted,
    for_template,
    render_sample,
    tools_option,
    try_rendering,
)

_HELLO, _GENERATING = Message("user", "Hello"), {"add_generation_prompt": True}
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}


def rewrites(messages: Sequence[Message], *, shows_system: bool) -> Iterator[Sequence[Message]]:
    """From the least changed to the most."""
    system, *turns = with_one_system(messages)
    as_text = [turn.as_text() for turn in turns]
    opening = [system] if system.text else []
    if shows_system or not system.text:
        # As it is if the template takes it, since that is what the model's other users send.
        yield messages
        yield [*opening, *turns]
        yield [*opening, *_one_call_a_turn(turns)]
    else:
        opening, turns = [], [Message("user", system.text), *turns]
    if any(turn.calls or turn.role == "tool" for turn in turns):
        for calling in (turns, list(_one_call_a_turn(turns))):
            yield [*opening, *_joined(calling)]
            yield [*opening, *_joined(_with_answered_results(calling))]
    if opening:
        yield [*opening, *_joined(as_text)]
    yield _joined([Message("user", system.text), *as_text])


def _one_call_a_turn(turns: Sequence[Message]) -> Iterator[Message]:
    """Each is followed by its result, as Llama 3 wants. A result whose call was dropped becomes text."""
    results = {turn.call_id: turn for turn in turns if turn.role == "tool"}
    called = {call.id for turn in turns for call in turn.calls}
    for turn in turns:
        for place, call in enumerate(turn.calls):
            short = hashlib.sha256(call.id.encode()).hexdigest()[:CALL_ID_CHARS]
            yield turn._replace(text="" if place else turn.text, calls=[call._replace(id=short)])
            if result := results.get(call.id):
                yield result._replace(call_id=short, name=call.name)
        if not (turn.calls or turn.call_id in called):
            yield turn.as_text()


def _with_answered_results(turns: Sequence[Message]) -> Iterator[Message]:
    """Mistral's templates want the assistant's turn between a result and the user's next."""
    for before, turn in pairwise([_HELLO, *turns]):
        if (before.role, turn.role) == ("tool", "user"):
            yield Message("assistant", "OK.")
        yield turn


def _joined(turns: Iterable[Message]) -> list[Message]:
    """Neighbours of one role become one turn, and the first is the user's, which may be empty. Results stay apart."""
    joined = [Message("user", "")]
    for turn in turns:
        if turn.role == (last := joined[-1]).role != "tool" and not last.calls:
            joined[-1] = last.followed_by(turn)
        else:
            joined.append(turn)
    return joined


def _plainer(tools: Sequence[Tool]) -> list[Tool]:
    """gpt-oss's template needs a description, and fails on an enum whose default is not text."""

    def without_defaults(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(without_defaults, schema))
        if not isinstance(schema, dict):
            return schema
        is_dropped = not isinstance(schema.get("default"), str | dict) and ("enum" in schema or "oneOf" in schema)
        return {key: without_defaults(each) for key, each in schema.items() if not (is_dropped and key == "default")}

    return [without_defaults(dict(tool)) | {"description": tool.get("description", "")} for tool in tools]


class NativeTemplate:
    def __init__(
        self, run: RunTemplate, control_tokens: Iterable[str], count_control: CountControl, *, by_message: bool
    ) -> None:
        self.by_message, self._run = by_message, adapted(run)
        self._run_masked = MaskingTemplate(self._run, control_tokens, count_control)
        self._shows_system = SAMPLE in render_sample(self._run, "system")  # Some leave it out without a word.
        self._example_call, self._example_mark = "", secrets.token_hex(8)

    def describe_tools_with(self, example_call: str) -> None:
        """For a template that writes calls and shows no tools. The example's control tokens are the template's."""
        self._example_call = example_call

    def adapt(self, chat: Chat) -> Chat:
        if any(message.parts and message.role != "user" for message in chat.messages):
            chat = chat._replace(messages=list(self._with_images_moved(chat.messages)))
        if any(message.role == "system" for message in chat.messages[1:]) and not self._shows_later_system:
            chat = chat._replace(messages=with_one_system(chat.messages))
        uses_tools = chat.tools or any(message.calls or message.role == "tool" for message in chat.messages)
        if not uses_tools:
            return chat
        if self._example_call:
            described = [Message("system", describe(chat.tools, self._example_mark))] if chat.tools else []
            return chat._replace(messages=with_one_system([*chat.messages, *described]), tools=())
        if self.shows_tools and self._shows_calls:
            drops_calls = any(len(message.calls) > 1 for message in chat.messages) and not self._shows_second_call
            return chat._replace(messages=list(_one_call_a_turn(chat.messages))) if drops_calls else chat
        if self.shows_tools:
            return chat._replace(messages=[message.as_text() for message in chat.messages])
        return chat.with_tools_as_text()

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        return self._render(draft, _CONTINUING if draft.chat.continues else _GENERATING)

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        return MarkedText.from_user(draft.memory or "")

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        messages = list(draft.messages)
        begun = messages.pop().text if draft.chat.continues and messages else ""
        ended = draft._replace(messages=[*messages, Message("assistant", begun + reply)])
        return self._render(ended, {"add_generation_prompt": False})

    def around_reply(self) -> tuple[str, str]:
        """What the template writes before a reply, and after it."""
        before, found, after = render_sample(self._run, "assistant").partition(SAMPLE)
        return (before, after) if found else ("", "")

    def written_call(self, tool: Tool, call: ToolCall) -> str:
        """The end of a chat whose last turn is that call."""
        chat = [Message("user", SAMPLE), Message("assistant", "", [call])]
        return try_rendering(self._run, chat, tools_option([tool])).rpartition(SAMPLE)[2]

    @cached_property
    def can_continue(self) -> bool:
        return try_rendering(self._run, [_HELLO, Message("assistant", SAMPLE)], _CONTINUING).endswith(SAMPLE)

    def _with_images_moved(self, messages: Sequence[Message]) -> Iterator[Message]:
        """What the template cannot show where it stands follows as the user's. Templates also reorder results."""
        moved: list[Image] = []
        for before, message, after in zip([_HELLO, *messages], messages, [*messages[1:], _HELLO], strict=False):
            is_only_result = message.role == "tool" and "tool" not in (before.role, after.role)
            if message.parts and message.role != "user" and not (is_only_result and self._shows_images_in_results):
                moved, message = moved + message.images, message._replace(parts=())
            yield message
            if moved and after.role != "tool":
                yield Message.of("user", moved)
                moved = []

    @cached_property
    def _shows_images_in_results(self) -> bool:
        call = ToolCall("a" * CALL_ID_CHARS, "f", "{}")

        def render(role: Role, *parts: str | Image) -> str:
            before = [_HELLO, Message("assistant", "", [call])] if role == "tool" else []
            return try_rendering(self._run, [*before, Message.of(role, parts)._replace(call_id=call.id)], _GENERATING)

        image = Image("", "")
        gain = len(render("user", image, image, SAMPLE)) - len(render("user", image, SAMPLE))
        in_result = render("tool", image, image, SAMPLE)
        # One that does not know parts prints them as data.
        return (
            "type" not in in_result.rpartition("Hello")[2]
            and len(in_result) - len(render("tool", image, SAMPLE)) == gain
        )

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows([_HELLO, Message("assistant", "Hello"), Message("system", SAMPLE), _HELLO], {})

    @cached_property
    def shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
        return self._shows([_HELLO], tools_option([{"name": "f", "description": SAMPLE, "parameters": parameters}]))

    @cached_property
    def _shows_calls(self) -> bool:
        call = ToolCall("a" * CALL_ID_CHARS, "f", f'{{"city": "{SAMPLE}"}}')
        return self._shows([_HELLO, Message("assistant", "", [call]), Message("tool", "1", call_id=call.id)], {})

    @cached_property
    def _shows_second_call(self) -> bool:
        """gpt-oss's template leaves it out without a word."""
        calls = [ToolCall("a" * CALL_ID_CHARS, "f", "{}"), ToolCall("b" * CALL_ID_CHARS, "f", f'{{"a": "{SAMPLE}"}}')]
        results = [Message("tool", "1", call_id=call.id) for call in calls]
        return self._shows([_HELLO, Message("assistant", "", calls), *results], {})

    def _shows(self, messages: Sequence[Message], options: Options) -> bool:
        return SAMPLE in try_rendering(self._run, messages, {**options, **_GENERATING})

    def _render(self, draft: Draft, ending: Options) -> MarkedText:
        scenes = (message.text for message in draft.messages if message.role == "scene")
        system = "\n\n".join(filter(None, [draft.memory, *scenes]))
        opening = [Message("system", system)] if system else []
        turns = [message for message in draft.messages if message.role != "scene"]
        refused: dict[str, TemplateRefusedError] = {}
        for messages in rewrites([*opening, *turns], shows_system=self._shows_system):
            for make_tools in (list, _plainer):
                options = {**draft.chat.variables, **tools_option(make_tools(draft.chat.tools)), **ending}
                if messages and (key := repr((messages, options))) not in refused:
                    try:
                        return self._with_example(self._run_masked(list(map(for_template, messages)), options))
                    except TemplateRefusedError as refusal:
                        refused[key] = refusal
        raise refused.popitem()[1]

    def _with_example(self, prompt: MarkedText) -> MarkedText:
        if not self._example_call or (start := prompt.text.find(self._example_mark)) < 0:
            return prompt
        return prompt[:start] + MarkedText.from_template(self._example_call) + prompt[start + len(self._example_mark) :]
