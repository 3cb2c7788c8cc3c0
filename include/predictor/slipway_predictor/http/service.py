"""Runs one submission's requests on the model in turn, and drops those whose client has left."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from fastapi import Request

from slipway.chat.images import without_images
from slipway.chat.messages import Chat
from slipway.chat.prompts.fit import PromptTooLongError
from slipway.chat.prompts.template_calls import TemplateRefusedError
from slipway.chat.protocol import DEFAULT_MODEL, Abilities, Score
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.text import shorten
from slipway.serving.access import ALIAS, CALLER
from slipway.storage.formats import Spec
from slipway_predictor.http.bodies import parsed, read_body
from slipway_predictor.http.queueing import Turn
from slipway_predictor.http.workers import Workers
from slipway_predictor.requests import Answer, Call, Delta, Instance

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_BYTES_A_PLACE, _IMAGE_BYTES_A_PLACE, _SMALL_BODY_BYTES = 64 * 1024, 512 * 1024, 8 * 1024
Ask = tuple[Instance, Call]
Part = tuple[int, Delta] | list[Answer] | RefusalError
"""A stream has each delta with the place of its ask, and then either all the answers or a refusal."""
Writer = Callable[[Part], str]
"""Gives the events for each part of one stream."""


class Model(Protocol):
    abilities: Abilities

    async def predict(self, instance: Instance, call: Call) -> Answer: ...

    async def score(self, text: str) -> Score: ...

    async def rank(self, chat: Chat, replies: Sequence[str]) -> list[float]: ...


class Service:
    def __init__(self, model: Model, spec: Spec, workers: Workers) -> None:
        self.model, self.spec, self.started = model, spec, int(time.time())
        self.names = list(dict.fromkeys([spec.service, spec.name, *spec.aliases]))
        self.metrics, self.tallies = workers.metrics, workers.tallies
        self._workers, self._admission = workers, workers.new_admission()

    @property
    def is_idle(self) -> bool:
        return not self._admission.taken

    def require(self, request: Request, name: str) -> None:
        if name not in (*self.names, DEFAULT_MODEL, request.headers.get(ALIAS)):
            message = f"There is no model {shorten(name)} here. This is {self.spec.service}, or {DEFAULT_MODEL}."
            raise RefusalError(404, message, field="model", openai_code="model_not_found")

    async def read(self, request: Request, check: Callable[[object], _Result], remedy: str = "") -> _Result:
        """Parsing waits for admission. That of a large body leaves the event loop free for probes.

        The body is read first, since a slow upload must not hold a place.
        """
        body = await read_body(request)
        text_bytes = len(without_images(body))
        places = text_bytes / _BYTES_A_PLACE + (len(body) - text_bytes) / _IMAGE_BYTES_A_PLACE
        request.state.body_places = math.ceil(places)
        with self._admitted(request, 1):
            if len(body) <= _SMALL_BODY_BYTES:  # Handing it to a thread would cost more.
                return check(parsed(body, remedy))
            return await asyncio.wrap_future(self._workers.parser.submit(lambda: check(parsed(body, remedy))))

    async def score(self, request: Request, text: str) -> Score:
        return (await self._in_turn(request, [lambda _: self.model.score(text)]))[0]

    async def rank(self, request: Request, chat: Chat, replies: Sequence[str]) -> list[float]:
        if not self.spec.reward_uri:
            raise RefusalError(400, "This service has no reward model. Ask one that has.")
        return (await self._in_turn(request, [lambda _: self.model.rank(chat, replies)]))[0]

    async def predict(self, request: Request, asks: Sequence[Ask]) -> list[Answer]:
        progress, turns = self.tallies.begin(request, [call for _, call in asks]), self._workers.turns

        def work(place: int, turn: Turn) -> Awaitable[Answer]:
            def on_step(input_tokens: int, output_tokens: int) -> None:
                if not turn.has_begun:
                    turns.begin(turn)
                    if not progress.has_begun:
                        self.metrics.first_token_seconds.observe(time.monotonic() - turn.joined_at)
                progress.advance(place, input_tokens, output_tokens)

            instance, call = asks[place]
            return self.model.predict(instance, call._replace(on_step=on_step, turn=turn.number))

        jobs = [partial(work, place) for place in range(len(asks))]
        progress.finish(answers := await self._in_turn(request, jobs, sum(call.passes for _, call in asks)))
        self.metrics.input_tokens.inc(sum(each.input_tokens for each in answers))
        self.metrics.output_tokens.inc(sum(each.output_tokens for each in answers))
        return answers

    async def stream(self, request: Request, asks: Sequence[Ask]) -> AsyncIterator[list[Part]]:
        """Yields all the parts that have come since it last did, so that they can be sent in one write.

        It waits for the first, so that an earlier refusal is raised and gets its own status.
        """
        parts: list[Part] = []
        has_parts = asyncio.Event()

        def on_delta(place: int, delta: Delta) -> None:
            parts.append((place, delta))
            has_parts.set()

        async def predict() -> None:
            streamed = [
                (instance, call._replace(on_delta=partial(on_delta, place)))
                for place, (instance, call) in enumerate(asks)
            ]
            try:
                parts.append(await self.predict(request, streamed))
            except RefusalError as refusal:
                parts.append(refusal)
            finally:
                has_parts.set()

        async def batches() -> AsyncIterator[list[Part]]:
            while parts or not task.done():
                await has_parts.wait()
                has_parts.clear()
                batch, parts[:] = parts[:], []
                yield batch
            await task

        task = asyncio.create_task(predict())
        await has_parts.wait()
        if parts and isinstance(parts[0], RefusalError):
            raise parts[0]
        return batches()

    @contextmanager
    def _admitted(self, request: Request, places: int) -> Iterator[Hashable]:
        """Yields the caller, as the turns know it."""
        self._workers.check_wait(caller := (self.spec.name, request.headers.get(CALLER)))
        with self._admission.taking(max(places, request.state.body_places), caller):
            yield caller

    async def _in_turn(
        self, request: Request, jobs: Sequence[Callable[[Turn], Awaitable[_Result]]], places: int = 1
    ) -> list[_Result]:
        with self._admitted(request, places) as caller:
            return await self._await(request, [self._start(request, caller, job) for job in jobs])

    def _start(
        self, request: Request, caller: Hashable, job: Callable[[Turn], Awaitable[_Result]]
    ) -> asyncio.Task[_Result]:
        workers, name = self._workers, self.spec.name
        turn, before_s = workers.turns.join(caller), workers.worked_for_others_s(name)

        async def run() -> _Result:
            await turn.has_entered.wait()
            request.state.waited_s = min(turn.entered_at - turn.joined_at, workers.worked_for_others_s(name) - before_s)
            return await job(turn)

        # A callback, since a task that is cancelled early never runs.
        (task := asyncio.create_task(run())).add_done_callback(lambda _: workers.leave(name, turn))
        return task

    async def _await(self, request: Request, tasks: list[asyncio.Task[_Result]]) -> list[_Result]:
        started, result = time.monotonic(), asyncio.gather(*tasks)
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
            for task in (left, *tasks):
                task.cancel()
            result.add_done_callback(lambda done: done.exception())  # Otherwise asyncio logs what nobody waits for.
        self.metrics.requests.labels(200).inc()
        self.metrics.seconds.observe(time.monotonic() - started)
        return result.result()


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
