"""The families that can be served. `make catalog` writes `catalog.json` by asking transformers and vLLM."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

CATALOG = Path(__file__).with_name("catalog.json")


class Role(Enum):
    KEPT = "kept"
    """Stored as it is: embeddings, norms, biases."""
    UNQUANTIZED = "unquantized"
    """A Linear that is not quantized, and that loaders must be told to ignore."""
    COLUMNS = "columns"
    """A quantized Linear whose outputs are split among GPUs."""
    ROWS = "rows"
    """A quantized Linear whose inputs are split among GPUs, and its groups with them."""

    @property
    def quantized(self) -> bool:
        return self in (Role.COLUMNS, Role.ROWS)


class OnVllm(Enum):
    """What vLLM made of a family's tiny model, on a CPU."""

    RIGHT = "right"
    UNTRIED = "untried"
    WRONG = "wrong"
    DOES_NOT_LOAD = "does not load"

    @property
    def is_refused(self) -> bool:
        return self in (OnVllm.WRONG, OnVllm.DOES_NOT_LOAD)


# By module, with {layer} and {expert} for the numbers: its role, and its weight's shape as names in `Dimensions`.
# A size that no one name explains is "?".
Modules = Mapping[str, tuple[Role, *tuple[str, ...]]]


@dataclass(frozen=True)
class Architecture:
    """One family's language model. Names are those that `save_pretrained` writes, which vLLM reads too."""

    title: str
    class_name: str
    modules: Modules
    """The embedding comes first, and the head is among them."""
    biased: Sequence[str] = ()
    """The modules that must have a bias."""
    head: str = "lm_head"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For keys that config.json may leave out."""
    optional: Sequence[str] = ()
    """The modules that only some layers or some configs have."""
    parameters: Sequence[str] = ()
    """The tensors that are neither a module's weight nor its bias."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """From a module's or parameter's name in memory to its stored one, where they differ."""
    fused_experts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """From a tensor that holds all experts in memory to the modules that each expert's rows are stored as."""
    bias_flags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """From a key of the config to the modules that it gives a bias."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """From the usual name of a key to this family's."""
    floats: Sequence[str] = ()
    """The keys that transformers accepts only as floats."""
    layer_types: Sequence[str] = ()
    """The cycle of kinds of layer, for a config that lists none."""
    text_type: str | None = None
    """Of a multimodal family: the `model_type` of its language model."""
    towers: Sequence[str] = ()
    """Of a multimodal family: the modules for images and sound, which are stored and never run."""
    has_classifier: bool = False
    """Whether a reward model can be of this family."""
    runs_by_layer: bool = False
    """Whether the quantizer can run it one layer at a time, as calibrating and measuring need."""
    on_vllm: OnVllm = OnVllm.UNTRIED
    quantized_on_vllm: OnVllm = OnVllm.UNTRIED
    vllm_needs: Sequence[str] = ()
    """The keys of the language model's config that vLLM needs and transformers does without."""

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        modules = {name: (Role(spec.split()[0]), *spec.split()[1:]) for name, spec in entry["modules"].items()}
        verdicts = {key: OnVllm(entry[key]) for key in ("on_vllm", "quantized_on_vllm") if key in entry}
        return cls(**{**entry, **verdicts, "modules": modules})

    @property
    def quantizable(self) -> bool:
        return any(role.quantized for role, *_ in self.modules.values())

    @property
    def embedding(self) -> str:
        return next(iter(self.modules))

    def in_tower(self, name: str) -> bool:
        return bool(self.towers) and any(word in self.towers for word in name.split("."))

    def pattern(self, name: str) -> tuple[str, dict[str, int]]:
        """The name with {layer} and {expert} in place of its numbers, and those numbers."""
        if not (found := self._numbered.fullmatch(name)):
            return name, {}
        pattern, numbers = f"{found['stack']}.{{layer}}.", {"layer": int(found["layer"])}
        if found["expert"]:
            pattern, numbers["expert"] = f"{pattern}{found['block']}.{{expert}}.", int(found["expert"])
        return pattern + found["rest"], numbers

    @cached_property
    def _numbered(self) -> re.Pattern[str]:
        stacks = {name.partition(".{layer}")[0] for name in (*self.modules, *self.renames) if "{layer}" in name}
        return re.compile(
            rf"(?P<stack>{'|'.join(map(re.escape, stacks))})\.(?P<layer>\d{{1,6}})\."
            r"(?:(?P<block>(?:\w+\.)*experts)\.(?P<expert>\d{1,6})\.)?(?P<rest>.+)"
        )


# By config.json's model_type.
ARCHITECTURES = {
    model_type: Architecture.from_json(entry)
    for model_type, entry in json.loads(CATALOG.read_bytes())["families"].items()
}

# A reward model is a sequence classifier on one of the above, or on one of these.
ENCODERS = ("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta")
