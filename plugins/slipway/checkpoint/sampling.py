"""Reads how a repo asks to be sampled, as transformers' `generate` would."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.submission.generation import GenerationParams

_TRANSFORMERS_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_k": 50,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "stopping_words": (),
}
# From transformers' name to ours.
_APPLIED = {name: name for name in ("temperature", "top_p", "min_p", "top_k", "repetition_penalty")}
_APPLIED["stop_strings"] = "stopping_words"
# Options that change what `generate` writes and that no engine here has, each with the value at which it is off.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "top_h")),
}


class Sampling(NamedTuple):
    params: dict[str, Any]
    """Every generation parameter but the limits and `best_of`."""
    is_greedy: bool
    """The repo turns sampling off. One that does not say is sampled."""
    ignored: list[str]


def read_sampling(checkpoint: Checkpoint) -> Sampling:
    config, params = _generation_config(checkpoint), dict(_TRANSFORMERS_DEFAULTS)
    ignored = [name for name, off in _NOT_APPLIED.items() if config.get(name) and config[name] != off]
    for theirs, ours in _APPLIED.items():
        if (value := config.get(theirs)) is None:
            continue
        value = [value] if theirs == "stop_strings" and isinstance(value, str) else value
        try:
            params |= GenerationParams.model_validate({ours: value}).given
        except ValidationError:
            ignored.append(theirs)
    return Sampling(params, config.get("do_sample") is False, ignored)


def _generation_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    if GENERATION_CONFIG in checkpoint.repaired_files:
        return checkpoint.repaired_files[GENERATION_CONFIG]
    if GENERATION_CONFIG in checkpoint.small_files.files:
        return checkpoint.small_files.read_json(GENERATION_CONFIG)
    return checkpoint.config  # Older repos keep these options there.
