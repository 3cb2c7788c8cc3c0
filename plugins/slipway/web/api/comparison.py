"""Has two deployed models answer the same conversations, and one reward model score both."""

import time
from collections.abc import AsyncIterator
from itertools import islice

import tenacity
from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from slipway.chat import protocol
from slipway.chat.protocol import Conversation
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.text import shorten
from slipway.evaluation.comparison import Comparison, ComparisonEvent, ComparisonRequest, Contestant, Reply, Round
from slipway.evaluation.conversations import conversations
from slipway.ledger.accounts.quotas import gpu_seconds_per_reply
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api import chat
from slipway.web.problems import problem_of
from slipway.web.threads import in_own_thread

router = APIRouter()
_PATIENCE_S = 120  # With a model whose queue is full.
_HISTORY_TOKENS = 40  # A few turns, which a person can read beside the replies.


@router.post("/compare", response_class=StreamingResponse)
async def compare(request: ComparisonRequest, platform: Platform, airflow: Airflow) -> StreamingResponse:
    """As server-sent events: each `round`, and then the `comparison` or a `problem`."""
    contest = await in_own_thread(Contest)(request, platform, airflow.user_name)
    return StreamingResponse(contest.events(), media_type=protocol.EVENT_STREAM, headers={"X-Accel-Buffering": "no"})


class Contest:
    def __init__(self, request: ComparisonRequest, platform: PlatformHook, user: str) -> None:
        """It reads the ledger, so make it in a thread."""
        self._a, self._b = (chat.callee(platform, name, user) for name in (request.a, request.b))
        judges = [chat.callee(platform, request.judge, user)] if request.judge else [self._a, self._b]
        self._rows = {each.name: lookups.submission_row(platform, each.name) for each in (self._a, self._b, *judges)}
        self._judge = next((each for each in judges if self._rows[each.name].served.reward_repo), None)
        if request.judge and not self._judge:
            message = f"There is no reward model in {judges[0].name}."
            raise RefusalError(422, message, "As the judge, name a deployed submission that has a reward_repo.")
        self._conversations = request.conversations or islice(conversations(_HISTORY_TOKENS, seed=0), request.count)

    async def events(self) -> AsyncIterator[str]:
        rounds: list[Round] = []
        try:
            for seed, conversation in enumerate(self._conversations):
                rounds.append(await self._play(conversation, seed))
                yield _as_event(ComparisonEvent(round=rounds[-1]))
        except SlipwayError as error:
            yield _as_event(ComparisonEvent(problem=problem_of(error)))
            return
        name = self._judge.name if self._judge else None
        judge = {"judge": name, "reward_repo": self._rows[name].served.reward_repo} if name else {}
        a, b = (_contestant(self._rows[each.name]) for each in (self._a, self._b))
        comparison = Comparison.model_validate({"a": a, "b": b, **judge})
        yield _as_event(ComparisonEvent(comparison=comparison.after(rounds)))

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "code", None) is Code.NO_CAPACITY),
        stop=tenacity.stop_after_delay(_PATIENCE_S),
        wait=tenacity.wait_exponential(0.5, max=5),
        reraise=True,
    )
    async def _play(self, conversation: Conversation, seed: int) -> Round:
        """Both get the same seed, so that chance decides less, and equal models tie."""
        texts, latencies = [], []
        for model in (self._a, self._b):
            started = time.monotonic()
            texts.append((await chat.ask(model, conversation, {"seed": seed})).model_output)
            latencies.append(round(time.monotonic() - started, 3))
        scores = await chat.rank(self._judge, conversation, texts) if self._judge else (None, None)
        a, b = (
            Reply(text=text, score=score, seconds=seconds)
            for text, score, seconds in zip(texts, scores, latencies, strict=True)
        )
        last = conversation.chat_history[-1].message if conversation.chat_history else conversation.prompt
        return Round(message=shorten(last, 500), a=a, b=b)


def _contestant(row: SubmissionRow) -> Contestant:
    return Contestant(submission_id=row.id, gpu_seconds_per_reply=gpu_seconds_per_reply(row))


def _as_event(event: ComparisonEvent) -> str:
    return protocol.as_event(event.model_dump_json(include=event.model_fields_set))
