"""Thumbs, battles and their votes. Unlike a call, each needs the ledger."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, Self, TypeVar

from aiohttp import web
from pydantic import Field, ValidationError, model_validator
from pydantic_core import from_json

from slipway.arenas.arena import Winner
from slipway.arenas.ratings import draw
from slipway.core.errors import RefusalError, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.text import printable
from slipway.ledger.arenas import battles
from slipway.ledger.database import Ledger
from slipway.ledger.serving import thumbs
from slipway.serving.feedback import VOTING_TIME, Origin, checksum
from slipway.serving.requests import bare_answer_id
from slipway.serving.routing import ArenaRoute, Grant
from slipway_gateway.auth import require_key
from slipway_gateway.proxy import Proxy, ProxyRequest
from slipway_gateway.routing_table import RoutingCache

_Result = TypeVar("_Result")
_SHOWN = ("role", "content", "tool_calls")  # Not its reasoning, which only some members have.
_MAX_COMMENT_CHARS = 2000


class _Feedback(Frozen):
    id: str = Field(max_length=200)
    rating: Literal["up", "down"] | None = None
    winner: Winner | None = None
    comment: str | None = Field(None, max_length=_MAX_COMMENT_CHARS, exclude=True)

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if (self.rating is None) == (self.winner is None):
            raise ValueError
        return self


class Votes:
    def __init__(self, ledger: Ledger, routing: RoutingCache, proxy: Proxy) -> None:
        self._ledger, self._routing, self._proxy = ledger, routing, proxy
        self._chance = random.SystemRandom()
        self._writers = ThreadPoolExecutor(2, "votes")  # Their own, so that a flood cannot hold up the routing table.

    async def take_feedback(self, grant: Grant, raw: bytes) -> web.Response:
        try:
            feedback = _Feedback.model_validate_json(raw)
        except ValidationError:
            shapes = (
                '{"id", "rating": "up" | "down"} for an answer, or {"id", "winner": "a" | "b" | "tie"} for a battle'
            )
            raise RefusalError(400, f'Send {shapes}. A "comment" may have {_MAX_COMMENT_CHARS:,} characters.') from None
        if feedback.winner:
            await self._write(battles.vote, feedback.id, _voter(grant), feedback.winner)
        else:
            await self._rate(grant, bare_answer_id(feedback.id), feedback.comment, is_up=feedback.rating == "up")
        return web.json_response(feedback.model_dump(exclude_none=True))

    async def _rate(self, grant: Grant, answer_id: str, comment: str | None, *, is_up: bool) -> None:
        table = self._routing.current
        origin = Origin.read(answer_id, table.secret, grant.id)
        if not origin or time.time() > origin.at + VOTING_TIME.total_seconds():
            raise RefusalError(404, "There is no such answer. Only the key that got it may rate it, within a day.")
        endpoint = next((name for name in table.endpoints if checksum(name) == origin.route), "")
        comment = printable(comment.replace("\r\n", "\n")) if comment else None  # Postgres cannot store NUL.
        await self._write(partial(thumbs.record, is_up=is_up, comment=comment), answer_id, origin, endpoint)

    def pair_for(self, arena: ArenaRoute, body: Mapping[str, Any]) -> list[str]:
        if body.get("stream") or body.get("n") not in (None, 1):
            raise RefusalError(400, "A battle has one whole reply from each side. Leave out stream and n.")
        return draw(arena.members, self._chance)

    async def battle(self, call: ProxyRequest, pair: list[str]) -> web.Response:
        """If a side fails, nothing is recorded, and so there is nothing to vote on."""
        if self._routing.is_failing:
            raise _no_ledger()
        sides = (call._replace(route=call.route._replace(weights={name: 1}), is_blind=True) for name in pair)
        tasks = [asyncio.create_task(self._reply(side)) for side in sides]
        try:
            a, b = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()  # Frees the other side's engine.
        battle_id = await self._write(battles.record, call.route.name, *pair, _voter(require_key(call.grant)))
        return web.json_response({"id": battle_id, "a": a, "b": b})

    async def _reply(self, side: ProxyRequest) -> dict[str, Any]:
        answer = await self._proxy.forward(side)
        try:
            body = from_json(
                answer.body if isinstance(answer, web.Response) and isinstance(answer.body, bytes) else b""
            )
            if answer.status == 400:
                raise RefusalError(400, body["error"]["message"], openai_code=body["error"].get("code"))
            message = body["choices"][0]["message"]
            return {name: message[name] for name in _SHOWN if name in message}
        except (ValueError, LookupError, TypeError):
            raise RefusalError(503, "A side failed, so this battle counts for nobody. Try again.") from None

    async def _write(self, record: Callable[..., _Result], *what: object) -> _Result:
        if self._routing.is_failing:
            raise _no_ledger()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._writers, record, self._ledger, *what)
        except RefusalError:
            raise
        except SlipwayError:
            raise _no_ledger() from None


def _voter(grant: Grant) -> str:
    return f"key {grant.id}"


def _no_ledger() -> RefusalError:
    return RefusalError(503, "Votes cannot be recorded now. Try again shortly.", retry_after_s=5)
