"""Tries each part of a planned build as the predictor will use it, and refuses with what transformers said."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.utils.match import is_match

from slipway.chat.presets import NATIVE, preset
from slipway.checkpoint.chat_template import no_chat_template
from slipway.checkpoint.family.names import Names
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.weights.quantized import method_of, quantization_of
from slipway.checkpoint.weights.slots import SAME_SAVE
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first
from slipway.planning.builds.layout import Layout
from slipway.planning.builds.small_files import as_json, copied_files
from slipway.planning.template_check import TemplateCheck
from slipway_modeling.loading import chat_model_class, outside_towers
from slipway_modeling.tokens import Tokens
from slipway_predictor.abilities import find_abilities
from slipway_predictor.blame import TEMPLATE_REMEDY, refusing
from slipway_predictor.grammars.shaping import Shaping
from slipway_predictor.inspection.asking_vllm import VllmCheck, ask_vllm
from slipway_predictor.inspection.meta_model import dry_run, load_on_meta
from slipway_predictor.prompting import Prompting

log = logging.getLogger(__name__)

_SAMPLE = "Hello! How are you, 龍?\n"


def inspect_build(layout: Layout, template: TemplateCheck | None = None, vllm: VllmCheck | None = None) -> None:
    checkpoint, repo = layout.checkpoint, layout.checkpoint.submitted.name
    files = {"config.json": as_json(layout.config())} | copied_files(layout)
    with tempfile.TemporaryDirectory(prefix="slipway-") as temporary:
        folder = Path(temporary)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        with refusing(f"read config.json in {repo}", "Correct it, or upload the one that was saved with the weights."):
            config = _read_config(folder, layout)
        if GENERATION_CONFIG in files and checkpoint.architecture:
            with refusing(f"read {GENERATION_CONFIG} in {repo}", "Correct it, or remove it."):
                transformers.GenerationConfig.from_pretrained(folder)
        with refusing(f"use the tokenizer of {repo}", "Upload what `tokenizer.save_pretrained` writes."):
            _try_tokenizer(tokens := Tokens(folder), checkpoint.embeddings)
        if template and checkpoint.architecture and not tokens.chat_template:
            raise no_chat_template(repo)
        with refusing(f"use the chat template of {repo}", TEMPLATE_REMEDY):
            prompting = (
                Prompting(tokens, preset(NATIVE), template.variables) if template else Prompting(tokens, preset(), {})
            )
            if template:
                prompting.try_out(template.max_input_tokens, is_reward=not checkpoint.architecture)
        if checkpoint.architecture:
            abilities = find_abilities(prompting, Shaping(tokens, prompting.call_form))
            log.info("Besides plain chat, %s can do: %s", repo, ", ".join(abilities.claimed))
        with refusing(f"make the model that config.json in {repo} describes", SAME_SAVE):
            model_class = chat_model_class(folder) if checkpoint.architecture else _classifier_class(config)
            model, loading = load_on_meta(model_class, config, layout)
        _check_loading(repo, loading, config.model_type, layout)
        if layout.scheme:
            _check_ignored(repo, model, layout)
        with refusing(f"run the model that config.json in {repo} describes", SAME_SAVE):
            dry_run(model)
        if vllm:  # Last, since importing it replaces some of transformers' classes.
            ask_vllm(folder, repo, vllm)


def _read_config(folder: Path, layout: Layout) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # The other two methods need libraries that only vLLM does without.
    if method_of(layout.config()) not in (None, "gptq", "awq"):
        transformers.quantizers.AutoQuantizationConfig.from_dict(quantization_of(layout.config()))
    return config


def _classifier_class(config: Any) -> Any:
    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def _try_tokenizer(tokens: Tokens, embeddings: int) -> None:
    ids = tokens.encode(_SAMPLE)
    if not tokens.starts(_SAMPLE) or not tokens.decode(ids, continuing=True).strip():
        raise ValueError("it turns a text into nothing")
    if max(ids) >= embeddings:
        raise ValueError(f"it begins a text with the token {max(ids)}, which the model has no embedding for")


def _check_loading(repo: str, loading: dict[str, Any], model_type: str, layout: Layout) -> None:
    if missing := outside_towers(loading["missing_keys"], model_type):
        message = f"The weights of {repo} lack {list_first(missing)}, which its config.json calls for."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, SAME_SAVE)
    for name, found, expected in sorted(loading["mismatched_keys"]):
        # Packing hides the number of inputs.
        if not (layout.checkpoint.compressed and len(found) > 1 and found[:-1] == expected[:-1]):
            message = f"{name} in {repo} is {list(found)}, but config.json calls for {list(expected)}."
            raise SlipwayError(Code.INCONSISTENT_REPO, message, SAME_SAVE)
    # transformers would serve a chat model without them, and vLLM would not start.
    if layout.checkpoint.architecture and (extra := outside_towers(loading["unexpected_keys"], model_type)):
        message = f"{repo} has {list_first(extra)}, for which its config.json leaves no place."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, SAME_SAVE)


def _check_ignored(repo: str, model: Any, layout: Layout) -> None:
    """A loader takes each Linear that is not ignored for quantized. That must be just those that will be."""
    assert layout.checkpoint.architecture
    ignore, names = layout.config()["quantization_config"]["ignore"], Names(layout.checkpoint.architecture, ())
    quantized = {slot.name for slot in layout.checkpoint.slots.values() if slot.role.quantized}
    linears = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    for name, module in linears:
        if is_match(name, module, ["Linear"], ignore) != (names.stored(f"{name}.weight") in quantized):
            message = f"{repo} has {name}, which Slipway cannot quantize in a way that loads."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Choose the profile none.", field="profile")
