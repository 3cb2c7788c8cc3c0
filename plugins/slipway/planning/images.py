"""Whether a submission's model takes images, and what that costs its service."""

import math
from typing import Any

from slipway.chat.images import PROCESSED_PIXELS
from slipway.checkpoint.chat_template import read_chat_template
from slipway.checkpoint.family.dimensions import text_config
from slipway.checkpoint.reader import SKIPPED_TOWERS, Checkpoint
from slipway.planning.plan import BuildPlan
from slipway.settings import Settings
from slipway.submission.model import Submission

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_EMBEDDINGS_A_TOKEN = 4
"""Qwen3-VL feeds an image into that many layers."""


def has_vision(checkpoint: Checkpoint) -> bool:
    """By its config."""
    family = checkpoint.architecture
    return bool(family and family.towers) and isinstance(checkpoint.config.get("vision_config"), dict)


def why_no_images(checkpoint: Checkpoint, submission: Submission, settings: Settings) -> str | None:
    family = checkpoint.architecture
    if not (family and has_vision(checkpoint)):
        return "it has no tower for images"
    on_vllm = settings.predictor_engine == "vllm"
    reasons = {
        "its weights lack the tower for images": not _tower_parameters(checkpoint),
        f"it has neither {' nor '.join(_PROCESSORS)}": checkpoint.small_files.files.keys().isdisjoint(_PROCESSORS),
        "its chat template has no place for them": "image" not in read_chat_template(checkpoint).lower(),
        "only the formatter native has a place for them": submission.formatter and not submission.formatter.native,
        "a shared service takes only text": submission.placement == "shared",
        "the adapter's part for them cannot be merged": any(each.code == SKIPPED_TOWERS for each in checkpoint.repairs),
        "the platform's engine, vLLM, fails on this family's tower": on_vllm and family.images_on_vllm.is_refused,
        "it came quantized, with names in its tower that vLLM cannot load": on_vllm and checkpoint.has_flat_tower,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def with_images(build: BuildPlan, checkpoint: Checkpoint, submission: Submission, settings: Settings) -> BuildPlan:
    """Adds the memory for the largest image, or takes off that of the towers, which vLLM then does not load."""
    if submission.images is not False and not why_no_images(checkpoint, submission, settings):
        return build.model_copy(update={"image_bytes": _largest_image_bytes(checkpoint)})
    unloaded = 2 * _tower_parameters(checkpoint) if settings.predictor_engine == "vllm" else 0
    return build.model_copy(update={"gpu_bytes": build.gpu_bytes - unloaded}) if not checkpoint.compressed else build


def _tower_parameters(checkpoint: Checkpoint) -> int:
    family = checkpoint.architecture
    return sum(math.prod(slot.shape) for slot in checkpoint.slots.values() if family and family.in_tower(slot.name))


def _largest_image_bytes(checkpoint: Checkpoint) -> int:
    """In 16 bits: the pixels, one layer's activations for every patch, and what the language model gets."""
    vision = checkpoint.config["vision_config"]
    width = _size(vision, "embed_dim") or _size(vision, "hidden_size") or 1280
    inner = _size(vision, "intermediate_size") or 4 * width
    patches = PROCESSED_PIXELS // max(_size(vision, "patch_size") or 14, 14) ** 2
    embeddings = _EMBEDDINGS_A_TOKEN * _size(text_config(checkpoint.config), "hidden_size") * patches // 4
    return 2 * (6 * PROCESSED_PIXELS + patches * (6 * width + 2 * inner) + embeddings)


def _size(config: Any, key: str) -> int:
    return size if type(size := config.get(key)) is int and 0 < size < 2**20 else 0
