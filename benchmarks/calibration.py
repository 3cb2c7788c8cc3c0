"""Calibrated `w4a16` against rounding, and against llmcompressor's GPTQ on the same tokens and groups."""

import json
import shutil
from pathlib import Path

from benchmarks.llama import generate_llama
from benchmarks.measuring import afresh, show
from benchmarks.quantizer import PEER, install_peer, ours
from slipway.planning.builds.estimates import CALIBRATION_TOKENS
from slipway.planning.builds.texts import calibration_texts
from slipway_modeling.tokens import Tokens
from slipway_quantizer.layerwise.samples import token_rows
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.divergence import divergence, log_probabilities, sample_tokens


def measure(scratch):
    install_peer()
    out = scratch / "out"
    for name in (CHAT_MODEL, CHAT_MODEL.replace("135M", "360M")):
        accuracy(name.split("-")[1], real_model(name), out)
    us = calibrated(source := generate_llama(scratch / "1.1B", "1.1B"), out)
    peer = theirs(source, out, 128)
    show_speed("1.1B", us, peer)
    detail = f"{us.peak_mb:.0f} against {peer.peak_mb:.0f} MB"
    show("1.1B: peak memory, over llmcompressor's", us.peak_mb / peer.peak_mb, detail, at_most=0.5)
    shutil.rmtree(source)
    shallow = calibrated(generate_llama(scratch / "shallow", "1.1B", layers=4), out)
    detail = f"{us.peak_mb:.0f} against {shallow.peak_mb:.0f} MB"
    show("peak memory with 22 layers, over that with 4", us.peak_mb / shallow.peak_mb, detail, at_most=1.1)


def calibrated(source, out):
    return ours(source, out, "w4a16", "--calibrate")


def theirs(source, out, group):
    rows = token_rows(calibration_texts(), Tokens(source), length=512, most=CALIBRATION_TOKENS)
    (tokens := out.with_name("tokens.json")).write_text(json.dumps(rows.tolist()))
    return afresh(
        out, PEER / "bin/python", Path(__file__).parent / "peers/llmcompressor_gptq.py", source, out, tokens, group
    )


def show_speed(name, us, peer):
    detail = f"{us.seconds:.0f} against {peer.seconds:.0f} s"
    show(f"{name}: times as fast as llmcompressor", peer.seconds / us.seconds, detail, at_least=2)


def accuracy(name, source, out):
    original = log_probabilities(source, tokens := sample_tokens(source, rows=8))

    def kl():
        return divergence(original, log_probabilities(out, tokens))

    ours(source, out, "w4a16")
    rounded_kl = kl()
    us, our_kl = calibrated(source, out), kl()
    peer, peer_kl = theirs(source, out, 64), kl()
    show(f"{name}: KL, over rounding's", our_kl / rounded_kl, f"{our_kl:.3f} against {rounded_kl:.3f}", at_most=0.65)
    show(f"{name}: KL, over llmcompressor's", our_kl / peer_kl, f"{our_kl:.3f} against {peer_kl:.3f}", at_most=1.05)
    show_speed(name, us, peer)
