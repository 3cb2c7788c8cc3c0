"""Holds the torch engine's candidates to a grammar."""

import numpy as np
import torch
from torch import Tensor

from slipway_predictor.grammars.compiler import Grammar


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
