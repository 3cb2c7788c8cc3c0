"""Turns the package's texts into rows of a model's tokens."""

import logging
import random
from itertools import cycle, islice

import torch
from torch import Tensor

from slipway.chat.prompts.template_calls import TemplateRefusedError, taking_plain_text
from slipway.core.text import shorten
from slipway.planning.builds.texts import Texts
from slipway_modeling.chat_template import ChatTemplate, TemplateOverLimitError
from slipway_modeling.tokens import Tokens

log = logging.getLogger(__name__)

_MAX_CHAT_CHARS = 20_000


def token_rows(texts: Texts, tokens: Tokens, *, length: int, most: int) -> Tensor:
    """[rows, length], with at most `most` tokens in all. Each row begins as a prompt does, usually with a BOS."""
    pieces = [*_rendered(texts.chats, tokens), *(f"{document}\n\n" for document in texts.documents)]
    random.Random(0).shuffle(pieces)
    encoded = [tokens.encode(piece) for piece in pieces]
    opening, ids = encoded[0][: tokens.reserved], [index for each in encoded for index in each[tokens.reserved :]]
    room, stream = length - len(opening), cycle(ids)
    rows = max(1, min(most // length, round(len(ids) / room)))
    return torch.tensor([[*opening, *islice(stream, room)] for _ in range(rows)])


def _rendered(chats: list[list[str]], tokens: Tokens) -> list[str]:
    """In the repo's own template. The submitter's is never used, so that builds stay shared."""
    turns = [
        [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), chat)] for chat in chats
    ]
    if tokens.chat_template:
        # Some templates write today's date, which must not change a build.
        fixed_date = "{%- macro strftime_now(format) %}1 January 2025{% endmacro -%}"
        try:
            run = taking_plain_text(ChatTemplate(fixed_date + tokens.chat_template, tokens.named))
            return [run(chat, {})[:_MAX_CHAT_CHARS] for chat in turns]
        except (TemplateRefusedError, TemplateOverLimitError) as error:
            log.warning("The chat template failed, so chats are plain text: %s", shorten(repr(error), 200))
    return ["".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in chat) + "\n" for chat in turns]
