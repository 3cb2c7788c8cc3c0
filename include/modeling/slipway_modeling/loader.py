"""Loads a stored build with transformers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from slipway.checkpoint.family.architectures import ARCHITECTURES
from slipway.core.errors import Code, SlipwayError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        message, remedy = "The pod has no usable GPU.", "Check the node's driver and device plugin."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, remedy)
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def chat_model_class(folder: Path) -> Any:
    """The one that the catalog tried. transformers' auto classes lack the multimodal ones, or take only a part."""
    model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
    return getattr(transformers, ARCHITECTURES[model_type].class_name)


def outside_towers(names: Iterable[str], model_type: str) -> list[str]:
    """Without the tensors for images and sound."""
    family = ARCHITECTURES.get(model_type)
    return sorted(name for name in names if not (family and family.in_tower(name)))


def compute_type(device: torch.device) -> torch.dtype:
    """A CPU computes fastest in 32 bits."""
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def load_model(auto_class: Any, folder: Path, device: torch.device) -> Any:
    """Quantized weights become floats here."""
    transformers.logging.disable_progress_bar()
    dtype = compute_type(device)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") in ("fp8", "mxfp4"):
        config.quantization_config["dequantize"] = True  # Their kernels would come from the Hub.
    model, loading = auto_class.from_pretrained(
        folder, config=config, dtype=dtype, trust_remote_code=False, use_kernels=False, output_loading_info=True
    )
    if missing := outside_towers(loading["missing_keys"], config.model_type):
        # transformers would fill these with noise and carry on.
        raise ValueError(f"the weights lack {', '.join(missing[:3])}")
    model = model.to(device).eval().requires_grad_(False)
    if hasattr(model.config, "quantization_config"):
        # The first pass decompresses. Asking for that at load would round the weights to the scales' 16 bits.
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long, device=device))
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)  # Experts come out in their scales' type.
    return model


def kind_of(device: torch.device) -> str:
    """Kernels that were compiled for one kind are of no use to another."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
