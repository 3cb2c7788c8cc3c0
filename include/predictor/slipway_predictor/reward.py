"""Scores candidates with a sequence classifier."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Self

import torch
import transformers

from slipway.chat.formatter import Formatter
from slipway.chat.prompts.pieces import MarkedText
from slipway.planning.plan import REWARD_BATCH_TOKENS
from slipway_modeling.loader import load_model
from slipway_modeling.tokens import Tokens


class RewardModel:
    def __init__(self, folder: Path, device: torch.device, formatter: Formatter) -> None:
        self.tokens, self._folder = Tokens(folder, formatter), folder
        self._model = load_model(transformers.AutoModelForSequenceClassification, folder, device)
        self._device = device
        config = self._model.config
        config.use_cache = False
        self._pad: int | None = getattr(config, "pad_token_id", None)
        # RoBERTa's positions start after its pad token's.
        unusable = (self._pad or 0) + 1 if "roberta" in config.model_type else 0
        self.window: int = config.max_position_embeddings - unusable
        self.thread = ThreadPoolExecutor(1, "reward")
        """Requests score on it, since only one batch at a time is sure to fit the GPU."""

    def reading(self, formatter: Formatter) -> Self:
        """The same model, for prompts in another format."""
        (other := copy.copy(self)).tokens = Tokens(self._folder, formatter)
        return other

    def score(self, texts: list[MarkedText]) -> list[float]:
        """The last label's logit. What is too long loses its start."""
        distinct = list(dict.fromkeys(texts))
        scores = self._score_in_batches([self.tokens.encode_tail(text, self.window) for text in distinct])
        return [scores[distinct.index(text)] for text in texts]

    def warm_up(self, length: int, candidates: int) -> None:
        """Runs the largest batch once, so that its GPU memory is reserved before vLLM starts."""
        length = min(length, self.window)
        self._score([[0] * length] * min(candidates, math.ceil(REWARD_BATCH_TOKENS / length)))

    def _score_in_batches(self, rows: list[list[int]]) -> list[float]:
        size = max(1, REWARD_BATCH_TOKENS // max(map(len, rows)))
        return [score for start in range(0, len(rows), size) for score in self._score(rows[start : start + size])]

    @torch.inference_mode()
    def _score(self, rows: list[list[int]]) -> list[float]:
        # A decoder scores the last token that is not its pad token. One that has none borrows a token that ends no row.
        ends = {row[-1] for row in rows}
        pad = self._pad if self._pad is not None and self._pad >= 0 else next(i for i in count() if i not in ends)
        width = max(map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self._device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=self._device)
        self._model.config.pad_token_id = pad
        scores: list[float] = self._model(input_ids=ids, attention_mask=mask).logits[:, -1].float().tolist()
        return scores
