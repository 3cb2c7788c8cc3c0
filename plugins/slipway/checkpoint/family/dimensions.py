"""A model's dimensions, from the many spellings in config.json."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import AliasChoices, Field, ValidationError

from slipway.checkpoint.family.architectures import Architecture
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen

TIED = "tie_word_embeddings"
# Layers after the last, which predict further tokens in training and are not served.
_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part, which a multimodal model nests."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _size(*keys: str, most: int = 1 << 24, **default: Any) -> Any:
    return Field(validation_alias=AliasChoices(*keys), gt=0, le=most, **default)


class Dimensions(Frozen):
    vocabulary: int = _size("vocab_size")
    hidden: int = _size("hidden_size")
    layers: int = _size("num_hidden_layers", "num_layers", most=512)
    heads: int = _size("num_attention_heads", default=1)
    window: int = _size("max_position_embeddings", most=1 << 31, default=2048)
    experts: int = _size("num_local_experts", "num_experts", "n_routed_experts", most=4096, default=1)
    key_heads: int = _size("num_key_value_heads", default_factory=lambda known: known.get("heads"))
    head: int = _size("head_dim", default_factory=lambda known: known.get("hidden", 1) // known.get("heads", 1))
    inner: int = _size("intermediate_size", "n_inner", default_factory=lambda known: 4 * known.get("hidden", 1))
    expert_inner: int = _size("moe_intermediate_size", default_factory=lambda known: known.get("inner"))
    extra_layers: int = _size(*_EXTRA_LAYERS, most=512, default=0)
    sliding_window: int = _size("sliding_window", "attention_chunk_size", most=1 << 31, default=0)
    state: int = _size("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size", default=128)
    """How many numbers a recurrent layer remembers for each of its channels."""
    tied: bool = Field(False, validation_alias=TIED)

    @classmethod
    def spellings(cls) -> list[list[str]]:
        """The keys that each field may be given under."""
        aliases: list[Any] = [field.validation_alias for field in cls.model_fields.values()]
        return [getattr(alias, "choices", [alias]) for alias in aliases]

    @classmethod
    def keys_read(cls) -> list[str]:
        return [key for keys in cls.spellings() for key in keys]

    @classmethod
    def of(cls, config: Mapping[str, Any], architecture: Architecture, repo: str) -> Self:
        text = text_config(config)
        values = {usual: text[own] for usual, own in architecture.aliases.items() if own in text} | dict(text)
        if TIED in config and not text.get(TIED):
            values[TIED] = config[TIED]
        for keys in cls.spellings():
            if values.keys().isdisjoint(keys):
                values |= {key: architecture.defaults[key] for key in keys if key in architecture.defaults}
        if isinstance(kinds := text.get("layers_block_type"), list):  # Some hybrids only list their layers.
            values.setdefault("num_hidden_layers", len(kinds))
        try:
            found = cls.model_validate({key: size for key, value in values.items() if (size := _largest(value))})
        except ValidationError as error:
            problem = "{loc[0]}: {msg}".format(**error.errors()[0])
        else:
            if found.heads % found.key_heads == 0:
                return found
            problem = "num_key_value_heads does not divide num_attention_heads"
        message = f"config.json in {repo} does not describe a {architecture.title} model ({problem})."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, "Upload the config.json that was saved with the weights.")

    @property
    def queries(self) -> int:
        return self.heads * self.head

    @property
    def keys(self) -> int:
        return self.key_heads * self.head

    @property
    def queries_keys_values(self) -> int:
        return self.queries + 2 * self.keys

    @property
    def gate_and_inner(self) -> int:
        return 2 * self.inner


def _largest(value: Any) -> Any:
    """Some families give a size for each layer. Some write 0 or -1 for one that they do not use."""
    if isinstance(value, list) and all(isinstance(each, int | None) for each in value):
        value = max(filter(None, value), default=0)
    return 0 if value == -1 else value
