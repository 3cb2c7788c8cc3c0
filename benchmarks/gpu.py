"""On a GPU: the quantizer against llmcompressor, and the torch engine against transformers."""

import os
import shutil
from unittest.mock import patch

import torch
from huggingface_hub import save_torch_state_dict

from benchmarks import calibration
from benchmarks.llama import generate_llama
from benchmarks.measuring import show
from benchmarks.predictor import against_transformers
from benchmarks.quantizer import install_peer, ours, theirs
from tests.support.large_models import save_without_weights
from tests.support.repos import quantized

POD_CPUS = 4
GROUP = 128


def measure(scratch):
    if not torch.cuda.is_available():
        print("This machine has no GPU.")
        return
    print(torch.cuda.get_device_name())
    install_peer()
    with patch.dict(os.environ, OMP_NUM_THREADS=str(POD_CPUS)):
        dense(scratch, "cuda")
        experts(scratch, "cuda")
    source = generate_llama(scratch / "1.1B", "1.1B")
    prompt = torch.arange(5, 517)[None]
    against_transformers(source, quantized(source, scratch / "build"), prompt, torch.device("cuda"))


def generate(folder, name, device, **changes):
    """Embeddings are large, as trained ones are beside a layer's output, so that tokens go to different experts."""

    def weights(key, shape):
        spread = 1 if "embed" in key else 0.02
        return (torch.ones(shape) if len(shape) == 1 else torch.randn(shape, device=device) * spread).bfloat16().cpu()

    torch.manual_seed(0)
    tensors = {key: weights(key, each.shape) for key, each in save_without_weights(folder, name, **changes).items()}
    save_torch_state_dict(tensors, folder, max_shard_size="5GB")
    return folder


def dense(scratch, device, **changes):
    source, out = generate(scratch / "8B", "Llama 3 8B", device, **changes), scratch / "out"
    peer = theirs(source, out, "w8a16", 0, device)
    compare("8B, w8a16", ours(source, out, "w8a16", device=device), peer)
    compare(f"8B, w8a16 on {POD_CPUS} cores", ours(source, out, "w8a16"), peer)
    compare("8B, w8a16 as a run does it", ours(source, out, "w8a16", "--measure", device=device), peer, at_least=2)
    compare("8B, calibrated", *calibrated(source, out, device), at_least=3)
    shutil.rmtree(source)


def experts(scratch, device, **changes):
    """A layer's time is the difference between models of two depths, which leaves starting out."""
    usages = []
    for layers in (1, 3):
        source = generate(scratch / "MoE", "Qwen3-30B-A3B", device, num_hidden_layers=layers, **changes)
        usages.append(calibrated(source, scratch / "out", device))
        shutil.rmtree(source)
    compare("MoE of one layer, calibrated", *usages[0])
    us, peer = ((deep.seconds - shallow.seconds) / 2 for shallow, deep in zip(*usages, strict=True))
    show("MoE, each further layer: times as fast", peer / us, f"{us:.1f} against {peer:.1f} s", at_least=5)


def calibrated(source, out, device):
    return ours(source, out, "w4a16", "--calibrate", "--measure", device=device), calibration.theirs(source, out, GROUP)


def compare(name, us, peer, at_least=None):
    detail = f"{us.seconds:.1f} against {peer.seconds:.1f} s"
    show(f"{name}: times as fast", peer.seconds / us.seconds, detail, at_least=at_least)
    detail = f"{us.peak_mb:.0f} against {peer.peak_mb:.0f} MB"
    show(f"{name}: host memory, over the peer's", us.peak_mb / peer.peak_mb, detail, at_most=0.33)
