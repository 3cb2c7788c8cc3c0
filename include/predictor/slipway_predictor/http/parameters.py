"""A request's own generation parameters, within the submission's limits."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from slipway.core.text import did_you_mean, quote
from slipway.submission.generation import MAX_STOP_WORDS, GenerationParams, Integer
from slipway_predictor.asking import Call
from slipway_predictor.http.bodies import RefusalError, validated

MAX_KEYS = 64
Seed = Field(None, ge=-(2**63), lt=2**63)


class _Parameters(GenerationParams):
    seed: Integer | None = Seed


def call_with(
    submitted: GenerationParams, given: Mapping[str, Any], path: tuple[str, ...] = ("parameters",)
) -> tuple[Call, list[str]]:
    """Returns warnings too: of keys that are unknown, and of limits that were lowered."""
    # Checked first, since each wrong item would be an error of its own.
    if len(given) > MAX_KEYS or any(isinstance(each, list) and len(each) > MAX_STOP_WORDS for each in given.values()):
        raise RefusalError(400, f"parameters may have {MAX_KEYS} keys, and {MAX_STOP_WORDS} stop words.")
    known = _Parameters.model_fields
    warnings = [
        f"{quote(name)} is not a parameter, and was ignored. {did_you_mean(name, known)}".strip()
        for name in given
        if name not in known
    ]
    chosen = {name: value for name, value in given.items() if value is not None}
    asked = validated(dict(submitted) | chosen, _Parameters, path=path)
    # The pod was sized for these.
    limits = submitted.model_dump(include={"max_input_tokens", "max_output_tokens"}) | {"best_of": submitted.candidates}
    lowered = {name: limit for name, limit in limits.items() if getattr(asked, name) > limit}
    warnings += [
        f"{name} was lowered to the submission's {limit}." for name, limit in lowered.items() if name in chosen
    ]
    return Call(GenerationParams.model_validate(dict(asked) | lowered), asked.seed), warnings
