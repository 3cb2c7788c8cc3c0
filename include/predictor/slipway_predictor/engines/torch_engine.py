"""Generates in this process, on a CPU or one GPU."""

import asyncio
import copy
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from transformers import BatchFeature

from slipway.chat.protocol import MAX_SCORED_TOKENS
from slipway.submission.generation import GenerationParams
from slipway_modeling.loader import chat_model_class, compute_type, load_model
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import Job, Sample
from slipway_predictor.engines.lora import Lora, hooked, read_lora
from slipway_predictor.engines.sampling import Constraint, sample, steer
from slipway_predictor.engines.shared_decoder import SharedDecoder
from slipway_predictor.requests import Scored

# transformers has renamed it, and recurrent models had a name of their own.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PlainDecoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: dict[str, Any] = {}
        self._with_offsets = [module for module in model.modules() if hasattr(module, "rope_deltas")]

    def adapted(self, lora: Lora) -> AbstractContextManager[None]:
        return hooked(self._model, lora)

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int, **images: Any) -> Tensor:
        for module in self._with_offsets:  # Qwen's models keep how far the last prompt's images moved its positions.
            module.rope_deltas = None
        output = self._model(input_ids=prompt[None], use_cache=True, logits_to_keep=1, **images)
        self._cache = next({name: output[name]} for name in _CACHE_NAMES if name in output)
        self.keep(prompt.new_zeros(candidates))
        logits: Tensor = output.logits[:, -1]
        return logits

    def read(self, tokens: Tensor, at_once: int) -> Iterator[Tensor]:
        """Each part starts over, since a recurrent model's cache may take only one token at a time."""
        for start in range(0, len(tokens), at_once):
            seen = tokens[None, : start + at_once]
            new = seen.shape[1] - start
            yield self._model(input_ids=seen, use_cache=False, logits_to_keep=new).logits[0, -new:]

    def step(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=tokens[:, None], use_cache=True, **self._cache).logits
        return logits[:, -1]

    def keep(self, rows: Tensor) -> None:
        """By the method of beam search, which is the one that every kind of cache has."""
        for cache in self._cache.values():
            cache.reorder_cache(rows)


class Decoder(Protocol):
    """Holds one request's keys and values at a time."""

    def adapted(self, lora: Lora) -> AbstractContextManager[None]:
        """Within it, the adapter is applied."""

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int, **images: Any) -> Tensor:
        """prompt: [P]. `images`: a processor's tensors. Returns the logits that follow it: [1, V]."""

    def read(self, tokens: Tensor, at_once: int) -> Iterator[Tensor]:
        """tokens: [P]. Yields the logits that follow each, in parts of up to [at_once, V]."""

    def step(self, tokens: Tensor) -> Tensor:
        """tokens: [B]. Returns logits: [B, V]."""

    def keep(self, rows: Tensor) -> None:
        """Drop every candidate but these."""


class _Chosen(NamedTuple):
    """One candidate's next token."""

    token: int
    mean_logprob: float
    """Of all its tokens so far."""
    scored: Scored | None


class TorchEngine:
    """torch runs on one thread of its own, a step at a time, so that the event loop stays free."""

    at_once = 1

    def __init__(self, folder: Path, params: GenerationParams, device: torch.device) -> None:
        model = load_model(chat_model_class(folder), folder, device)
        fast = SharedDecoder.applies(model.config, params.window)
        self.decoder: Decoder = SharedDecoder(model) if fast else PlainDecoder(model)
        self._device, self._thread, self._one_at_a_time = device, ThreadPoolExecutor(1, "torch"), asyncio.Lock()
        self._lora: Lora = {}

    def connected(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def for_member(self, name: str, tokens: Tokens, adapter: Path | None) -> Self:
        """It keeps no prefix between requests, so members need nothing else kept apart."""
        (own := copy.copy(self))._lora = read_lora(adapter) if adapter else self._lora
        return own

    async def run(self, job: Job) -> list[Sample]:
        replies, steps = [job.new_reply() for _ in range(job.params.candidates)], self._steps(job)
        finished: list[Sample] = []
        going: Any = None  # A generator must be started with None.
        async with self._one_at_a_time:
            try:
                while replies:
                    chosen, going = await asyncio.wrap_future(self._thread.submit(steps.send, going)), []
                    for place, (reply, (token, mean_logprob, scored)) in enumerate(zip(replies, chosen, strict=True)):
                        reply.add(token, scored)
                        if reply.is_stopped or reply.length == job.params.max_output_tokens:
                            finished.append(Sample(reply, mean_logprob, "stop" if reply.is_stopped else "length"))
                        else:
                            going.append(place)
                    replies = [replies[place] for place in going]
                    job.on_step()
            finally:
                self._thread.submit(steps.close)  # After a step that may still be running.
        return finished

    @torch.inference_mode()
    def _steps(self, job: Job) -> Generator[list[_Chosen], list[int]]:
        """It is sent the places of the candidates that go on."""
        params, count, steering = job.params, job.params.candidates, job.steering
        generator = None if job.seed is None else torch.Generator(self._device).manual_seed(job.seed)
        prompt = torch.tensor(job.prompt, device=self._device)
        rows, totals = prompt.new_empty(count, 0), torch.zeros(count, device=self._device)
        constraint, top = Constraint(job.grammar, count) if job.grammar else None, steering.top_logprobs
        with self.decoder.adapted(self._lora):
            logits = self.decoder.prefill(prompt, count, params.max_output_tokens, **self._images(job)).expand(
                count, -1
            )
            for length in range(1, params.max_output_tokens + 1):
                logits = constraint.mask(logits.float()) if constraint else logits.float()
                steered = steer(logits, steering.logit_bias, job.end_ids if length <= steering.min_tokens else ())
                chosen, logprobs = sample(steered, prompt, rows, params, generator), logits.log_softmax(1)
                totals += logprobs.gather(1, chosen[:, None]).squeeze(1)
                rows, tokens = torch.cat([rows, chosen[:, None]], dim=1), chosen.tolist()
                scores = [None] * len(tokens) if top is None else _scored(logprobs, chosen, top)
                going = yield list(map(_Chosen, tokens, (totals / length).tolist(), scores))
                if constraint:
                    constraint.advance(tokens, going)
                if len(going) < len(tokens):
                    kept = torch.tensor(going, device=self._device)
                    rows, totals = rows[kept], totals[kept]
                    self.decoder.keep(kept)
                logits = self.decoder.step(rows[:, -1])

    def _images(self, job: Job) -> dict[str, Any]:
        tensors = job.images.vision.tensors(job.images.seen, job.prompt) if job.images else {}
        return dict(BatchFeature(tensors).to(device=self._device, dtype=compute_type(self._device)))

    async def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        async with self._one_at_a_time:
            return await asyncio.wrap_future(self._thread.submit(self._logprobs, tokens, top))

    @torch.inference_mode()
    def _logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        ids = torch.tensor(tokens, device=self._device)
        with self.decoder.adapted(self._lora):
            parts = zip(self.decoder.read(ids[:-1], MAX_SCORED_TOKENS), ids[1:].split(MAX_SCORED_TOKENS), strict=True)
            return [each for logits, given in parts for each in _scored(logits.float().log_softmax(1), given, top)]

    def check(self) -> None:
        """Nothing to check: it runs in this process."""

    def close(self) -> None:
        pass


def _scored(logprobs: Tensor, tokens: Tensor, top: int) -> list[Scored]:
    """logprobs: [N, V]. tokens: [N]."""
    own, (values, likeliest) = logprobs.gather(1, tokens[:, None]).squeeze(1), logprobs.topk(top)
    rows = zip(own.tolist(), likeliest.tolist(), values.tolist(), strict=True)
    return [Scored(logprob, list(zip(ids, others, strict=True))) for logprob, ids, others in rows]
