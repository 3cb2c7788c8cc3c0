"""Best of 8 on a CPU, against transformers. Then the front, with vLLM behind it."""

import asyncio
import re
import statistics
import subprocess
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import httpx
import openai
import torch
import transformers

from benchmarks.batching import against_vllm_serve, at_a_gpus_pace
from benchmarks.measuring import show, timed
from slipway.chat.formatter import preset
from slipway.evaluation.conversations import conversations
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.loader import load_model
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.requests import Call
from slipway_sandbox.home import free_port
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.commands import program
from tests.support.divergence import sample_tokens
from tests.support.predicting import spec_of, torch_predictor
from tests.support.repos import quantized
from tests.support.serving import eventually

PARAMS = GenerationParams(max_input_tokens=512, max_output_tokens=64, best_of=8, stopping_words=())


class NeverStopping(Tokens):
    """Both sides generate all 64 tokens, so that dropping finished candidates wins nothing."""

    def __init__(self, folder):
        super().__init__(folder)
        self.end_ids = set()


def measure(scratch):
    source = real_model(CHAT_MODEL)
    build = quantized(source, scratch / "build")
    prompt = sample_tokens(source, rows=1, length=512)
    against_transformers(source, build, prompt, torch.device("cpu"), at_least=3.5)
    serving(build, scratch, source)
    at_a_gpus_pace(build, scratch)
    against_vllm_serve(scratch)


def against_transformers(source, build, prompt, device, at_least=None):
    stock, prompt = load_model(transformers.AutoModelForCausalLM, source, device), prompt.to(device)
    predictor = torch_predictor(build, spec_of(**dict(PARAMS)), device, NeverStopping(build))
    options = {"do_sample": True, "top_k": 40, "num_return_sequences": 8, "min_new_tokens": 64, "max_new_tokens": 64}
    rounds = [
        (
            timed(lambda: stock.generate(prompt, **options).tolist()),
            timed(lambda: asyncio.run(predictor.predict(prompt[0].tolist(), Call(PARAMS)))),
        )
        for _ in range(4)
    ]
    peer, us = map(statistics.median, zip(*rounds[1:], strict=True))
    show("times as fast as transformers' generate", peer / us, f"{us:.2f} s against {peer:.2f} s", at_least=at_least)


def serving(build, scratch, source):
    spec = Spec(service="bench", model_uri=str(build), formatter=preset("native"), generation_params=PARAMS)
    (scratch / "spec.json").write_text(spec.model_dump_json())
    port, started = free_port(), time.perf_counter()
    url = f"http://127.0.0.1:{port}/v1/models/bench"

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(url).is_success

    with subprocess.Popen(
        [program("slipway-predict"), scratch / "spec.json", f"--port={port}"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(is_ready)
            show("time to ready, s", time.perf_counter() - started)
            first_token(f"http://127.0.0.1:{port}/openai/v1", build, source)
            cost_of_a_schema(f"http://127.0.0.1:{port}/v1")
            httpx.post(f"{url}:predict", json={"instances": ["A long story. " * 500]}, timeout=120).raise_for_status()
            show(
                "peak memory, MB",
                int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6,
            )
        finally:
            process.terminate()


def first_token(url, build, source):
    """From OpenAI's client, with a history that must be shortened, against the bare prefill of as many tokens."""
    decoder = TorchEngine(build, PARAMS, torch.device("cpu")).decoder
    create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
    talks, rounds = conversations(PARAMS.max_input_tokens, seed=0), []
    for talk in islice(talks, 10):
        roles = {talk.bot_name: "assistant", talk.user_name: "user"}
        messages = [{"role": roles[turn.sender], "content": turn.message} for turn in talk.chat_history]
        options = {"temperature": 0, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
        options["extra_body"] = {"truncation": "auto"}
        started = time.perf_counter()
        chunks = [(time.perf_counter(), chunk) for chunk in create(model="default", messages=messages, **options)]
        first = next(at for at, chunk in chunks if chunk.choices[0].delta.content)
        prompt = sample_tokens(source, rows=1, length=chunks[-1][1].usage.prompt_tokens)[0]
        with torch.inference_mode():
            rounds.append((first - started, timed(partial(decoder.prefill, prompt, 1, 3))))
    streamed, prefill = map(statistics.median, zip(*rounds[1:], strict=True))
    show(
        "first streamed token, over the prefill",
        streamed / prefill,
        f"{streamed:.2f} s against {prefill:.2f} s",
        at_most=1.2,
    )


def cost_of_a_schema(url):
    """Whole requests, so that compiling counts. Each round has a schema that the predictor has not seen."""
    create = partial(openai.OpenAI(base_url=url, api_key="none").chat.completions.create, model="default")
    messages = [{"role": "user", "content": "Describe ten people, as JSON."}]

    def per_token(**options):
        started = time.perf_counter()
        usage = create(messages=messages, temperature=0, max_tokens=64, **options).usage
        assert usage.completion_tokens == 64
        return (time.perf_counter() - started) / usage.completion_tokens

    def typed(least):
        fields = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["cook", "pilot"]}}
        person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        schema = {"type": "array", "items": person, "minItems": least}
        return {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}

    rounds = [
        (per_token(extra_body={"ignore_eos": True}), per_token(response_format=typed(10 + turn))) for turn in range(8)
    ]
    plain, constrained = map(statistics.median, zip(*rounds[1:], strict=True))
    detail = f"{1000 * constrained:.1f} ms against {1000 * plain:.1f} ms"
    show("a token under a schema, over a plain one", constrained / plain, detail, at_most=1.2)
