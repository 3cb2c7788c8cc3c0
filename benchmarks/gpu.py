"""The quantizer on CUDA against the same machine's cores and `cp`, and the torch engine against transformers."""

import shutil

import torch

from benchmarks.llama import generate_llama
from benchmarks.measuring import afresh, show
from benchmarks.predictor import against_transformers
from tests.support.commands import program
from tests.support.repos import quantized

POD_CPUS = 4


def measure(scratch):
    if not torch.cuda.is_available():
        print("This machine has no GPU.")
        return
    print(torch.cuda.get_device_name())
    quantizing(source := generate_llama(scratch / "11B", "11B"), scratch / "out")
    calibrating(source, scratch / "out")
    shutil.rmtree(source)
    source = generate_llama(scratch / "1.1B", "1.1B")
    prompt = torch.arange(5, 517)[None]
    against_transformers(source, quantized(source, scratch / "build"), prompt, torch.device("cuda"))


def quantizing(source, out):
    gigabytes = sum(path.stat().st_size for path in source.iterdir()) / 1e9
    copy = afresh(out, "cp", "-r", "--reflink=never", source, out)
    show("cp, GB/s", gigabytes / copy.seconds, f"{gigabytes:.1f} GB in {copy.seconds:.1f} s")
    for profile in ("w8a16", "fp8", "w4a16"):
        command = ("env", f"OMP_NUM_THREADS={POD_CPUS}", program("slipway-quantize"), source, out, "--profile", profile)
        gpu, cpu = (afresh(out, *command, "--device", device) for device in ("cuda", "cpu"))
        detail = f"{gpu.seconds:.1f} s, {gpu.peak_mb:.0f} MB of host memory; CPU {cpu.seconds:.1f} s"
        show(f"{profile}: times as fast as {POD_CPUS} cores", cpu.seconds / gpu.seconds, detail)
    shutil.rmtree(out)


def calibrating(source, out):
    for flags in (["--measure"], ["--measure", "--calibrate"]):
        gpu = afresh(out, program("slipway-quantize"), source, out, "--profile=w4a16", "--device=cuda", *flags)
        show(f"w4a16 {' '.join(flags)}: seconds", gpu.seconds, f"{gpu.peak_mb:.0f} MB of host memory")
    shutil.rmtree(out)
