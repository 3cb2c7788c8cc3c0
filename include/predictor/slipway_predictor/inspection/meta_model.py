"""A model on torch's meta device, whose tensors have shapes and no values."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from slipway.checkpoint.family.names import without_wrappers
from slipway.checkpoint.weights.quantized import QUANTIZATION_KEYS, is_companion, unpacked
from slipway.checkpoint.weights.tensors import FLOATS
from slipway.planning.builds.layout import Layout

_NEEDS_VALUES = re.compile(r"(\b|_)meta\b|data-(in)?dependent", re.IGNORECASE)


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
