"""The catalog of model families, and which of them a repo's config.json names."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote

CATALOG = Path(__file__).with_name("catalog.json")
# A reward model is a sequence classifier on one of the above, or on one of these.
ENCODERS = ("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta")
CLASSIFIER = "ForSequenceClassification"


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
    """Of a multimodal family: the modules for images and sound."""
    has_classifier: bool = False
    """Whether a reward model can be of this family."""
    runs_by_layer: bool = False
    """Whether the quantizer can run it one layer at a time, as calibrating and measuring need."""
    on_vllm: OnVllm = OnVllm.UNTRIED
    quantized_on_vllm: OnVllm = OnVllm.UNTRIED
    """As `w8a8`, which stands for `fp8` too."""
    packed_on_vllm: OnVllm = OnVllm.UNTRIED
    """As `w8a16`, which stands for `w4a16` too."""
    images_on_torch: bool = False
    """Whether it was tried with images on the torch engine, and was right."""
    images_on_vllm: OnVllm = OnVllm.UNTRIED
    vllm_needs: Sequence[str] = ()
    """The keys of the language model's config that vLLM needs and transformers does without."""

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        modules = {name: (Role(spec.split()[0]), *spec.split()[1:]) for name, spec in entry["modules"].items()}
        verdicts = {key: OnVllm(entry[key]) for key in entry if key.endswith("on_vllm")}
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


def class_of(config: Mapping[str, Any]) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def chat_family(repo: str, config: Mapping[str, Any]) -> Architecture:
    model_type, class_name = str(config.get("model_type")), class_of(config).lower()
    if architecture := ARCHITECTURES.get(model_type):
        own = architecture.class_name.lower()
        # Wrappers such as FSDP add to the class's name, and a model without its head is called `…Model`.
        renamed = own in class_name or class_name.endswith(("model", "forcausallm"))
        if class_name in ("", own) or (renamed and not config.get("auto_map")):
            return _for_text_model(architecture, config)
    remedy = "Submit a causal language model of a family that `slipway architectures` lists."
    if not architecture and (nearest := difflib.get_close_matches(model_type[:80], ARCHITECTURES, n=1, cutoff=0.85)):
        remedy += f" The nearest is {nearest[0]}."
    raise _unsupported(repo, config, remedy)


def reward_family(repo: str, config: Mapping[str, Any]) -> Architecture | None:
    """None for an encoder."""
    architecture = ARCHITECTURES.get(model_type := str(config.get("model_type")))
    if class_of(config).endswith(CLASSIFIER) and (
        architecture.has_classifier if architecture else model_type in ENCODERS
    ):
        return architecture
    remedy = f"A reward model must be a sequence classifier, on a chat model's family or on {', '.join(ENCODERS)}."
    raise _unsupported(repo, config, remedy)


def _for_text_model(architecture: Architecture, config: Mapping[str, Any]) -> Architecture:
    """Some multimodal families take any language model. With another than the catalog's, `inspect` alone judges."""
    nested = config.get("text_config")
    if not isinstance(nested, dict) or nested.get("model_type") in (None, architecture.text_type):
        return architecture
    own = ARCHITECTURES.get(str(nested["model_type"]), architecture)
    modules = {name: (role, *("?" for _ in sizes)) for name, (role, *sizes) in architecture.modules.items()}
    text = {"defaults": own.defaults, "floats": own.floats, "layer_types": own.layer_types}
    return replace(architecture, modules=modules, optional=list(modules)[1:], bias_flags={}, **text)  # type: ignore[arg-type]


def _unsupported(repo: str, config: Mapping[str, Any], remedy: str) -> SlipwayError:
    needs_code = " It needs the repo's own code, which is never run." if config.get("auto_map") else ""
    found = f"{quote(class_of(config) or 'model')} of type {quote(str(config.get('model_type')))}"
    return SlipwayError(Code.UNSUPPORTED_ARCHITECTURE, f"{repo} is a {found}.{needs_code}", remedy)
