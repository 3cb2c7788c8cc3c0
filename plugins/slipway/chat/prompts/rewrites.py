"""Rewrites of a conversation, for a template that refuses it as it was sent."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby

from slipway.chat.messages import Message, with_one_system

CALL_ID_CHARS = 9
"""Mistral's templates refuse an id of any other length."""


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
