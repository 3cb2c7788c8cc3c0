"""Calibrated `w4a16` against rounding, and against llmcompressor's GPTQ on the same tokens and groups.

Then calibration on an owner's own conversations, against that on the package's text.
"""

import ast
import json
import shutil
import sysconfig
from pathlib import Path

import torch
import transformers

from benchmarks.llama import generate_llama
from benchmarks.measuring import afresh, show
from benchmarks.quantizer import PEER, install_peer, ours
from slipway.planning.builds.estimates import CALIBRATION_TOKENS
from slipway.planning.builds.texts import ROW_TOKENS, calibration_texts
from slipway_modeling.tokens import Tokens
from slipway_quantizer.layerwise.samples import token_rows
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.divergence import divergence, each_log_probabilities, log_probabilities, sample_tokens
from tests.support.evals import stored_suite


def measure(scratch):
    install_peer()
    out = scratch / "out"
    for name in (CHAT_MODEL, CHAT_MODEL.replace("135M", "360M")):
        accuracy(name.split("-")[1], real_model(name), out)
        own_conversations(name.split("-")[1], real_model(name), out)
    us = calibrated(source := generate_llama(scratch / "1.1B", "1.1B"), out)
    peer = theirs(source, out, 128)
    show_speed("1.1B", us, peer)
    detail = f"{us.peak_mb:.0f} against {peer.peak_mb:.0f} MB"
    show("1.1B: peak memory, over llmcompressor's", us.peak_mb / peer.peak_mb, detail, at_most=0.5)
    shutil.rmtree(source)
    shallow = calibrated(generate_llama(scratch / "shallow", "1.1B", layers=4), out)
    detail = f"{us.peak_mb:.0f} against {shallow.peak_mb:.0f} MB"
    show("peak memory with 22 layers, over that with 4", us.peak_mb / shallow.peak_mb, detail, at_most=1.1)


def calibrated(source, out, *flags):
    return ours(source, out, "w4a16", "--calibrate", *flags)


def theirs(source, out, group):
    rows = token_rows(calibration_texts(), Tokens(source), length=ROW_TOKENS, most=CALIBRATION_TOKENS)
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


def coding_chats(modules):
    """Each asks for a function of Python's standard library, by its docstring's first line, and gets its source."""
    for module in modules:
        text = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) and node.end_lineno - node.lineno < 50:
                asked, node.body = ast.get_docstring(node).splitlines()[0], node.body[1:]
                yield [
                    {"role": "user", "content": f"Write `{node.name}` in Python. {asked}"},
                    {"role": "assistant", "content": f"```python\n{ast.unparse(node)}\n```"},
                ]


def own_conversations(name, source, out):
    """No module gives chats to both sides."""
    shown = coding_chats(("inspect", "shutil", "statistics", "base64", "locale", "pydoc", "traceback", "uuid"))
    unseen = coding_chats(("calendar", "fnmatch", "heapq", "mimetypes", "posixpath", "quopri", "tempfile"))
    suite = stored_suite(out.with_name("suite"), [{"messages": chat} for chat in shown])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = [torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)]) for chat in list(unseen)[::2]]
    tokens = sum(row.numel() for row in rows)
    originals = each_log_probabilities(source, rows)

    def kl(*flags):
        calibrated(source, out, *flags)
        pairs = zip(originals, each_log_probabilities(out, rows), strict=True)
        return sum(divergence(original, built) * original.shape[1] for original, built in pairs) / tokens

    package, own = kl(), kl(f"--suite={suite.model_dump_json()}")
    detail = f"{own:.3f} against {package:.3f}, on {tokens} tokens"
    show(f"{name}: KL on own chats, over the package's text's", own / package, detail, at_most=0.8)
