"""Reads a file of conversations, for comparing two models."""

import json

from pydantic import ValidationError

from slipway.chat.protocol import Conversation, Turn
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.evaluation.comparison import MAX_CONVERSATIONS
from slipway.submission.intake.decode import decode
from slipway.submission.intake.limits import MAX_BYTES

_REMEDY = (
    'Give a JSON list, or one JSON value a line. Each is a user\'s message, such as "Hello", or a conversation, '
    'such as {"memory": "…", "chat_history": [{"sender": "User", "message": "Hello"}]}.'
)


def read_conversations(data: bytes) -> list[Conversation]:
    if len(data) > MAX_BYTES:
        raise _refused(f"A file of conversations may have {MAX_BYTES // 1024} KiB.", "Use fewer, or shorter ones.")
    text, decoder, end = decode(data).lstrip("\ufeff").strip(), json.JSONDecoder(), 0
    values: list[object] = []
    try:
        while end < len(text) and len(values) <= MAX_CONVERSATIONS:
            value, end = decoder.raw_decode(text, len(text) - len(text[end:].lstrip()))
            values += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise _refused(f"The file is not JSON: {error}.") from None
    if not 1 <= len(values) <= MAX_CONVERSATIONS:
        raise _refused(f"The file must hold 1 to {MAX_CONVERSATIONS} conversations.")
    return [_conversation(number, value) for number, value in enumerate(values, 1)]


def _conversation(number: int, value: object) -> Conversation:
    try:
        if isinstance(value, str):
            return Conversation(chat_history=(Turn(sender="User", message=value),))
        return Conversation.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = shorten(".".join(map(str, first["loc"])))
        raise _refused(f"Conversation {number}{f', at {where}' if where else ''}: {first['msg']}.") from None


def _refused(message: str, remedy: str = _REMEDY) -> SlipwayError:
    return SlipwayError(Code.INVALID_SUBMISSION, message, remedy)
