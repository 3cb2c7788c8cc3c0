"""Runs requests on the model in turn, off the event loop, and drops those whose client has left."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from fastapi import Request

from slipway.chat.messages import Chat
from slipway.chat.prompts.fit import PromptTooLongError
from slipway.chat.prompts.template_calls import TemplateRefusedError
from slipway.chat.protocol import DEFAULT_MODEL, Abilities, Score
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.text import shorten
from slipway.serving.access import ALIAS, CALLER
from slipway.storage.formats import Spec
from slipway_predictor.http.bodies import parsed, read_body
from slipway_predictor.http.workers import Workers
from slipway_predictor.requests import Answer, Call, Delta, Instance

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_OnStep = Callable[[], None]
Ask = tuple[Instance, Call]
Stream = AsyncIterator[tuple[int, Delta] | list[Answer] | RefusalError]
"""Each delta with the place of its ask, and then either all the answers or a refusal."""


class Model(Protocol):
    abilities: Abilities

    def predict(self, instance: Instance, call: Call) -> Answer: ...

    def score(self, text: str) -> Score: ...

    def rank(self, chat: Chat, replies: Sequence[str]) -> list[float]: ...


class _AbandonedError(Exception):
    pass


class Service:
    """One submission's requests."""

    def __init__(self, model: Model, spec: Spec, workers: Workers) -> None:
        self.model, self.spec, self.started = model, spec, int(time.time())
        self.names = list(dict.fromkeys([spec.service, spec.name, *spec.aliases]))
        self.metrics, self.tallies = workers.metrics, workers.tallies
        self._workers, self._admission = workers, workers.new_queue()

    @property
    def is_idle(self) -> bool:
        return not self._admission.taken

    def require(self, request: Request, name: str) -> None:
        if name not in (*self.names, DEFAULT_MODEL, request.headers.get(ALIAS)):
            message = f"There is no model {shorten(name)} here. This is {self.spec.service}, or {DEFAULT_MODEL}."
            raise RefusalError(404, message, field="model", openai_code="model_not_found")

    async def read(self, request: Request, check: Callable[[object], _Result], remedy: str = "") -> _Result:
        """Parsing is the costly part, so it waits for admission, and leaves the event loop free for probes.

        The body is read first, since a slow upload must not hold a place.
        """
        body = await read_body(request)
        with self._admission.taking(1, _caller(request)):
            return await asyncio.wrap_future(self._workers.parser.submit(lambda: check(parsed(body, remedy))))

    async def score(self, request: Request, text: str) -> Score:
        return (await self._in_turn(request, [lambda _: self.model.score(text)]))[0]

    async def rank(self, request: Request, chat: Chat, replies: Sequence[str]) -> list[float]:
        if not self.spec.reward_uri:
            raise RefusalError(400, "This service has no reward model. Ask one that has.")
        return (await self._in_turn(request, [lambda _: self.model.rank(chat, replies)]))[0]

    async def predict(self, request: Request, asks: Sequence[Ask]) -> list[Answer]:
        progress = self.tallies.begin(request, [call for _, call in asks])

        def work(place: int, on_step: _OnStep) -> Answer:
            def count(input_tokens: int, output_tokens: int) -> None:
                on_step()
                progress.advance(place, input_tokens, output_tokens)

            instance, call = asks[place]
            return self.model.predict(instance, call._replace(on_step=count))

        jobs = [partial(work, place) for place in range(len(asks))]
        progress.finish(answers := await self._in_turn(request, jobs, sum(call.passes for _, call in asks)))
        self.metrics.input_tokens.inc(sum(each.input_tokens for each in answers))
        self.metrics.output_tokens.inc(sum(each.output_tokens for each in answers))
        return answers

    async def stream(self, request: Request, asks: Sequence[Ask]) -> Stream:
        """Waits for the first delta, so that an earlier refusal is raised and gets its own status."""
        loop, deltas = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Delta] | None]()

        def on_delta(place: int, delta: Delta) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, (place, delta))

        async def predict() -> list[Answer] | RefusalError:
            streamed = [
                (instance, call._replace(on_delta=partial(on_delta, place)))
                for place, (instance, call) in enumerate(asks)
            ]
            try:
                return await self.predict(request, streamed)
            except RefusalError as refusal:
                return refusal
            finally:
                deltas.put_nowait(None)

        async def events(delta: tuple[int, Delta] | None) -> Stream:
            while delta is not None:
                yield delta
                delta = await deltas.get()
            yield await task

        task = asyncio.create_task(predict())
        if (first := await deltas.get()) is None and isinstance(refusal := await task, RefusalError):
            raise refusal
        return events(first)

    async def _in_turn(
        self, request: Request, jobs: Sequence[Callable[[_OnStep], _Result]], places: int = 1
    ) -> list[_Result]:
        with self._admission.taking(places, _caller(request)):
            return await self._run(request, jobs)

    async def _run(self, request: Request, jobs: Sequence[Callable[[_OnStep], _Result]]) -> list[_Result]:
        started, has_begun, is_over = time.monotonic(), threading.Event(), threading.Event()

        def on_step() -> None:
            if not has_begun.is_set():
                has_begun.set()
                self.metrics.first_token_seconds.observe(time.monotonic() - started)
            if is_over.is_set():
                raise _AbandonedError

        name, before_s = self.spec.name, self._workers.worked_for_others_s(self.spec.name)

        def begin(job: Callable[[_OnStep], _Result]) -> _Result:
            request.state.waited_s = min(time.monotonic() - started, self._workers.worked_for_others_s(name) - before_s)
            return job(on_step)

        submitted = [self._workers.submit(name, _caller(request), partial(begin, job)) for job in jobs]
        result = asyncio.gather(*map(asyncio.wrap_future, submitted))
        # The body has been read, so the next message can only say that the client has left.
        left = asyncio.ensure_future(request.receive())
        try:
            either: list[asyncio.Future[Any]] = [result, left]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise RefusalError(499, "The client left before its answer was ready.")
            if error := result.exception():
                raise _explained(error)
        except RefusalError as refusal:
            self.metrics.requests.labels(refusal.status).inc()
            request.state.is_counted = True
            raise
        finally:
            is_over.set()
            left.cancel()
            for queued in submitted:
                queued.cancel()
            result.add_done_callback(lambda done: done.exception())  # Otherwise asyncio logs what nobody waits for.
        self.metrics.requests.labels(200).inc()
        self.metrics.seconds.observe(time.monotonic() - started)
        return result.result()


def _caller(request: Request) -> str | None:
    return request.headers.get(CALLER)


def _explained(error: BaseException) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, TemplateRefusedError):
        return RefusalError(400, f"The model's chat template refuses this conversation. {error}")
    if isinstance(error, PromptTooLongError):
        return RefusalError(400, str(error), openai_code="context_length_exceeded")
    if isinstance(error, SlipwayError) and error.code is Code.INVALID_SUBMISSION:
        return RefusalError(400, str(error))
    log.error("A prediction failed", exc_info=error)
    return RefusalError(500, shorten(f"The model failed: {type(error).__name__}: {error}", 600))
