"""Requests to vLLM's completions API."""

import json
import statistics
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import httpx

from slipway.core.events import event_data
from slipway.core.generation import GenerationParams
from slipway.core.protocol import FinishReason
from slipway_predictor.engine import Job, Outcome, Sample
from slipway_predictor.tokens import Tokens

MODEL = "model"
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass
class _Candidate:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Completions:
    def __init__(self, http: httpx.Client, tokens: Tokens) -> None:
        self._http, self._tokens = http, tokens

    def run(self, job: Job) -> list[Outcome]:
        """vLLM would stop inside reasoning too. Where it has, the job runs again and the stop words are found here."""
        return self._generate(job, job.params.stopping_words) or self._generate(job, ())

    def logprobs(self, tokens: list[int]) -> list[float]:
        request = self._request(tokens, GenerationParams(temperature=0, max_output_tokens=1, stopping_words=()))
        [choice] = _checked(self._http.post("/v1/completions", json=request | {"prompt_logprobs": 0})).json()["choices"]
        places = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        return [found[str(token)]["logprob"] for token, found in places]

    def _generate(self, job: Job, stop: Sequence[str]) -> list[Outcome]:
        """Empty if a stop word ended a candidate before its reply."""
        request = self._request(job.prompt, job.params) | {"stop": stop, "seed": job.seed, "stream": True}
        candidates, stop_ids = (
            [_Candidate() for _ in range(job.params.candidates)],
            self._tokens.stop_ids(job.params.stopping_words),
        )

        def text(candidate: _Candidate) -> str:
            return self._tokens.replies(job.prompt, [candidate.ids], stop_ids)[0]

        with closing(self._choices(request)) as choices:  # Closing the connection makes vLLM drop the request.
            for choice in choices:
                job.on_step()
                if (candidate := candidates[choice["index"]]).finish_reason:
                    continue
                candidate.ids += choice["token_ids"] or ()
                candidate.logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else ()
                if isinstance(choice.get("stop_reason"), str) and not job.is_stopped(text(candidate)):
                    return []
                if choice["finish_reason"] == "stop" or (
                    not stop and job.params.stopping_words and job.is_stopped(text(candidate))
                ):
                    candidate.finish_reason = "stop"
                elif choice["finish_reason"] == "length":
                    candidate.finish_reason = "length"
                if job.on_written:
                    job.on_written(text(candidate))
                if all(each.finish_reason for each in candidates):
                    return [
                        Outcome(
                            Sample(text(each), statistics.fmean(each.logprobs or [0])),
                            len(each.ids),
                            each.finish_reason,
                        )
                        for each in candidates
                        if each.finish_reason
                    ]
        raise RuntimeError("vLLM ended its answer before every candidate had finished")

    def _choices(self, request: dict[str, Any]) -> Generator[dict[str, Any]]:
        with self._http.stream("POST", "/v1/completions", json=request) as answer:
            for data in event_data(_checked(answer).iter_bytes()):
                if data == "[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise RuntimeError(f"vLLM failed: {data[:500]}")
                yield from event["choices"]

    def _request(self, prompt: list[int], params: GenerationParams) -> dict[str, Any]:
        # All are sent, since one that is left out takes the model's own default.
        return params.model_dump(include=_SAMPLING) | {
            "model": MODEL,
            "prompt": prompt,
            "n": params.candidates,
            "max_tokens": params.max_output_tokens,
            "stop": params.stopping_words,
            "stop_token_ids": sorted(self._tokens.stop_ids(params.stopping_words)),
            # Otherwise a stop word that holds a special token among other text would never match.
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
            # Replies are decoded here, since vLLM may rebuild the tokenizer into another.
            "return_token_ids": True,
        }


def _checked(answer: httpx.Response) -> httpx.Response:
    if answer.is_error:
        raise RuntimeError(f"vLLM answered {answer.status_code}: {answer.read().decode(errors='replace')[:500]}")
    return answer
