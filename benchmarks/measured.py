"""The quantizer as a run calls it, with `--measure`, against the last release. Then a whole run."""

import json
import os
import shutil
import sys
from functools import partial
from itertools import product

import torch

from benchmarks.llama import generate_llama
from benchmarks.measuring import afresh, medians, show
from benchmarks.quantizer import ours
from slipway_modeling.tokens import Tokens
from slipway_quantizer.layerwise.samples import token_rows
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.divergence import divergence, held_out_texts, log_probabilities, sample_tokens
from tests.support.hub import LocalHub
from tests.support.release import SOURCE_FOLDERS, Release
from tests.support.stack import running_stack

LARGER_MODEL = CHAT_MODEL.replace("135M", "360M")
STATED_ERROR = 35
LINK_BYTES_PER_S = 100e6


def measure(scratch):
    source, out = generate_llama(scratch / "1.1B", "1.1B"), scratch / "out"
    speed(source, out, scratch)
    shutil.rmtree(source)
    whole_run(real_model(LARGER_MODEL), scratch)
    for name, profile in product((CHAT_MODEL, LARGER_MODEL), ("w8a16", "w8a8", "fp8", "w4a16")):
        accuracy(name, profile, out)


def speed(source, out, scratch):
    release = Release(scratch / "release")
    release.python("import compileall; compileall.compile_dir('.', quiet=1)")
    path = os.pathsep.join(str(release.folder / name) for name in SOURCE_FOLDERS)
    command = ["env", f"PYTHONPATH={path}", sys.executable, "-m", "slipway_quantizer", source, out, "--device=cpu"]
    us, released = medians(
        partial(ours, source, out, "w8a16", "--measure"), partial(afresh, out, *command, "--measure")
    )
    detail = f"{us.seconds:.1f} against {released.seconds:.1f} s"
    show("w8a16, measured: time over the release's", us.seconds / released.seconds, detail, at_most=0.35)
    detail = f"{us.peak_mb:.0f} against {released.peak_mb:.0f} MB"
    show("peak memory, over the release's", us.peak_mb / released.peak_mb, detail, at_most=0.5)
    shallow = ours(generate_llama(scratch / "shallow", "1.1B", layers=4), out, "w8a16", "--measure")
    detail = f"{us.peak_mb:.0f} against {shallow.peak_mb:.0f} MB"
    show("peak memory with 22 layers, over that with 4", us.peak_mb / shallow.peak_mb, detail, at_most=1.1)


def whole_run(source, scratch):
    with LocalHub() as hub, running_stack(scratch / "sandbox", {"HF_ENDPOINT": hub.url}) as stack:
        report = stack.deploy(hub.publish(source, bytes_per_s=LINK_BYTES_PER_S), profile="w8a16")
    stages = ", ".join(f"{stage.name} {stage.seconds:.0f}" for stage in report.stages if stage.seconds > 2)
    show("360M, from trigger to deployed, s", (report.history[-1].at - report.history[0].at).total_seconds(), stages)


def accuracy(name, profile, out):
    """The long measurement is stock transformers', on 3,072 tokens of other texts."""
    source = real_model(name)
    rows = torch.cat([token_rows(held_out_texts(), Tokens(source), length=256, most=1024), sample_tokens(source, 8)])
    ours(source, out, profile, "--measure")
    short = json.loads((out / "manifest.json").read_bytes())["measurements"]["kl"]
    long = divergence(log_probabilities(source, rows), log_probabilities(out, rows))
    label = f"{name.split('-')[1]} as {profile}: KL's error, %"
    show(label, 100 * abs(short / long - 1), f"{short:.4f} against {long:.4f}", at_most=STATED_ERROR)
