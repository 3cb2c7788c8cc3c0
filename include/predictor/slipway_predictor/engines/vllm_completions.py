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
from slipway.core.text import shorten
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import EngineRefusedError, Job, Sample
from slipway_predictor.replies.reply import Reply

MODEL = "model"
_SEEDS = 2**62  # vLLM adds each candidate's index to the seed and dies of an overflow, and it reads -1 as no seed.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass
class _Candidate:
    reply: Reply
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Completions:
    def __init__(self, http: httpx.Client, tokens: Tokens) -> None:
        self._http, self._tokens = http, tokens

    def run(self, job: Job) -> list[Sample]:
        """vLLM would stop inside reasoning too, so it is given stop words only to end one candidate among several.

        If one of them stops a candidate's reasoning, the job runs again without them.
        """
        stop = job.params.stopping_words if job.params.candidates > 1 else ()
        return self._generate(job, stop) or self._generate(job, ())

    def logprobs(self, tokens: list[int]) -> list[float]:
        request = self._request(tokens, GenerationParams(temperature=0, max_output_tokens=1), ())
        [choice] = _checked(self._http.post("/v1/completions", json=request | {"prompt_logprobs": 0})).json()["choices"]
        places = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        return [found[str(token)]["logprob"] for token, found in places]

    def _generate(self, job: Job, stop: Sequence[str]) -> list[Sample]:
        """Empty if a stop word ended a candidate before its reply."""
        seed = None if job.seed is None else job.seed % _SEEDS
        request = self._request(job.prompt, job.params, stop) | {"seed": seed, "stream": True}
        candidates = [_Candidate(job.new_reply()) for _ in range(job.params.candidates)]
        with closing(self._choices(request)) as choices:  # Closing the connection makes vLLM drop the request.
            for choice in choices:
                job.on_step()
                if (candidate := candidates[choice["index"]]).finish_reason:
                    continue
                reply = candidate.reply
                for token in choice["token_ids"] or ():
                    if not reply.is_stopped:
                        reply.add(token)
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
        with self._http.stream("POST", "/v1/completions", json=request) as answer:
            for data in (each.data for each in EventSource(_checked(answer)).iter_sse()):
                if data == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise _failure(event["error"].get("code"), data)
                yield from event["choices"]

    def _request(self, prompt: list[int], params: GenerationParams, stop: Sequence[str]) -> dict[str, Any]:
        # All are sent, since one that is left out takes the model's own default.
        return params.model_dump(include=_SAMPLING) | {
            "model": MODEL,
            "prompt": prompt,
            "n": params.candidates,
            "max_tokens": params.max_output_tokens,
            "stop": stop,
            "stop_token_ids": sorted(self._tokens.stop_ids(stop)),
            # Otherwise a stop word that holds a special token among other text would never match.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            # Replies are decoded here, since vLLM may rebuild the tokenizer into another.
            "return_token_ids": True,
        }


def _checked(answer: httpx.Response) -> httpx.Response:
    if answer.is_error:
        raise _failure(answer.status_code, answer.read().decode(errors="replace"))
    return answer


def _failure(status: object, body: str) -> Exception:
    if status == HTTPStatus.BAD_REQUEST:
        return EngineRefusedError(shorten(json.loads(body)["error"]["message"], 500))
    return RuntimeError(f"vLLM answered {status}: {shorten(body, 500)}")
