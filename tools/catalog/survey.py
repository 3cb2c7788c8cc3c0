"""Finds out what the catalog says of a family's tensors: their shapes, and which matrices are worth quantizing."""

import dataclasses
import re
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from slipway.checkpoint.family.architectures import Architecture, Role
from slipway.checkpoint.family.dimensions import TIED, Dimensions, text_config
from slipway.checkpoint.family.names import split_suffix
from tools.catalog.naming import Naming, pattern_of, stored_tensors
from tools.catalog.tiny import Json, make_model, random_model
from tools.catalog.variants import variants, with_text

# By the last word of a module's name. Routers, gates and indexers are left out: they are small and sensitive.
_ROWS = "o_proj out_proj dense wo down_proj w2 fc2 fc_out c_proj dense_4h_to_h output_linear"
_COLUMNS = (
    "q_proj k_proj v_proj qkv_proj query_key_value c_attn Wqkv q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj "
    "gate_proj up_proj gate_up_proj w1 w3 fc1 fc_in c_fc dense_h_to_4h input_linear"
)
_ROLES = dict.fromkeys(_ROWS.split(), Role.ROWS) | dict.fromkeys(_COLUMNS.split(), Role.COLUMNS)
# Where several explain a size, the first is taken.
_SIZES = (
    *("vocabulary", "hidden", "queries", "keys", "head", "inner", "expert_inner", "experts", "window"),
    *("queries_keys_values", "gate_and_inner"),
)


def role_of(pattern: str, dimensions: int, in_memory: Any, parent: Any) -> Role:
    """`in_memory` is the torch module that holds the weight, if one holds it unchanged, and `parent` holds that."""
    if dimensions != 2 or isinstance(in_memory, torch.nn.Embedding | Conv1D):
        return Role.KEPT
    # Errors add up in a recurrent layer's state, and vLLM loads only some of those layers quantized.
    is_recurrent = any(hasattr(parent, part) for part in ("A_log", "conv", "conv1d"))
    can_be = "{expert}" in pattern or isinstance(in_memory, torch.nn.Linear)
    if "{layer}" not in pattern or "indexer" in pattern or is_recurrent or not can_be:
        return Role.UNQUANTIZED
    return _ROLES.get(pattern.rpartition(".")[2], Role.UNQUANTIZED)


class _Sample(NamedTuple):
    """One config's tensors, by their patterns."""

    dimensions: Dimensions
    shapes: dict[str, set[tuple[int, ...]]]
    counts: Counter[str]

    def is_everywhere(self, pattern: str) -> bool:
        layers = self.dimensions.layers if "{layer}" in pattern else 1
        return self.counts[pattern] == layers * (self.dimensions.experts if "{expert}" in pattern else 1)


class Survey:
    def __init__(self, class_name: str, config: Json) -> None:
        self._class_name, self._config = class_name, with_text(config | {TIED: False}, **{TIED: False})
        self._model = random_model(class_name, self._config)
        self._is_multimodal = text_config(config) is not config
        self._naming = Naming(self._model, is_multimodal=self._is_multimodal)
        self._usual = type(self._model.config)()
        self._keys = _config_keys(self._usual)
        self._reader = Architecture(class_name, class_name, {}, **self._keys)
        self._in_memory: dict[str, tuple[Any, Any]] = {}
        self._stored: dict[object, dict[str, tuple[int, ...]]] = {}

    def entry(self) -> Json:
        samples = [self._sample(self._config)]
        for config in variants(self._config, self._keys["aliases"]):
            with suppress(Exception):
                samples.append(self._sample(config))
        patterns = dict.fromkeys(pattern for sample in samples for pattern in sample.shapes)
        embedding, head = (
            self._stored_name(get()) for get in (self._model.get_input_embeddings, self._model.get_output_embeddings)
        )
        names = [embedding, *sorted(name.removesuffix(".weight") for name in patterns if name.endswith(".weight"))]
        modules = {name: self._describe(name, samples) for name in names}
        required = [name for name in modules if all(each.is_everywhere(f"{name}.weight") for each in samples)]
        flags = self._bias_flags(samples[0])
        text = self._usual.get_text_config(decoder=True)
        entry = {
            "title": re.sub(r"(For[A-Z].*|LMHeadModel)$", "", self._class_name),
            "class_name": self._class_name,
            "modules": modules,
            "head": head,
            "optional": [name for name in modules if name not in (*required, head)],
            "biased": [name for name in required if all(each.is_everywhere(f"{name}.bias") for each in samples)],
            "parameters": sorted(name for name in patterns if not _belongs_to_module(name, modules)),
            "renames": self._naming.renames(),
            "fused_experts": self._naming.fused_experts,
            "bias_flags": flags,
            "layer_types": _cycle(getattr(text, "layer_types", None) or []),
            "text_type": text.model_type if self._is_multimodal else None,
            "towers": self._naming.towers,
            **self._keys,
            "defaults": self._keys["defaults"] | {flag: getattr(text, flag) for flag in flags},
        }
        return {key: value for key, value in entry.items() if value}

    def quantized_share(self, architecture: Architecture) -> float:
        """Of the weights in the layers: of the family's default model, or of the tiny one if that is more."""
        models = [self._model]
        with suppress(Exception), torch.device("meta"):  # Some default configs make no model.
            models.append(type(self._model)._from_config(self._usual))
        return max(self._share_in(model, architecture) for model in models)

    def _share_in(self, model: Any, architecture: Architecture) -> float:
        sizes: Counter[bool] = Counter()
        for name, tensor in model.state_dict().items():
            if "{layer}" in (pattern := pattern_of(name).removesuffix(".weight")) and self._naming.is_text(name):
                stored = architecture.fused_experts.get(pattern, [architecture.renames.get(pattern, pattern)])[0]
                sizes[architecture.modules.get(stored, [Role.KEPT])[0].quantized] += tensor.numel()
        return sizes[True] / sizes.total()

    def _sample(self, config: Json) -> _Sample:
        dimensions = Dimensions.of(config, self._reader, self._class_name)
        with torch.device("meta"):
            model = make_model(self._class_name, config)
        in_memory = tuple((name, tensor.shape) for name, tensor in model.state_dict().items())
        if in_memory not in self._stored:
            self._stored[in_memory] = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
            for name, module in model.named_modules():
                stored = self._naming.stored_names.get(f"{name}.weight", f"{name}.weight")
                self._in_memory.setdefault(pattern_of(stored), (module, model.get_submodule(name.rpartition(".")[0])))
        sample = _Sample(dimensions, defaultdict(set), Counter())
        for name, shape in self._stored[in_memory].items():
            if self._naming.is_text(name):
                sample.shapes[pattern_of(name)].add(shape)
                sample.counts[pattern_of(name)] += 1
        return sample

    def _stored_name(self, module: Any) -> str:
        name = next(name for name, each in self._model.named_modules() if each is module)
        return self._naming.stored_names[f"{name}.weight"].removesuffix(".weight")

    def _describe(self, module: str, samples: list[_Sample]) -> str:
        seen = [(each.dimensions, shape) for each in samples for shape in each.shapes.get(f"{module}.weight", ())]
        axes = {len(shape) for _, shape in seen}
        role = role_of(module, max(axes), *self._in_memory.get(f"{module}.weight", (None, None)))
        sizes = (
            _explain([(known, shape[axis]) for known, shape in seen]) for axis in range(max(axes) * (len(axes) == 1))
        )
        return " ".join([role.value, *sizes])

    def _bias_flags(self, usual: _Sample) -> dict[str, list[str]]:
        flags = {}
        for key, value in text_config(self._config).items():
            if isinstance(value, bool) and "bias" in key:
                with suppress(Exception):
                    flipped = self._sample(with_text(self._config, **{key: not value}))
                    on, off = (usual, flipped) if value else (flipped, usual)
                    added = on.shapes.keys() - off.shapes.keys()
                    if (
                        added
                        and off.shapes.keys() <= on.shapes.keys()
                        and all(name.endswith(".bias") for name in added)
                    ):
                        flags[key] = sorted(name.removesuffix(".bias") for name in added)
        return flags


def _config_keys(config: Any) -> Json:
    """What Slipway must know to read the family's config.json without transformers."""
    text, read = config.get_text_config(decoder=True), Dimensions.keys_read()
    fields = {field.name: field for field in dataclasses.fields(text)}
    aliases = {usual: own for usual, own in text.attribute_map.items() if usual in read}
    # A key without a declared default is derived from others.
    declared = [key for key in read if type(getattr(fields.get(aliases.get(key, key)), "default", None)) is int]
    own = set(fields) - {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    tied = getattr(config, TIED, False) or getattr(text, TIED, False)
    return {
        "aliases": aliases,
        "defaults": {key: fields[aliases.get(key, key)].default for key in declared} | ({TIED: True} if tied else {}),
        "floats": sorted(key for key in own if "float" in str(fields[key].type) and "int" not in str(fields[key].type)),
    }


def _explain(seen: list[tuple[Dimensions, int]]) -> str:
    """The name of a size. One that never varied could match by chance."""
    varies = len({length for _, length in seen}) > 1
    return next(
        (size for size in _SIZES if varies and all(getattr(known, size) == length for known, length in seen)), "?"
    )


def _belongs_to_module(name: str, modules: Json) -> bool:
    module, suffix = split_suffix(name)
    return module in modules and suffix in ("weight", "bias")


def _cycle(kinds: list[str]) -> list[str]:
    period = next((n for n in range(1, len(kinds)) if kinds[n:] == kinds[:-n]), len(kinds))
    return kinds[:period] if len(set(kinds)) > 1 or "sliding_attention" in kinds else []
