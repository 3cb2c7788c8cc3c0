"""A chat: the messages, tools and calls that a predictor is asked to continue, whichever protocol brought them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from slipway.chat.images import Image
from slipway.chat.protocol import Conversation

Tool = Mapping[str, Any]
"""A function's `name`, `description` and `parameters`, as the caller gave them."""
Role = Literal["system", "scene", "user", "assistant", "tool"]
"""A scene is role-play's opening situation."""
_RESULT, _LEFT_OUT = "The tool's result: ", "(An image, which is left out.)"


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""

    def as_text(self) -> str:
        """For a model whose template has no tools. `describe` asks for this form."""
        return f'{{"name": {json.dumps(self.name)}, "arguments": {self.arguments}}}'


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def describe(tools: Sequence[Tool], call: str = '{"name": <its name>, "arguments": <an object>}.') -> str:
    """A system message for a model whose template does not show tools."""
    listed = (json.dumps(tool, ensure_ascii=False) for tool in tools)
    return "\n".join(["You have these tools:", *listed, f"To call one, reply with {call}"])


class Message(NamedTuple):
    role: Role
    text: str
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None
    """The call that a tool's message answers."""
    name: str | None = None
    reasoning: str | None = None
    parts: Sequence[str | Image] = ()
    """If it has images: those and its texts, in order."""

    @classmethod
    def of(cls, role: Role, parts: Sequence[str | Image]) -> Self:
        texts = [part for part in parts if isinstance(part, str)]
        return cls(role, "\n".join(texts), parts=parts if len(texts) < len(parts) else ())

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    def followed_by(self, other: "Message") -> "Message":
        """One turn for both, where this one has no calls."""
        text = "\n\n".join(filter(None, [self.text, other.text]))
        parts = filter(None, [*(self.parts or [self.text]), *(other.parts or [other.text])])
        joined = Message(self.role, text, other.calls, reasoning=other.reasoning if other.calls else None)
        return joined._replace(parts=list(parts)) if self.parts or other.parts else joined

    def as_text(self) -> "Message":
        """Without calls or the role `tool`, for a template that has no place for them."""
        if self.role == "tool":
            return Message("user", f"{_RESULT}{self.text}", parts=[_RESULT, *self.parts] if self.parts else ())
        if not self.calls:
            return self
        return Message(self.role, "\n".join(filter(None, [self.text, *(call.as_text() for call in self.calls)])))


class Chat(NamedTuple):
    messages: Sequence[Message]
    bot_name: str = "Bot"
    user_name: str = "User"
    tools: Sequence[Tool] = ()
    variables: Mapping[str, object] = {}
    """For the model's own template, over the submission's."""
    continues: bool = False
    """The last message is the assistant's, and the model goes on with it."""

    @classmethod
    def of(cls, conversation: Conversation) -> Self:
        bot_names = {conversation.bot_name, "bot"} - {conversation.user_name}
        turns = []
        for place, turn in enumerate(conversation.chat_history):
            images = [Image(image.url, f"chat_history.{place}.images") for image in turn.images]
            turns.append(Message.of("assistant" if turn.sender in bot_names else "user", [*images, turn.message]))
        messages = [Message("system", conversation.memory), Message("scene", conversation.prompt), *turns]
        return cls(messages, conversation.bot_name, conversation.user_name)

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages if message.parts for image in message.images]

    def without_first_images(self, count: int) -> Self:
        messages = []
        for message in self.messages:
            if count and message.parts:
                dropped = set([place for place, part in enumerate(message.parts) if isinstance(part, Image)][:count])
                kept = Message.of(message.role, [part for at, part in enumerate(message.parts) if at not in dropped])
                message = message._replace(text=kept.text or ("" if kept.parts else _LEFT_OUT), parts=kept.parts)
                count -= len(dropped)
            messages.append(message)
        return self._replace(messages=messages)

    def with_tools_as_text(self) -> Self:
        messages = [message.as_text() for message in self.messages]
        if self.tools:
            messages = with_one_system([*messages, Message("system", describe(self.tools))])
        return self._replace(messages=messages, tools=())


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Joins all system messages into the first message."""
    system = "\n\n".join(message.text for message in messages if message.role == "system" and message.text)
    return [Message("system", system), *(message for message in messages if message.role != "system")]
