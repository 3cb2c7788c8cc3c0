"""Merging a LoRA adapter while quantizing, against quantizing its base alone."""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import save_file

from benchmarks.llama import generate_llama
from benchmarks.measuring import medians, show
from benchmarks.quantizer import ours
from slipway.checkpoint.reader import read_checkpoint
from slipway.hub.repo import FolderRepo


def generate_adapter(folder, base, rank, **options):
    """On every Linear in the layers."""
    tensors = {}
    for slot in read_checkpoint(FolderRepo(str(base))).slots.values():
        if slot.role.quantized:
            module, (outputs, inputs) = f"base_model.model.{slot.name.removesuffix('.weight')}", slot.shape
            tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(rank, inputs)
            tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, rank)
            tensors |= {f"{module}.lora_magnitude_vector": torch.ones(outputs)} if options.get("use_dora") else {}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return folder


def measure(scratch):
    base, out, adapter = generate_llama(scratch / "1.1B", "1.1B"), scratch / "out", scratch / "adapter"
    for name, rank, options in (("rank 16", 16, {}), ("rank 64", 64, {}), ("DoRA of rank 16", 16, {"use_dora": True})):
        generate_adapter(adapter, base, rank, **options)
        merged, plain = medians(partial(ours, adapter, out, "w8a16"), partial(ours, base, out, "w8a16"))
        detail = f"{merged.seconds:.1f} against {plain.seconds:.1f} s"
        show(f"{name}: time over a plain build's", merged.seconds / plain.seconds, detail, at_most=1.5)
    peaks = {}
    for size in ("1.1B", "11B"):
        source = base if size == "1.1B" else generate_llama(scratch / size, size)
        peaks[size] = ours(generate_adapter(adapter, source, 16), out, "w8a16").peak_mb
        shutil.rmtree(source)
    detail = f"{peaks['11B']:.0f} against {peaks['1.1B']:.0f} MB"
    show("peak memory at 11B, over that at 1.1B", peaks["11B"] / peaks["1.1B"], detail, at_most=1.1)
