"""A chat on its way to being a prompt, and what a format must do with one."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from slipway.chat.messages import Chat, Message
from slipway.chat.prompts.pieces import MarkedText


class Draft(NamedTuple):
    memory: str | None
    """The system message that begins the chat. None leaves its template out too."""
    messages: Sequence[Message]
    """The scene, then each turn."""
    chat: Chat
    """For its names, tools and options. Its own messages are not shortened."""

    @classmethod
    def of(cls, chat: Chat) -> Self:
        messages = list(chat.messages)
        memory = messages.pop(0).text if messages and messages[0].role == "system" else ""
        if not (messages and messages[0].role == "scene"):
            messages.insert(0, Message("scene", ""))
        return cls(memory, messages, chat)


class Format(Protocol):
    """Five templates, or a model's own. It may stop rendering once it has more than `max_chars` characters."""

    by_message: bool
    """Whether old messages are only dropped whole."""

    def adapt(self, chat: Chat) -> Chat:
        """Rewrites what this format has no place for. The other methods take only what comes from here."""

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        """The prompt, up to where the model continues."""

    def render_memory(self, draft: Draft, max_chars: int) -> MarkedText:
        """The part that counts against the memory's half of the window."""

    def render_with_reply(self, draft: Draft, reply: str) -> MarkedText:
        """What a reward model reads."""
