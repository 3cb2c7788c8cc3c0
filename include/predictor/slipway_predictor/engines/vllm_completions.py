"""Requests to vLLM's completions API."""

import json
import statistics
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import httpx
from httpx_sse import EventSource

from slipway.chat.protocol import FinishReason
from slipway.core.errors import RefusalError
from slipway.core.text import shorten
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import Job, Sample
from slipway_predictor.reply import Reply
from slipway_predictor.requests import Scored

MODEL = "model"
_SEEDS = 2**62  # vLLM adds each candidate's index to the seed and dies of an overflow, and it reads -1 as no seed.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass
class _Candidate:
    reply: Reply
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Completions:
    def __init__(self, http: httpx.Client, tokens: Tokens, model: str = MODEL, salt: str | None = None) -> None:
        """`model` may name an adapter. Only requests with the same `salt` share cached prefixes."""
        self._http, self._tokens, self._own = http, tokens, {"model": model, "cache_salt": salt}

    def call(self, path: str, body: dict[str, Any]) -> httpx.Response:
        return _checked(self._http.post(path, json=body))

    def run(self, job: Job) -> list[Sample]:
        """vLLM would stop inside reasoning too, so it is given stop words only to end one candidate among several.

        If one of them stops a candidate's reasoning, the job runs again without them.
        """
        stop = job.params.stopping_words if job.params.candidates > 1 else ()
        return self._generate(job, stop) or self._generate(job, ())

    def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        request = _request(tokens, GenerationParams(temperature=0, max_output_tokens=1)) | {"prompt_logprobs": top}
        [choice] = self.call("/v1/completions", request | self._own).json()["choices"]
        places = ({token: each["logprob"] for token, each in found.items()} for found in choice["prompt_logprobs"][1:])
        return [
            Scored(found[str(token)], _likeliest(found, top)) for token, found in zip(tokens[1:], places, strict=True)
        ]

    def _generate(self, job: Job, stop: Sequence[str]) -> list[Sample]:
        """Empty if a stop word ended a candidate before its reply."""
        request, top = _request(job.prompt, job.params) | self._options(job, stop), job.steering.top_logprobs
        candidates = [_Candidate(job.new_reply()) for _ in range(job.params.candidates)]
        with closing(self._choices(request)) as choices:  # Closing the connection makes vLLM drop the request.
            for choice in choices:
                job.on_step()
                if (candidate := candidates[choice["index"]]).finish_reason:
                    continue
                reply = candidate.reply
                for place, token in enumerate(choice["token_ids"] or ()):
                    if not reply.is_stopped:
                        reply.add(token, None if top is None else _scored(choice["logprobs"], place, top))
                candidate.logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else ()
                if choice.get("stop_reason") is not None and not reply.is_stopped:
                    return []
                if reply.is_stopped or choice["finish_reason"] in ("stop", "length"):
                    candidate.finish_reason = "stop" if reply.is_stopped else choice["finish_reason"]
                if all(each.finish_reason for each in candidates):
                    return [
                        Sample(each.reply, statistics.fmean(each.logprobs or [0]), each.finish_reason)
                        for each in candidates
                        if each.finish_reason
                    ]
        raise RuntimeError("vLLM ended its answer before every candidate had finished")

    def _choices(self, request: dict[str, Any]) -> Generator[dict[str, Any]]:
        with self._http.stream("POST", "/v1/completions", json=request | self._own) as answer:
            for data in (each.data for each in EventSource(_checked(answer)).iter_sse()):
                if data == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise _failure(event["error"].get("code"), data)
                yield from event["choices"]

    def _options(self, job: Job, stop: Sequence[str]) -> dict[str, Any]:
        steering = job.steering
        return {
            "stream": True,
            "seed": None if job.seed is None else job.seed % _SEEDS,
            "stop": stop,
            "stop_token_ids": sorted({*job.end_ids, *self._tokens.special_ids(stop)}),
            "ignore_eos": steering.ignore_eos,
            "min_tokens": steering.min_tokens,
            "logit_bias": dict(steering.logit_bias) or None,
            "logprobs": steering.top_logprobs or 0,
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


def _scored(logprobs: dict[str, Any], place: int, top: int) -> Scored:
    return Scored(logprobs["token_logprobs"][place], _likeliest(logprobs["top_logprobs"][place] or {}, top))


def _likeliest(found: dict[str, float], top: int) -> list[tuple[int, float]]:
    """vLLM adds the token that was chosen, wherever it ranks."""
    ranked = sorted(found.items(), key=lambda each: -each[1])[:top]
    return [(int(token.removeprefix("token_id:")), logprob) for token, logprob in ranked]


def _checked(answer: httpx.Response) -> httpx.Response:
    if answer.is_error:
        raise _failure(answer.status_code, answer.read().decode(errors="replace"))
    return answer


def _failure(status: object, body: str) -> Exception:
    if status == HTTPStatus.BAD_REQUEST:
        return RefusalError(
            400, f"The engine refuses this request. {shorten(json.loads(body)['error']['message'], 500)}"
        )
    return RuntimeError(f"vLLM answered {status}: {shorten(body, 500)}")
