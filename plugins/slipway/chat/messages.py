"""A chat: what a predictor is asked to continue, whichever protocol brought it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from slipway.chat.protocol import Conversation

Role = Literal["system", "scene", "user", "assistant"]
"""A scene is role-play's opening situation."""


class Message(NamedTuple):
    role: Role
    text: str


class Chat(NamedTuple):
    messages: Sequence[Message]
    bot_name: str = "Bot"
    user_name: str = "User"

    @classmethod
    def of(cls, conversation: Conversation) -> Self:
        bot_names = {conversation.bot_name, "bot"} - {conversation.user_name}
        turns = (
            Message("assistant" if turn.sender in bot_names else "user", turn.message)
            for turn in conversation.chat_history
        )
        messages = [Message("system", conversation.memory), Message("scene", conversation.prompt), *turns]
        return cls(messages, conversation.bot_name, conversation.user_name)
