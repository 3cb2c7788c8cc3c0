"""Generates in this process, on a CPU or one GPU."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from slipway.core.generation import GenerationParams
from slipway_predictor.engine import Job, Outcome, Sample, plain_samples
from slipway_predictor.loading import chat_model_class, load_model
from slipway_predictor.plain_decoder import PlainDecoder
from slipway_predictor.sampling import sample
from slipway_predictor.shared_decoder import SharedDecoder
from slipway_predictor.tokens import Tokens


class Decoder(Protocol):
    """Holds one request's keys and values at a time."""

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int) -> Tensor:
        """prompt: [P]. Returns the logits that follow it: [1, V]."""

    def read(self, tokens: Tensor) -> Tensor:
        """tokens: [P]. Returns the logits that follow each: [P, V]."""

    def step(self, tokens: Tensor) -> Tensor:
        """tokens: [B]. Returns logits: [B, V]."""

    def keep(self, rows: Tensor) -> None:
        """Drop every candidate but these."""


class TorchEngine:
    at_once = 1

    def __init__(self, folder: Path, tokens: Tokens, params: GenerationParams, device: torch.device) -> None:
        model = load_model(chat_model_class(folder), folder, device)
        fast = SharedDecoder.applies(model.config, params.window)
        self.decoder: Decoder = SharedDecoder(model) if fast else PlainDecoder(model)
        self.params = params
        self._tokens, self._device = tokens, device

    def generate(self, prompt: list[int]) -> list[Sample]:
        return plain_samples(self, prompt, self.params)

    @torch.inference_mode()
    def run(self, job: Job) -> list[Outcome]:
        prompt, params, count = job.prompt, job.params, job.params.candidates
        generator = None if job.seed is None else torch.Generator(self._device).manual_seed(job.seed)
        stop_ids = self._tokens.stop_ids(params.stopping_words)
        prompt_ids = torch.tensor(prompt, device=self._device)
        logits = self.decoder.prefill(prompt_ids, count, params.max_output_tokens).expand(count, -1)
        replies = prompt_ids.new_empty(count, 0)
        logprobs = torch.zeros(count, device=self._device)
        finished: list[Outcome] = []
        for length in range(1, params.max_output_tokens + 1):
            logits = logits.float()
            chosen = sample(logits, prompt_ids, replies, params, generator)
            logprobs += logits.log_softmax(1).gather(1, chosen[:, None]).squeeze(1)
            replies = torch.cat([replies, chosen[:, None]], dim=1)
            rows = replies.tolist()
            texts = self._tokens.replies(prompt, rows, stop_ids)
            job.on_step()
            if job.on_written:
                job.on_written(texts[0])
            going = []
            for place, (row, text) in enumerate(zip(rows, texts, strict=True)):
                stopped = row[-1] in stop_ids or job.is_stopped(text)
                if stopped or length == params.max_output_tokens:
                    found = Sample(text, logprobs[place].item() / length)
                    finished.append(Outcome(found, length, "stop" if stopped else "length"))
                else:
                    going.append(place)
            if not going:
                break
            if len(going) < len(rows):
                kept = torch.tensor(going, device=self._device)
                replies, logprobs = replies[kept], logprobs[kept]
                self.decoder.keep(kept)
            logits = self.decoder.step(replies[:, -1])
        return finished

    @torch.inference_mode()
    def logprobs(self, tokens: list[int]) -> list[float]:
        ids = torch.tensor(tokens, device=self._device)
        losses = torch.nn.functional.cross_entropy(self.decoder.read(ids)[:-1].float(), ids[1:], reduction="none")
        return (-losses).tolist()

    def check(self) -> None:
        """Nothing to check: it runs in this process."""

    def close(self) -> None:
        pass
