"""Generates in this process, on a CPU or one GPU."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from slipway.submission.generation import GenerationParams
from slipway_modeling.loading import chat_model_class, load_model
from slipway_predictor.engines.engine import Job, Sample
from slipway_predictor.engines.plain_decoder import PlainDecoder
from slipway_predictor.engines.sampling import sample
from slipway_predictor.engines.shared_decoder import SharedDecoder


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

    def __init__(self, folder: Path, params: GenerationParams, device: torch.device) -> None:
        model = load_model(chat_model_class(folder), folder, device)
        fast = SharedDecoder.applies(model.config, params.window)
        self.decoder: Decoder = SharedDecoder(model) if fast else PlainDecoder(model)
        self._device = device

    @torch.inference_mode()
    def run(self, job: Job) -> list[Sample]:
        prompt, params, count = job.prompt, job.params, job.params.candidates
        generator = None if job.seed is None else torch.Generator(self._device).manual_seed(job.seed)
        prompt_ids = torch.tensor(prompt, device=self._device)
        logits = self.decoder.prefill(prompt_ids, count, params.max_output_tokens).expand(count, -1)
        replies, rows = [job.new_reply() for _ in range(count)], prompt_ids.new_empty(count, 0)
        logprobs = torch.zeros(count, device=self._device)
        finished: list[Sample] = []
        for length in range(1, params.max_output_tokens + 1):
            logits = logits.float()
            chosen = sample(logits, prompt_ids, rows, params, generator)
            logprobs += logits.log_softmax(1).gather(1, chosen[:, None]).squeeze(1)
            rows = torch.cat([rows, chosen[:, None]], dim=1)
            job.on_step()
            going = []
            for place, (reply, token) in enumerate(zip(replies, chosen.tolist(), strict=True)):
                reply.add(token)
                if reply.is_stopped or length == params.max_output_tokens:
                    mean_logprob = logprobs[place].item() / length
                    finished.append(Sample(reply, mean_logprob, "stop" if reply.is_stopped else "length"))
                else:
                    going.append(place)
            if not going:
                break
            if len(going) < len(replies):
                kept = torch.tensor(going, device=self._device)
                replies, rows, logprobs = [replies[place] for place in going], rows[kept], logprobs[kept]
                self.decoder.keep(kept)
            logits = self.decoder.step(rows[:, -1])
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
