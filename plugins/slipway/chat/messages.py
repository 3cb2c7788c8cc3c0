"""A chat: the messages, tools and calls that a predictor is asked to continue, whichever protocol brought them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from slipway.chat.protocol import Conversation

Tool = Mapping[str, Any]
"""A function's `name`, `description` and `parameters`, as the caller gave them."""
Role = Literal["system", "scene", "user", "assistant", "tool"]
"""A scene is role-play's opening situation."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""

    def as_text(self) -> str:
        """For a model whose template has no tools. `describe` asks for this form."""
        return f'{{"name": {json.dumps(self.name)}, "arguments": {self.arguments}}}'


def describe(tools: Sequence[Tool]) -> str:
    """A system message for a model whose template has no tools."""
    listed = (json.dumps(tool, ensure_ascii=False) for tool in tools)
    how = 'To call one, reply with {"name": <its name>, "arguments": <an object>}.'
    return "\n".join(["You have these tools:", *listed, how])


class Message(NamedTuple):
    role: Role
    text: str
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None
    """The call that a tool's message answers."""
    name: str | None = None
    reasoning: str | None = None

    def as_text(self) -> "Message":
        """Without calls or the role `tool`, for a template that has no place for them."""
        if self.role == "tool":
            return Message("user", f"The tool's result: {self.text}")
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
        turns = (
            Message("assistant" if turn.sender in bot_names else "user", turn.message)
            for turn in conversation.chat_history
        )
        messages = [Message("system", conversation.memory), Message("scene", conversation.prompt), *turns]
        return cls(messages, conversation.bot_name, conversation.user_name)

    def with_tools_as_text(self) -> Self:
        messages = [message.as_text() for message in self.messages]
        if self.tools:
            messages = with_one_system([*messages, Message("system", describe(self.tools))])
        return self._replace(messages=messages, tools=())


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Joins all system messages into the first message."""
    system = "\n\n".join(message.text for message in messages if message.role == "system" and message.text)
    return [Message("system", system), *(message for message in messages if message.role != "system")]
