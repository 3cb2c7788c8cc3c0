"""The quantizer against llmcompressor, `cp`, and a bare download."""

import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import boto3
import httpx
import torch
import transformers

from benchmarks.llama import SHAPES, generate_llama
from benchmarks.measuring import WORK, afresh, medians, show, timed, whole_process
from slipway_sandbox import processes, servers
from slipway_sandbox.home import Home
from slipway_sandbox.installer import install_servers
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.commands import program
from tests.support.divergence import divergence, log_probabilities, sample_tokens
from tests.support.hub import LocalHub
from tests.support.models import save_model

TARGETS = {"w8a16": 4, "w8a8": 4, "fp8": 2.5, "w4a16": 2.5}
PEER = WORK / "llmcompressor"
LINK_BYTES_PER_S = 100e6


def measure(scratch):
    install_peer()
    source, out = generate_llama(scratch / "1.1B", "1.1B"), scratch / "out"
    speed(source, out)
    streaming(source, scratch)
    memory(source, out, scratch)
    accuracy(out)


def install_peer():
    if not (PEER / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
        pins = [f"torch=={torch.__version__.partition('+')[0]}", "llmcompressor==0.15.0"]
        subprocess.run([PEER / "bin/python", "-m", "pip", "install", "--quiet", *pins], check=True)
        (PEER / "installed").touch()


def ours(source, out, profile, *flags, device="cpu"):
    return afresh(out, program("slipway-quantize"), source, out, "--profile", profile, "--device", device, *flags)


def theirs(source, out, profile, group, device="cpu"):
    script = Path(__file__).parent / "peers/llmcompressor_run.py"
    return afresh(out, PEER / "bin/python", script, source, out, profile, group if profile == "w4a16" else 0, device)


def speed(source, out):
    copy = partial(afresh, out, "cp", "-r", "--reflink=never", source, out)
    for profile, target in TARGETS.items():
        us, peer, cp = medians(partial(ours, source, out, profile), partial(theirs, source, out, profile, 128), copy)
        detail = f"{us.seconds:.1f} s, {us.peak_mb:.0f} MB; peer {peer.seconds:.1f} s, {peer.peak_mb:.0f} MB"
        detail += f"; cp {cp.seconds:.1f} s"
        show(f"{profile}: times as fast as llmcompressor", peer.seconds / us.seconds, detail, at_least=target)


def memory(middle, out, scratch):
    usages, gigabytes = {}, {}
    for size in SHAPES:
        source = middle if size == "1.1B" else generate_llama(scratch / size, size)
        gigabytes[size] = sum(path.stat().st_size for path in source.iterdir()) / 1e9
        usages[size] = usage = ours(source, out, "w8a16")
        show(
            f"{size}: peak memory, MB", usage.peak_mb, f"{gigabytes[size]:.1f} GB in {usage.seconds:.1f} s", at_most=600
        )
        if source is not middle:
            shutil.rmtree(source)
    drift = max(abs(usage.peak_mb / usages["1.1B"].peak_mb - 1) for usage in usages.values())
    show("largest difference from 1.1B's peak, %", 100 * drift, at_most=10)
    for small, large in pairwise(SHAPES):
        further = gigabytes[large] - gigabytes[small]
        seconds, _, cpu_s = ((more - less) / further for more, less in zip(usages[large], usages[small], strict=True))
        show(f"seconds for each further GB, {small} to {large}", seconds, f"{cpu_s:.2f} s of its own CPU time")


def streaming(source, scratch):
    install_servers()
    home = Home(scratch / "minio")
    home.path.mkdir()
    processes.start(home, minio := servers.minio(home))
    try:
        processes.await_ready(home, minio)
        env = {name: value for name, value in home.exports().items() if name.startswith("AWS_")}
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1")
        session.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"]).create_bucket(Bucket="bench")
        with LocalHub() as hub:
            repos = [hub.publish(each, bytes_per_s=LINK_BYTES_PER_S) for each in (save_model(scratch / "tiny"), source)]
            alone = download_alone(hub, repos[1])
            repos[1].resolves.clear()
            start_up, whole = (
                whole_process(
                    program("slipway-quantize"),
                    repo.name,
                    f"s3://bench/{repo.name}",
                    env=env | {"HF_ENDPOINT": hub.url},
                )
                for repo in repos
            )
    finally:
        processes.stop(home, "minio")
    detail = f"{whole.seconds:.1f} s less {start_up.seconds:.1f} s to start, against {alone:.1f} s"
    show("Hub to MinIO, over the download alone", (whole.seconds - start_up.seconds) / alone, detail, at_most=1.15)
    show("Hub to MinIO: most resolves of one file", max(repos[1].resolves.values()), at_most=3)
    show("Hub to MinIO: peak memory, MB", whole.peak_mb, at_most=600)


def download_alone(hub, repo):
    [weights] = repo.folder.glob("*.safetensors")
    httpx.get(f"{hub.url}/api/models/{repo.name}/tree/main", timeout=120)  # Has the Hub hash the file beforehand.

    def download():
        url = f"{hub.url}/{repo.name}/resolve/main/{weights.name}"
        with httpx.stream("GET", url, follow_redirects=True) as answer:
            assert sum(map(len, answer.iter_bytes())) == weights.stat().st_size

    return timed(download)


def accuracy(out):
    source = real_model(CHAT_MODEL)
    tokenizer, prose = transformers.AutoTokenizer.from_pretrained(source), sorted(topics.values(), key=len)[-6:]
    rows = tokenizer(prose, truncation=True, max_length=256, return_tensors="pt").input_ids
    tokens = torch.cat([sample_tokens(source, rows=6), rows])
    original = log_probabilities(source, tokens)
    for profile in TARGETS:
        ours(source, out, profile)
        us = divergence(original, log_probabilities(out, tokens))
        theirs(source, out, profile, 64)
        peer = divergence(original, log_probabilities(out, tokens))
        show(f"{profile}: KL divergence, over llmcompressor's", us / peer, f"{us:.4f} against {peer:.4f}", at_most=1.05)
