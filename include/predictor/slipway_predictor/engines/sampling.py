"""Chooses the next token as vLLM does: penalties, temperature, min_p, top_k, top_p, in that order."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from slipway.submission.generation import GenerationParams

_LEAST = 1e-9  # A smaller divisor or share gives NaN in 32 bits, which on a GPU ends the process.


def steer(logits: Tensor, bias: Mapping[int, float], banned: Collection[int]) -> Tensor:
    """logits: [B, V]. It comes before the penalties."""
    if not (changes := {**bias, **dict.fromkeys(banned, -torch.inf)}):
        return logits
    tokens = torch.tensor(list(changes), device=logits.device)
    return logits.index_add(1, tokens, logits.new_tensor(list(changes.values())).expand(len(logits), -1))


def penalize(logits: Tensor, prompt: Tensor, replies: Tensor, params: GenerationParams) -> Tensor:
    """logits: [B, V]. prompt: [P]. replies: [B, T], the tokens so far."""
    if params.repetition_penalty != 1:
        seen = torch.cat([prompt.expand(len(replies), -1), replies], dim=1)
        values, penalty = logits.gather(1, seen), max(params.repetition_penalty, _LEAST)
        logits = logits.scatter(1, seen, torch.where(values > 0, values / penalty, values * penalty))
    if params.presence_penalty or params.frequency_penalty:
        # Unlike repetition, these two count the reply only.
        uses = torch.zeros_like(logits).scatter_add_(1, replies, logits.new_ones(replies.shape))  # [B, V]
        logits = logits - params.frequency_penalty * uses - params.presence_penalty * (uses > 0)
    return logits


def distribution(logits: Tensor, params: GenerationParams) -> tuple[Tensor, Tensor]:
    """The tokens that may come next and their probabilities, each [B, K]."""
    vocabulary = logits.shape[1]
    keep = 1 if params.greedy else min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary
    if keep < vocabulary or params.top_p < 1:
        logits, tokens = logits.topk(keep)
    else:
        tokens = torch.arange(vocabulary, device=logits.device).expand_as(logits)  # Spares a sort.
    probabilities = (logits / (1 if params.greedy else params.temperature)).softmax(1)
    if params.min_p:
        probabilities *= probabilities >= params.min_p * probabilities.amax(1, keepdim=True)
        probabilities /= probabilities.sum(1, keepdim=True)
    if params.top_p < 1:
        probabilities *= probabilities.cumsum(1) - probabilities < max(params.top_p, _LEAST)
    return tokens, probabilities / probabilities.sum(1, keepdim=True)


def sample(
    logits: Tensor, prompt: Tensor, replies: Tensor, params: GenerationParams, generator: torch.Generator | None
) -> Tensor:
    """The next token of each reply: [B]."""
    tokens, probabilities = distribution(penalize(logits, prompt, replies, params), params)
    return tokens.gather(1, torch.multinomial(probabilities, 1, generator=generator)).squeeze(1)
