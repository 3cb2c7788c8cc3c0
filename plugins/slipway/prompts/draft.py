"""A conversation on its way to being a prompt, and what a format must do with one."""

import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

from slipway.core.protocol import Conversation
from slipway.prompts.pieces import MarkedText


class Message(NamedTuple):
    role: Literal["scene", "user", "assistant"]
    text: str


class Draft(NamedTuple):
    memory: str | None
    """None leaves its template out too."""
    messages: Sequence[Message]
    """The scene, then each turn."""
    bot_name: str
    user_name: str

    @classmethod
    def of(cls, conversation: Conversation) -> Self:
        bot_names = {conversation.bot_name, "bot"} - {conversation.user_name}
        turns = (
            Message("assistant" if turn.sender in bot_names else "user", turn.message)
            for turn in conversation.chat_history
        )
        messages = [Message("scene", conversation.prompt), *turns]
        return cls(conversation.memory, messages, conversation.bot_name, conversation.user_name)


class Format(Protocol):
    """Five templates, or a model's own. It may stop rendering once it has more than `max_chars` characters."""

    by_message: bool
    """Whether old messages are only dropped whole."""

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        """The prompt, up to where the model continues."""

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        """The part that counts against the memory's half of the window."""

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        """What a reward model reads."""
