"""Requests to vLLM's completions API. Every token passes through here, so the way of one is kept short."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from slipway.chat.protocol import FinishReason
from slipway.core.errors import RefusalError
from slipway.core.text import shorten
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import Job, Sample
from slipway_predictor.images.prompts import Images
from slipway_predictor.reply import Reply
from slipway_predictor.requests import Scored

MODEL = "model"
_COMPLETIONS, _WITH_IMAGES = "/v1/completions", "/inference/v1/generate"
KEEP_ALIVE_S = 600
"""How long vLLM is told to keep an idle connection. Ours are given up long before that."""
_SEEDS = 2**62  # vLLM adds each candidate's index to the seed and dies of an overflow, and it reads -1 as no seed.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
_DATA, _DONE = b"data: ", b"data: [DONE]"
_FEW_STREAMS = 16
_MOST_TOKENS_AN_EVENT = 6
_PAUSE_S_A_STREAM, _LONGEST_PAUSE_S = 0.0002, 0.1
_UNDELAYED_TOKENS = 4  # A reply's first tokens may hold no text.


class Connections:
    """They are kept open between requests. When many are in use, tokens travel in batches.

    Waking up for an event costs more than its token does: in vLLM's server, here, and in the gateway.
    """

    def __init__(self, url: str, key: str) -> None:
        self._url, self._headers = url, {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._http: aiohttp.ClientSession | None = None
        self._open = 0

    @property
    def tokens_an_event(self) -> int:
        """For a new request. vLLM sends its first and its last token at once."""
        return min(1 + self._open // _FEW_STREAMS, _MOST_TOKENS_AN_EVENT)

    @property
    def pause_s(self) -> float:
        """How long a stream lets events gather. This holds also for one that began while there were few."""
        return min(self._open * _PAUSE_S_A_STREAM, _LONGEST_PAUSE_S) if self._open > _FEW_STREAMS else 0

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            self._url,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 10),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),  # vLLM ends itself if a step hangs.
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._http:
            yield

    @asynccontextmanager
    async def post(self, request: dict[str, Any], path: str = _COMPLETIONS) -> AsyncIterator[aiohttp.ClientResponse]:
        self._open += 1
        try:
            async with await self._send(path, to_json(request)) as answer:
                if not answer.ok:
                    raise failure(answer.status, await answer.text(errors="replace"))
                yield answer
        finally:
            self._open -= 1

    async def _send(self, path: str, body: bytes) -> aiohttp.ClientResponse:
        assert self._http
        try:
            return await self._http.post(path, data=body)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):  # It closes a connection after an error.
            return await self._http.post(path, data=body)


@dataclass(slots=True)
class _Candidate:
    reply: Reply
    logprob: float = 0
    finish_reason: FinishReason | None = None

    def add(self, choice: dict[str, Any], top: int | None) -> None:
        reply, logprobs, tokens = self.reply, choice.get("logprobs"), choice["token_ids"] or ()
        for place, token in enumerate(tokens):
            scored = None if top is None else _scored(choice["logprobs"], place, top)
            reply.add(token, scored, more_follow=place + 1 < len(tokens))
            self.logprob += logprobs["token_logprobs"][place] if logprobs else 0
            if reply.is_stopped:
                self.finish_reason = "stop"
                return
        if choice["finish_reason"] in ("stop", "length"):
            self.finish_reason = choice["finish_reason"]

    def as_sample(self) -> Sample:
        assert self.finish_reason
        return Sample(self.reply, self.logprob / max(1, self.reply.length), self.finish_reason)


class Completions:
    def __init__(self, connections: Connections, tokens: Tokens, model: str = MODEL, salt: str | None = None) -> None:
        """`model` may name an adapter. Only requests with the same `salt` share cached prefixes."""
        self._connections, self._tokens, self._own = connections, tokens, {"model": model, "cache_salt": salt}

    async def run(self, job: Job) -> list[Sample]:
        """vLLM would stop inside reasoning too, so it is given stop words only to end one candidate among several.

        If one of them stops a candidate's reasoning, the job runs again without them.
        """
        stop = job.params.stopping_words if job.params.candidates > 1 else ()
        return await self._generate(job, stop) or await self._generate(job, ())

    async def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        request = _request(tokens, GenerationParams(temperature=0, max_output_tokens=1)) | {"prompt_logprobs": top}
        async with self._connections.post(request | self._own) as answer:
            [choice] = from_json(await answer.read())["choices"]
        places = ({token: each["logprob"] for token, each in found.items()} for found in choice["prompt_logprobs"][1:])
        return [
            Scored(found[str(token)], _likeliest(found, top)) for token, found in zip(tokens[1:], places, strict=True)
        ]

    async def _generate(self, job: Job, stop: Sequence[str]) -> list[Sample]:
        """Empty if a stop word ended a candidate before its reply."""
        request, top = _request(job.prompt, job.params) | self._options(job, stop), job.steering.top_logprobs
        candidates, unread = [_Candidate(job.new_reply()) for _ in range(job.params.candidates)], b""
        ours = theirs = len(candidates)  # How many go on here, and how many in vLLM.
        # Leaving before the answer's end closes the connection, which makes vLLM drop the request.
        path, request = (_WITH_IMAGES, _with_images(request, job.images)) if job.images else (_COMPLETIONS, request)
        async with self._connections.post(request | self._own, path) as answer:
            while ours and (data := await answer.content.readany()):  # All that has come.
                *lines, unread = (unread + data).split(b"\n")
                for choice in _choices(lines):
                    theirs -= choice["finish_reason"] is not None
                    if not (candidate := candidates[choice["index"]]).finish_reason:
                        candidate.add(_as_completion(choice) if job.images else choice, top)
                        if choice.get("stop_reason") is not None and not candidate.reply.is_stopped:
                            return []
                        ours -= candidate.finish_reason is not None
                job.on_step()
                if ours and candidates[0].reply.length >= _UNDELAYED_TOKENS and (pause_s := self._connections.pause_s):
                    await asyncio.sleep(pause_s)
            if ours:
                raise RuntimeError("vLLM ended its answer before every candidate had finished")
            if not theirs:
                await answer.content.read()
        return [candidate.as_sample() for candidate in candidates]

    def _options(self, job: Job, stop: Sequence[str]) -> dict[str, Any]:
        steering = job.steering
        return {
            "stream": True,
            "stream_interval": self._connections.tokens_an_event,
            "seed": None if job.seed is None else job.seed % _SEEDS,
            "stop": stop,
            "stop_token_ids": sorted({*job.end_ids, *self._tokens.special_ids(stop)}),
            "ignore_eos": steering.ignore_eos,
            "min_tokens": steering.min_tokens,
            "logit_bias": dict(steering.logit_bias) or None,
            "logprobs": (steering.top_logprobs or 0) if job.needs_logprobs else None,
            "priority": job.turn,
            "structured_outputs": {"grammar": job.grammar.text} if job.grammar else None,
        }


def _request(prompt: list[int], params: GenerationParams) -> dict[str, Any]:
    # All are sent, since one that is left out takes the model's own default.
    return params.model_dump(include=_SAMPLING) | {
        "prompt": prompt,
        "n": params.candidates,
        "max_tokens": params.max_output_tokens,
        # Otherwise a stop word that holds a special token among other text would never match.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        # Replies are decoded here, since vLLM may rebuild the tokenizer into another.
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def _with_images(request: dict[str, Any], images: Images) -> dict[str, Any]:
    """The same request, for the one route that takes both tokens and images."""
    outer = ("prompt", "stream", "priority", "return_token_ids", "return_tokens_as_token_ids")
    return {
        "token_ids": images.short_prompt,
        "content_parts": [{"type": "image_url", "url": each.url} for each in images.seen],
        "sampling_params": {name: value for name, value in request.items() if name not in outer},
        "stream": True,
        "priority": request["priority"],
    }


def _as_completion(choice: dict[str, Any]) -> dict[str, Any]:
    """That route gives log-probabilities in a shape of its own."""
    if not choice.get("logprobs"):
        return choice
    tokens = choice["logprobs"]["content"] or ()
    top = [{str(other["token_id"]): other["logprob"] for other in each["top_logprobs"]} for each in tokens]
    return choice | {"logprobs": {"token_logprobs": [each["logprob"] for each in tokens], "top_logprobs": top}}


def _choices(lines: list[bytes]) -> list[dict[str, Any]]:
    choices = []
    for line in lines:
        if line.startswith(_DATA) and not line.startswith(_DONE):
            if "error" in (event := from_json(line[len(_DATA) :])):
                raise failure(event["error"].get("code"), json.dumps(event))
            choices += event["choices"]
    return choices


def _scored(logprobs: dict[str, Any], place: int, top: int) -> Scored:
    return Scored(logprobs["token_logprobs"][place], _likeliest(logprobs["top_logprobs"][place] or {}, top))


def _likeliest(found: dict[str, float], top: int) -> list[tuple[int, float]]:
    """vLLM adds the token that was chosen, wherever it ranks."""
    ranked = sorted(found.items(), key=lambda each: -each[1])[:top]
    return [(int(token.removeprefix("token_id:")), logprob) for token, logprob in ranked]


def failure(status: object, body: str) -> Exception:
    if status == HTTPStatus.BAD_REQUEST:
        return RefusalError(
            400, f"The engine refuses this request. {shorten(json.loads(body)['error']['message'], 500)}"
        )
    return RuntimeError(f"vLLM answered {status}: {shorten(body, 500)}")
