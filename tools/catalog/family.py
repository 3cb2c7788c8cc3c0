"""Decides what the catalog says of one family."""

import re
from contextlib import suppress
from typing import NamedTuple

from slipway.checkpoint.family.architectures import ARCHITECTURES, Architecture, Role
from slipway.core.text import shorten
from slipway.submission.model import Profile
from tools.catalog.survey import Survey
from tools.catalog.tiny import Json, tiny_config
from tools.catalog.trial import try_as_reward_model, try_by_layer, try_profiles

_QUANTIZED = [profile for profile in Profile if profile is not Profile.NONE]


class Verdict(NamedTuple):
    entry: Json | None
    note: str
    """Each profile's error, and why the family is left out, or is not quantized or measured."""


def judge(model_type: str, class_name: str) -> Verdict:
    try:
        config = tiny_config(model_type)
        survey = Survey(class_name, config)
        architecture = _install(model_type, entry := survey.entry())
        errors = try_profiles(class_name, config, [Profile.NONE])
    except Exception as error:
        return Verdict(None, _reason(error))
    why_not = ""
    try:
        if (share := survey.quantized_share(architecture)) < 0.5:
            raise ValueError(f"only {share:.0%} of its layers' weights could be")
        errors |= try_profiles(class_name, config, _QUANTIZED)
    except Exception as error:
        why_not = f". Not quantized: {_reason(error)}"
        entry["modules"] = {name: _unquantized(spec) for name, spec in entry["modules"].items()}
    try:
        _install(model_type, entry | {"runs_by_layer": True})
        try_by_layer(class_name, config, quantized=not why_not)
        entry["runs_by_layer"] = True
    except Exception as error:
        why_not += f". Not calibrated or measured: {_reason(error)}"
    if not architecture.text_type:
        with suppress(Exception):
            _install(model_type, entry | {"has_classifier": True})
            try_as_reward_model(config)
            entry["has_classifier"] = True
    return Verdict(entry, ", ".join(f"{profile} {error:.3f}" for profile, error in errors.items()) + why_not)


def _install(model_type: str, entry: Json) -> Architecture:
    ARCHITECTURES[model_type] = Architecture.from_json(entry)
    return ARCHITECTURES[model_type]


def _unquantized(spec: str) -> str:
    role, *sizes = spec.split()
    return " ".join([Role.UNQUANTIZED.value if Role(role).quantized else role, *sizes])


def _reason(error: Exception) -> str:
    return shorten(re.sub(r"/\S+/source", "the repo", " ".join(f"{type(error).__name__}: {error}".split())), 200)
