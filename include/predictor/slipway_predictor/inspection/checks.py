"""Tries each part of a planned build as the predictor will use it, with no weights, and refuses what fails."""

import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.utils.match import is_match

from slipway.chat.formatter import NATIVE, preset
from slipway.checkpoint.chat_template import no_chat_template
from slipway.checkpoint.family.names import Names, without_wrappers
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.weights.quantized import QUANTIZATION_KEYS, is_companion, method_of, quantization_of, unpacked
from slipway.checkpoint.weights.slots import SAME_SAVE
from slipway.checkpoint.weights.tensors import FLOATS
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first
from slipway.planning.builds.layout import Layout
from slipway.planning.builds.small_files import as_json, copied_files
from slipway.planning.template_check import TemplateCheck
from slipway_modeling.loader import chat_model_class, outside_towers
from slipway_modeling.tokens import Tokens
from slipway_predictor.blame import TEMPLATE_REMEDY, refusing
from slipway_predictor.formats import find_abilities, load_vision, vision_if_usable
from slipway_predictor.grammars.shaper import Shaper
from slipway_predictor.inspection.vllm_check import VllmCheck, ask_vllm
from slipway_predictor.prompter import Prompter

_NEEDS_VALUES = re.compile(r"(\b|_)meta\b|data-(in)?dependent", re.IGNORECASE)
_NOT_FOR_SOUND = re.compile("(?!.*audio)")
log = logging.getLogger(__name__)
_SAMPLE = "Hello! How are you, 龍?\n"


def load_on_meta(model_class: Any, config: Any, layout: Layout) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and transformers' list of what is missing, unexpected or of the wrong shape.

    It loads the floats that the quantized weights stand for, since unpacking them needs their values.
    """
    for part in (config, config.get_text_config()):
        for key in QUANTIZATION_KEYS:
            vars(part).pop(key, None)
    model, loading = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(_meta_tensors(layout)),
        device_map="meta",
        dtype=torch.bfloat16,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,
    )
    return model, loading


def _meta_tensors(layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
    checkpoint = layout.checkpoint
    for tensor in (tensor for file in checkpoint.files for tensor in file.tensors):
        if checkpoint.architecture and (slot := checkpoint.slots.get(tensor.name)):
            name, shape = slot.name, slot.shape
        elif not checkpoint.architecture and not (checkpoint.compressed and is_companion(tensor.name)):
            floats = unpacked(tensor, checkpoint.config) if checkpoint.compressed else tensor
            name, shape = without_wrappers(floats.name), floats.shape
        else:
            continue
        is_float = tensor.dtype in FLOATS or name.endswith(".weight") or name != tensor.name
        yield name, torch.empty(shape, dtype=torch.bfloat16 if is_float else torch.long, device="meta")


@torch.no_grad()
def dry_run(model: Any) -> None:
    """Raises what a forward pass would. It proves nothing past the first step that needs a tensor's values."""
    try:
        model.to("meta")(input_ids=torch.zeros(1, 3, dtype=torch.long, device="meta"))
    except Exception as error:
        if not _NEEDS_VALUES.search(str(error)):
            raise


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
        vision = None
        if template and template.images:
            with refusing(f"give images to {repo}", "Upload its processor's files, or set images to false."):
                load = load_vision if template.images == "required" else vision_if_usable
                vision = load(folder, tokens, template.variables)
        with refusing(f"use the chat template of {repo}", TEMPLATE_REMEDY):
            variables = template.variables if template else {}
            prompter = Prompter(tokens, preset(NATIVE) if template else preset(), variables, vision)
            if template:
                prompter.try_out(template.max_input_tokens, is_reward=not checkpoint.architecture)
        if checkpoint.architecture:
            abilities = find_abilities(prompter, Shaper(tokens, prompter.call_form))
            log.info("Besides plain chat, %s can do: %s", repo, ", ".join(abilities.claimed))
        with refusing(f"make the model that config.json in {repo} describes", SAME_SAVE):
            model_class = chat_model_class(folder) if checkpoint.architecture else _classifier_class(config)
            model, loading = load_on_meta(model_class, config, layout)
        _check_loading(repo, loading, config.model_type, layout)
        if vision and (missing := sorted(filter(_NOT_FOR_SOUND.match, loading["missing_keys"]))):
            message = f"The weights of {repo} lack {list_first(missing)}, which images need."
            raise SlipwayError(Code.INCOMPLETE_REPO, message, f"{SAME_SAVE} Or set images to false.")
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
