"""Renders a conversation with a model's own chat template, and rewrites one that the template refuses."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

from slipway.chat.messages import Chat, Message, Tool, ToolCall, with_one_system
from slipway.chat.prompts.fit import Draft
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.template_calls import (
    SAMPLE,
    CountControl,
    MaskingTemplate,
    Options,
    RunTemplate,
    TemplateRefusedError,
    for_template,
    render_sample,
    taking_plain_text,
    tools_option,
    try_rendering,
)

CALL_ID_CHARS = 9
"""Mistral's templates refuse an id of any other length."""
_HELLO, _GENERATING = Message("user", "Hello"), {"add_generation_prompt": True}
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}


def rewrites(messages: Sequence[Message], *, shows_system: bool) -> Iterator[Sequence[Message]]:
    """From the least changed to the most."""
    system, *turns = with_one_system(messages)
    as_text = [turn.as_text() for turn in turns]
    if shows_system or not system.text:
        opening = [system] if system.text else []
        # As it is if the template takes it, since that is what the model's other users send.
        yield messages
        yield [*opening, *turns]
        yield [*opening, *_one_call_a_turn(turns)]
        yield [*opening, *_alternating(as_text)]
    else:
        first, *rest = turns if turns and turns[0].role == "user" else [Message("user", ""), *turns]
        if turns != as_text:
            yield [*_alternating([Message("user", system.text), first]), *rest]
    yield _alternating([Message("user", system.text), *as_text])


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


def _alternating(turns: Sequence[Message]) -> list[Message]:
    """Beginning with the user's turn, which may be empty."""
    runs = groupby([Message("user", ""), *turns], key=lambda turn: turn.role)
    return [Message(role, "\n\n".join(turn.text for turn in run if turn.text)) for role, run in runs]


class NativeTemplate:
    def __init__(
        self, run: RunTemplate, control_tokens: Iterable[str], count_control: CountControl, *, by_message: bool
    ) -> None:
        self.by_message, self._run = by_message, taking_plain_text(run)
        self._run_masked = MaskingTemplate(self._run, control_tokens, count_control)
        self._shows_system = SAMPLE in render_sample(self._run, "system")  # Some leave it out without a word.

    def adapt(self, chat: Chat) -> Chat:
        if any(message.role == "system" for message in chat.messages[1:]) and not self._shows_later_system:
            chat = chat._replace(messages=with_one_system(chat.messages))
        uses_tools = chat.tools or any(message.calls or message.role == "tool" for message in chat.messages)
        if not uses_tools or (self._shows_tools and self._shows_calls):
            return chat
        if self._shows_tools:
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
        """The end of a chat whose last turn is that call. Empty if the template does not show tools."""
        chat = [Message("user", SAMPLE), Message("assistant", "", [call])]
        written = try_rendering(self._run, chat, tools_option([tool])) if self._shows_tools else ""
        return written.rpartition(SAMPLE)[2]

    @cached_property
    def can_continue(self) -> bool:
        return try_rendering(self._run, [_HELLO, Message("assistant", SAMPLE)], _CONTINUING).endswith(SAMPLE)

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows([_HELLO, Message("assistant", "Hello"), Message("system", SAMPLE), _HELLO], {})

    @cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
        return self._shows([_HELLO], tools_option([{"name": "f", "description": SAMPLE, "parameters": parameters}]))

    @cached_property
    def _shows_calls(self) -> bool:
        call = ToolCall("a" * CALL_ID_CHARS, "f", f'{{"city": "{SAMPLE}"}}')
        return self._shows([_HELLO, Message("assistant", "", [call]), Message("tool", "1", call_id=call.id)], {})

    def _shows(self, messages: Sequence[Message], options: Options) -> bool:
        return SAMPLE in try_rendering(self._run, messages, {**options, **_GENERATING})

    def _render(self, draft: Draft, ending: Options) -> MarkedText:
        scenes = (message.text for message in draft.messages if message.role == "scene")
        system = "\n\n".join(filter(None, [draft.memory, *scenes]))
        opening = [Message("system", system)] if system else []
        turns = [message for message in draft.messages if message.role != "scene"]
        options = {**draft.chat.variables, **tools_option(draft.chat.tools), **ending}
        refused: dict[str, TemplateRefusedError] = {}
        for messages in rewrites([*opening, *turns], shows_system=self._shows_system):
            if messages and (key := repr(messages)) not in refused:
                try:
                    return self._run_masked(list(map(for_template, messages)), options)
                except TemplateRefusedError as refusal:
                    refused[key] = refusal
        raise refused.popitem()[1]
