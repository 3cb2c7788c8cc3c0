"""What sharing and waking cost, with SmolLM2: memory for adapters, a variant's run, and a start from a node's cache."""

import os
import shutil
import sys
import threading
import time
from http.client import HTTPConnection
from unittest import mock

import boto3
import psutil

from benchmarks.measuring import medians, show, timed, whole_process
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from slipway_sandbox import servers
from tests.support.adapters import save_adapter
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.hub import LocalHub
from tests.support.predicting import spec_of
from tests.support.repos import quantized
from tests.support.server_fixtures import running_alone
from tests.support.serving import serving
from tests.support.sharing import GREEDY, SharedService, predictor_process, stored_adapter
from tests.support.stack import SETTINGS, running_stack

SPEC = spec_of(max_input_tokens=400, max_output_tokens=64, best_of=1)
ENGINE_ALONE = """
import gc, os, pathlib, sys
gc.disable()
import torch
from slipway.submission.generation import GenerationParams
from slipway_predictor.engines.torch_engine import TorchEngine
TorchEngine(pathlib.Path(sys.argv[1]), GenerationParams(), torch.device("cpu"))
os._exit(0)
"""


def measure(scratch):
    build = quantized(real_model(CHAT_MODEL), scratch / "build")
    waking(build, scratch)
    adapters(build, scratch)
    variant(scratch)


def adapters(build, scratch, count=30):
    def megabytes(names):
        """With its children, after each has answered twice."""
        for name in [*names] * 2:
            service.post(name, "/v1/completions", GREEDY | {"max_tokens": 2}).raise_for_status()
        pod = psutil.Process(service.process.pid)
        return sum(each.memory_info().rss for each in (pod, *pod.children(recursive=True))) / 1e6

    save_adapter(scratch / "lora", real_model(CHAT_MODEL), r=16)
    stored = stored_adapter(scratch / "lora", real_model(CHAT_MODEL), scratch / "adapter")
    with SharedService(build, scratch / "specs").running() as service:
        service.add("base", SPEC)
        alone = megabytes(["base"])
        for number in range(count):
            service.add(str(number), SPEC, shutil.copytree(stored, scratch / f"adapter{number}"))
        loaded = megabytes(map(str, range(count)))
    show(
        f"memory with {count} adapters, over none", loaded / alone, f"{loaded:.0f} MB against {alone:.0f}", at_most=1.5
    )


def waking(build, scratch):
    with running_alone(servers.minio, scratch / "minio") as home:
        env = {name: value for name, value in home.exports().items() if name.startswith("AWS_")}
        with mock.patch.dict(os.environ, env):
            (store := S3Store(boto3.client("s3"), "s3://builds/one", Settings())).create_bucket()
            for path in build.iterdir():
                store.write(path.name, path.read_bytes())
            store.write("spec.json", SPEC.model_copy(update={"model_uri": store.uri}).model_dump_json().encode())
        read, cache = [], scratch / "cache"
        cache.mkdir()

        def start():
            started = time.perf_counter()
            with predictor_process(f"{store.uri}spec.json", f"--cache={cache}") as (process, _):
                process.kill()
                return time.perf_counter() - started

        with (
            serving(throttled(home.port("minio"), read)) as url,
            mock.patch.dict(os.environ, env | {"AWS_ENDPOINT_URL": url}),
        ):
            cold, _ = start(), read.clear()
            warm, alone = medians(start, lambda: whole_process(sys.executable, "-c", ENGINE_ALONE, build).seconds)
    show("weights' files that a wake reads from S3", sum(".safetensors" in path for path in read), at_most=0)
    show(
        "a wake, over the engine alone",
        warm / alone,
        f"{warm:.1f} s against {alone:.1f}; cold {cold:.1f}",
        at_most=1.25,
    )


def throttled(port, paths, bytes_per_s=100e6):
    """A proxy for reads, which share one link."""
    link = threading.Lock()

    def answer(exchange):
        paths.append(exchange.path)
        (upstream := HTTPConnection("127.0.0.1", port)).request(
            exchange.command, exchange.path, headers=exchange.headers
        )
        body, headers = (reply := upstream.getresponse()).read(), dict(reply.headers)
        with link:
            time.sleep(len(body) / bytes_per_s)
        exchange.begin(reply.status, 0, headers)
        exchange.wfile.write(body)

    return answer


def variant(scratch):
    with LocalHub() as hub, running_stack(scratch / "sandbox", SETTINGS | {"HF_ENDPOINT": hub.url}) as stack:
        repo = hub.publish(real_model("HuggingFaceTB/SmolLM2-360M-Instruct"))
        first = timed(lambda: stack.deploy(repo, submission_id="first"))
        dedicated = timed(lambda: stack.deploy(repo, submission_id="second", temperature=0.9))
        stack.deploy(repo, placement="shared")
        stack.clear_away(["first", "second"])
        before = [pod["metadata"]["uid"] for pod in stack.pods()]
        [seconds] = medians(lambda: timed(lambda: stack.deploy(repo, placement="shared", temperature=0.8)))
        stages = stack.client.report(stack.client.submissions().submissions[0].submission_id).stages
        print("The last variant's stages:", ", ".join(f"{each.name} {each.seconds:.1f} s" for each in stages))
        assert [pod["metadata"]["uid"] for pod in stack.pods()] == before
        assert stack.sql("SELECT count(*) FROM slipway_pods WHERE role = 'quantizer'") == [(1,)]
    for name, theirs in (("with its build", first), ("whose build exists", dedicated)):
        show(
            f"a variant, over a dedicated one {name}",
            seconds / theirs,
            f"{seconds:.1f} s against {theirs:.1f}",
            at_most=0.333,
        )
