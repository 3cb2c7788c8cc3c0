"""Decides from config.json which family a repo is of, and whether it is the kind of model that was asked for."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slipway.checkpoint.family.architectures import ARCHITECTURES, ENCODERS, Architecture
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote

CLASSIFIER = "ForSequenceClassification"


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
