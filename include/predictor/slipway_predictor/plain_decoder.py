"""Any architecture, through transformers' own forward pass: the prompt is run once, and its cache repeated."""

from typing import Any

from torch import Tensor


class PlainDecoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int) -> Tensor:
        output = self._model(input_ids=prompt[None], use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        self._cache.batch_repeat_interleave(candidates)
        logits: Tensor = output.logits[:, -1]
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=tokens[:, None], past_key_values=self._cache, use_cache=True).logits
        return logits[:, -1]

    def keep(self, rows: Tensor) -> None:
        self._cache.batch_select_indices(rows)
