"""The torch engine's fast path, on which all candidates share one copy of the prompt's cache.

Shapes: N rows (the prompt's P tokens, or B candidates), H key heads, G query heads for each, D a head's width.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slipway_predictor.engines.lora import Lora

Linear = Callable[[Tensor], Tensor]
_FP16_MAX = 65504


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """On x86, FBGEMM keeps the weights in 16 bits and computes in 32, which halves what each step reads."""
    if weight.is_cpu and "fbgemm" in torch.backends.quantized.supported_engines and weight.abs().max() < _FP16_MAX:
        try:
            with warnings.catch_warnings(action="ignore"):
                packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
                product = torch.ops.quantized.linear_dynamic_fp16.default
                product(weight[:1], packed)
        except (AttributeError, RuntimeError):
            pass  # These operators are deprecated.
        else:
            return lambda x: product(x, packed)
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)


class _Fused:
    """One product for several modules. A norm's gain is folded into the weights that follow it."""

    def __init__(self, parent: Any, *names: str, norm: Any = None) -> None:
        modules = [parent.get_submodule(name) for name in names]
        weight = torch.cat([module.weight for module in modules])
        bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
        self._gain = weight.new_ones(()) if norm is None else norm.weight
        self._product = linear(weight if norm is None else weight.mul_(norm.weight), bias)
        ends = list(accumulate(len(module.weight) for module in modules))
        self._outputs = dict(zip(names, map(slice, [0, *ends], ends), strict=True))
        self._updates: list[tuple[slice, Tensor, Tensor]] = []

    def adapt(self, lora: Lora, prefix: str) -> None:
        found = ((outputs, pair) for name, outputs in self._outputs.items() if (pair := lora.get(prefix + name)))
        self._updates = [(outputs, (a.to(self._gain) * self._gain).T, b.to(self._gain).T) for outputs, (a, b) in found]

    def __call__(self, x: Tensor) -> Tensor:
        y = self._product(x)
        for outputs, a, b in self._updates:
            y[:, outputs].addmm_(x @ a, b)
        return y


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self.qkv = _Fused(layer, *(f"self_attn.{each}_proj" for each in "qkv"), norm=layer.input_layernorm)
        self.out = _Fused(layer, "self_attn.o_proj")
        self.gate_up = _Fused(layer, "mlp.gate_proj", "mlp.up_proj", norm=layer.post_attention_layernorm)
        self.down = _Fused(layer, "mlp.down_proj")
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.prompt_keys = self.prompt_values = torch.empty(0)  # [H, D, P] and [H, P, D]


class SharedDecoder:
    @staticmethod
    def applies(config: Any, window: int) -> bool:
        slides = (getattr(config, "sliding_window", None) or window) < window
        return (
            config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu" and not slides
        )

    def __init__(self, model: Any) -> None:
        """Takes the model apart, so that its weights are not held twice."""
        body, config = model.model, model.config
        self._key_heads, self._heads = config.num_key_value_heads, config.num_attention_heads
        self._width, self._epsilon = body.layers[0].self_attn.head_dim, config.rms_norm_eps
        self._embed, self._rotary, self._last_norm = body.embed_tokens, body.rotary_emb, body.norm
        self._layers = [_Layer(body.layers.pop(0)) for _ in range(len(body.layers))]
        self._head = _Fused(model, "lm_head")
        self._own = self._cos = self._sin = torch.empty(0)
        self._prompt_length = self._steps = 0
        self._lora: Lora | None = None

    @contextmanager
    def adapted(self, lora: Lora) -> Iterator[None]:
        if lora is not self._lora:
            self._lora = None
            for number, layer in enumerate(self._layers):
                for product in (layer.qkv, layer.out, layer.gate_up, layer.down):
                    product.adapt(lora, f"model.layers.{number}.")
            self._lora = lora
        yield

    def prefill(self, prompt: Tensor, candidates: int, most_steps: int, **_images: Any) -> Tensor:
        return self._head(self._run_prompt(prompt, candidates, most_steps, only_last=True))

    def read(self, tokens: Tensor, at_once: int) -> Iterator[Tensor]:
        return map(self._head, self._run_prompt(tokens, 0, 0, only_last=False).split(at_once))

    def _run_prompt(self, prompt: Tensor, candidates: int, most_steps: int, *, only_last: bool) -> Tensor:
        x = self._embed(prompt)
        self._prompt_length, self._steps = len(prompt), 0
        cos, sin = self._rotary(x, torch.arange(len(prompt) + most_steps, device=x.device)[None])
        # With the sign in the sine, rotating a head's halves is a roll.
        sign = torch.tensor([-1, 1], device=x.device).repeat_interleave(self._width // 2)
        self._cos, self._sin = cos[0, :, None], (sin * sign)[0, :, None]  # [positions, 1, D]
        # [layers, keys and values, H, B, steps, D]
        self._own = x.new_empty(len(self._layers), 2, self._key_heads, candidates, most_steps, self._width)
        for layer in self._layers:
            q, k, v = (part.transpose(0, 1) for part in self._project(layer, x, slice(len(prompt))))
            layer.prompt_keys, layer.prompt_values = k.transpose(1, 2).contiguous(), v.contiguous()
            last = only_last and layer is self._layers[-1]
            if last:
                q, x = q[:, -1:], x[-1:]  # Nothing reads this layer's output for the earlier tokens.
            seen = functional.scaled_dot_product_attention(
                q[None], k[None], v[None], is_causal=not last, enable_gqa=True
            )
            x = self._finish(layer, x, seen[0].transpose(0, 1).flatten(1))
        normed: Tensor = self._last_norm(x)
        return normed

    def step(self, tokens: Tensor) -> Tensor:
        x = self._embed(tokens)
        heads, rows, split, step = self._key_heads, len(tokens), self._prompt_length, self._steps
        self._steps += 1
        for layer, (keys, values) in zip(self._layers, self._own[..., : step + 1, :], strict=True):
            q, k, v = self._project(layer, x, slice(split + step, split + step + 1))
            keys[:, :, step], values[:, :, step] = k.transpose(0, 1), v.transpose(0, 1)
            q = q.unflatten(1, (heads, -1)).transpose(0, 1).contiguous().mul_(self._width**-0.5)  # [H, B, G, D]
            on_own = (q @ keys.mT).flatten(1, 2)
            weights = torch.cat([q.flatten(1, 2).bmm(layer.prompt_keys), on_own], 2).softmax(2)  # [H, B G, P + steps]
            from_own = weights[..., split:].unflatten(1, (rows, -1)) @ values
            seen = from_own.flatten(1, 2).baddbmm_(weights[..., :split], layer.prompt_values)
            x = self._finish(layer, x, seen.unflatten(1, (rows, -1)).transpose(0, 1).flatten(1))
        return self._head(self._last_norm(x))

    def keep(self, rows: Tensor) -> None:
        self._own = self._own[:, :, :, rows]

    def _normalize(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self._epsilon)

    def _project(self, layer: _Layer, x: Tensor, positions: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [N, H G, D], and keys and values [N, H, D]."""
        qkv = layer.qkv(self._normalize(x)).unflatten(1, (-1, self._width))
        qk, v = qkv[:, : -self._key_heads], qkv[:, -self._key_heads :]
        if norms := layer.head_norms:
            qk = torch.cat([norms[0](qk[:, : self._heads]), norms[1](qk[:, self._heads :])], 1)
        qk = qk.roll(self._width // 2, 2).mul_(self._sin[positions]).addcmul_(qk, self._cos[positions])
        return qk[:, : self._heads], qk[:, self._heads :], v

    def _finish(self, layer: _Layer, x: Tensor, seen: Tensor) -> Tensor:
        x = layer.out(seen).add_(x)
        gate, up = layer.gate_up(self._normalize(x)).chunk(2, 1)
        return layer.down(functional.silu(gate).mul_(up)).add_(x)
