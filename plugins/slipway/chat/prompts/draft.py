"""A chat on its way to being a prompt, and what a format must do with one."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from slipway.chat.messages import Chat, Message
from slipway.chat.prompts.pieces import MarkedText


class Draft(NamedTuple):
    memory: str | None
    """The system messages. None leaves its template out too."""
    messages: Sequence[Message]
    """The scene, then each turn."""
    bot_name: str
    user_name: str

    @classmethod
    def of(cls, chat: Chat) -> Self:
        memory = "\n\n".join(text for role, text in chat.messages if role == "system")
        messages = [message for message in chat.messages if message.role != "system"]
        if not (messages and messages[0].role == "scene"):
            messages.insert(0, Message("scene", ""))
        return cls(memory, messages, chat.bot_name, chat.user_name)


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
