"""Chooses the next token as vLLM does: within a grammar, and by penalties, temperature, min_p, top_k and top_p."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from slipway.submission.generation import GenerationParams
from slipway_predictor.grammars.compiler import Grammar

_LEAST = 1e-9  # A smaller divisor or share gives NaN in 32 bits, which on a GPU ends the process.


class Constraint:
    def __init__(self, grammar: Grammar, candidates: int) -> None:
        self._matchers = [grammar.matcher.deep_copy() for _ in range(candidates)]

    def mask(self, logits: Tensor) -> Tensor:
        """logits: [B, V]. llguidance's own function for this needs torch.compile, and so a C++ compiler."""
        packed = np.stack([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers])
        forbidden = np.unpackbits(~packed, axis=1, count=logits.shape[1], bitorder="little").view(bool)
        return logits.masked_fill(torch.from_numpy(forbidden).to(logits.device), -torch.inf)

    def advance(self, tokens: list[int], kept: list[int]) -> None:
        """Drops every candidate but those that are kept."""
        for row in kept:
            self._matchers[row].consume_token(tokens[row])
        self._matchers = [self._matchers[row] for row in kept]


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
