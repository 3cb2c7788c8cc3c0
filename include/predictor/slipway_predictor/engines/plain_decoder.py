"""Any architecture, through transformers' own forward pass: the prompt is run once, and its cache repeated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from slipway_predictor.engines.lora import Lora, hooked

# transformers has renamed it, and recurrent models had a name of their own.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class PlainDecoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: dict[str, Any] = {}

    def adapted(self, lora: Lora) -> AbstractContextManager[None]:
        return hooked(self._model, lora)

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int) -> Tensor:
        output = self._model(input_ids=prompt[None], use_cache=True, logits_to_keep=1)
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
