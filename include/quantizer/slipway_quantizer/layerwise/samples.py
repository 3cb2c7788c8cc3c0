"""Turns an owner's conversations and the package's texts into rows of a model's tokens."""

import hashlib
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, cycle, islice

import torch
from torch import Tensor

from slipway.chat.prompts.template_calls import RunTemplate, TemplateRefusedError, adapted
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.evaluation.suites.cases import CASES_NAME, Case, stored_cases
from slipway.planning.builds.texts import Texts
from slipway.planning.plan import CalibrationSuite
from slipway.storage.uris import open_store
from slipway_modeling.chat_template import ChatTemplate, TemplateOverLimitError
from slipway_modeling.tokens import Tokens

log = logging.getLogger(__name__)

Turns = list[dict[str, str]]
_MAX_CHAT_CHARS = 20_000
_MOST_CONVERSATIONS, _FEWEST_CONVERSATIONS = 2000, 16


def conversations_of(suite: CalibrationSuite) -> list[Turns]:
    """A sample of them, in an order that depends only on the suite."""
    if (stored := open_store(suite.uri).read(CASES_NAME)) is None:
        message, remedy = "The suite that it was to be calibrated on has been removed.", "Add it again, and resubmit."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, remedy, field="calibration")
    if hashlib.sha256(stored).hexdigest() != suite.digest:
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"The suite at {suite.uri} is damaged.", "Add it again.")
    header, *lines = stored.splitlines()
    chosen = random.Random(0).sample(lines, min(len(lines), _MOST_CONVERSATIONS))
    return list(filter(None, map(_turns, stored_cases([header, *chosen]))))


def _turns(case: Case) -> Turns:
    """Its messages' text, and then the reply that it expects, if it gives one whole."""
    replies = [each.value for each in case.assertions if each.type in ("expected", "equals") and not each.negated]
    said = [(each["role"], each.get("content")) for each in case.request["messages"]]
    said += [("assistant", reply) for reply in replies[:1]]
    return [{"role": role, "content": text} for role, text in said if text and isinstance(text, str)]


def token_rows(texts: Texts, tokens: Tokens, *, length: int, most: int, own: Sequence[Turns] = ()) -> Tensor:
    """[rows, length], with at most `most` tokens in all. Each row begins as a prompt does, usually with a BOS.

    `own` conversations come first, and the texts fill what they leave.
    """
    render = _Renderer(tokens)
    chats = (
        [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), chat)]
        for chat in texts.chats
    )
    pieces = [*map(render, chats), *(f"{document}\n\n" for document in texts.documents)]
    random.Random(0).shuffle(pieces)
    share = most // max(1, min(len(own), _FEWEST_CONVERSATIONS))  # So that no long one is all that is seen.
    encoded = chain(
        _without_repeats(own, render, tokens, share), (tokens.encode(each)[tokens.reserved :] for each in pieces)
    )
    opening, ids = tokens.encode(pieces[0])[: tokens.reserved], list(islice(chain.from_iterable(encoded), most))
    room, stream = length - len(opening), cycle(ids)
    rows = max(1, min(most // length, round(len(ids) / room)))
    return torch.tensor([[*opening, *islice(stream, room)] for _ in range(rows)])


def _without_repeats(
    own: Sequence[Turns], render: Callable[[Turns], str], tokens: Tokens, share: int
) -> Iterator[list[int]]:
    """A system prompt that many have is shown once. Of a long conversation, the end is kept, where its reply is."""
    shown: set[str] = set()
    for turns in own:
        new = [turn for turn in turns if turn["role"] != "system" or turn["content"] not in shown]
        shown.update(turn["content"] for turn in turns if turn["role"] == "system")
        if new:
            yield tokens.encode(render(new))[tokens.reserved :][-share:]


class _Renderer:
    """In the repo's own template. The submitter's is never used, so that builds stay shared."""

    def __init__(self, tokens: Tokens) -> None:
        self._template: RunTemplate | None = None
        if tokens.chat_template:
            # Some templates write today's date, which must not change a build.
            fixed_date = "{%- macro strftime_now(format) %}1 January 2025{% endmacro -%}"
            try:
                self._template = adapted(ChatTemplate(fixed_date + tokens.chat_template, tokens.named))
            except (TemplateRefusedError, TemplateOverLimitError) as error:
                self._give_up(error)

    def __call__(self, turns: Turns) -> str:
        if self._template:
            try:
                return self._template(turns, {})[-_MAX_CHAT_CHARS:]
            except TemplateRefusedError:
                pass  # It may take other chats. Its words could quote this one, so they are not logged.
            except TemplateOverLimitError as error:
                self._give_up(error)
        return "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in turns)[-_MAX_CHAT_CHARS:] + "\n"

    def _give_up(self, error: Exception) -> None:
        log.warning("The chat template failed, so chats are plain text: %s", shorten(repr(error), 200))
        self._template = None
