"""`completions`: finished prompts, to which no template is applied."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from slipway.storage.formats import Spec
from slipway.submission.generation import Integer
from slipway_predictor.http.openai.choices import Choice, chunk_writer, token_text, usage
from slipway_predictor.http.openai.request import MAX_CHOICES, Head, OpenAIRequest, TopLogprobs, choices_of, refusal
from slipway_predictor.http.service import Ask, Writer
from slipway_predictor.requests import Answer, Delta, TokenLogprob, Wanted


def _is_prompt(given: object) -> bool:
    is_ids = isinstance(given, list) and bool(given) and all(type(token) is int and token >= 0 for token in given)
    return is_ids or isinstance(given, str)


def _prompts(given: Any) -> list[str | list[int]]:
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and 0 < len(given) <= MAX_CHOICES and all(map(_is_prompt, given)):
        return given
    raise ValueError(f"give a prompt as text or as a list of token ids, or a list of up to {MAX_CHOICES} such prompts")


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: Integer | None = Field(None, ge=0)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    n: Integer = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda given: None if given is False else given)] = None
    echo: bool = False

    def asks(self, spec: Spec) -> list[Ask]:
        if self.max_tokens == 0 and not self.echo:
            raise refusal("max_tokens", "It may be 0 only with echo.")
        call = self._call(spec, self.max_completion_tokens or self.max_tokens, self.logprobs, Wanted(), self.n)
        return choices_of(self.prompt, call._replace(echo=self.echo), self.n)

    def whole(self, head: Head, answers: list[Answer]) -> dict[str, Any]:
        choices = [
            {"index": place, "text": answer.model_input * self.echo + answer.model_output}
            | {"logprobs": self._logprobs(answer.logprobs, 0), "finish_reason": answer.finish_reason}
            | ({"reasoning": answer.reasoning} if answer.reasoning else {})
            for place, answer in enumerate(answers)
        ]
        return _head(head) | {"choices": choices, "usage": usage(answers, self.n)}

    def writer(self, head: Head) -> Writer:
        offsets = Counter[int]()

        def on_delta(place: int, delta: Delta) -> Iterator[Choice]:
            reasoning = {"reasoning": delta.reasoning} if delta.reasoning else {}
            yield {"text": delta.text, "logprobs": self._logprobs(delta.logprobs, offsets[place])} | reasoning
            offsets[place] += sum(map(_chars, delta.logprobs))

        def on_answer(_: int, answer: Answer) -> Iterator[Choice]:
            yield {"text": "", "finish_reason": answer.finish_reason}

        count = partial(usage, n=self.n) if self.stream_options.get("include_usage") else None
        return chunk_writer(_head(head), on_delta, on_answer, count)

    def _logprobs(self, logprobs: Sequence[TokenLogprob], offset: int) -> dict[str, Any] | None:
        if self.logprobs is None:
            return None
        return {
            "tokens": [token_text(each.token) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": list(map(_top, logprobs)),
            "text_offset": list(accumulate(map(_chars, logprobs), initial=offset))[:-1],
        }


def _head(head: Head) -> dict[str, Any]:
    return {"id": f"cmpl-{head.id}", "object": "text_completion", "created": head.created, "model": head.model}


def _chars(each: TokenLogprob) -> int:
    """How many characters begin in it."""
    return sum(not 0x80 <= byte < 0xC0 for byte in each.token)


def _top(each: TokenLogprob) -> dict[str, float] | None:
    """With the token itself, as at OpenAI. Of two tokens that are spelt alike, the likelier is kept."""
    if each.logprob is None:
        return None
    top: dict[str, float] = {}
    for token, logprob in (*each.top, (each.token, each.logprob)):
        top.setdefault(token_text(token), logprob)
    return top
