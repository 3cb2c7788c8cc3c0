"""Changes a config one key at a time, to find what holds for every model of a family."""

from collections.abc import Container, Iterator
from typing import Any

from slipway.checkpoint.family.dimensions import Dimensions, text_config
from tools.catalog.tiny import Json

_LEFT_OUT = object()


def with_text(config: Json, **changes: Any) -> Json:
    """The config, with changes to its language model's part."""
    text = {key: value for key, value in {**text_config(config), **changes}.items() if value is not _LEFT_OUT}
    return text if text_config(config) is config else config | {"text_config": text}


def variants(config: Json, aliases: Container[str]) -> Iterator[Json]:
    """transformers refuses many of them."""
    text = text_config(config)
    # A family may read a key that its config class does not list, or ignore one that other families read.
    unlisted = [keys[0] for keys in Dimensions.spellings() if not any(key in text or key in aliases for key in keys)]
    for key in (*text, *unlisted):
        if "token" not in key.split("_") and not key.startswith(("_", "output_", "return_")):
            yield from (with_text(config, **{key: value}) for value in _other_values(key, text.get(key)))
    # A flag may act only on a part that a count of 0 turns off.
    counts = [key for key, value in text.items() if type(value) is int and value == 0 and "token" not in key.split("_")]
    flags = [
        key for key, value in text.items() if isinstance(value, bool) and not key.startswith(("output_", "return_"))
    ]
    yield from (with_text(config, **{count: 2, flag: not text[flag]}) for count in counts for flag in flags)


def _other_values(key: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        # A default number of layers or experts would be slow, and say nothing new.
        is_size = key in Dimensions.keys_read() and "layers" not in key and "experts" not in key
        return [2 * value or 2, *([_LEFT_OUT] if is_size else [0, None] if value else [])]
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        return [[kind] * len(value) for kind in sorted(set(value))]
    if isinstance(value, list) and value and all(type(each) is int for each in value):
        return [[2 * value[0], *value[1:]], []]
    return [2, 64] if value is None else []
