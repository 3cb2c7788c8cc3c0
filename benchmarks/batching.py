"""What the predictor costs in front of a fast engine: a stand-in with a GPU's pace, and the real vLLM."""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.gateway import cluster_with, is_up
from benchmarks.measuring import show
from slipway.chat.formatter import preset
from slipway.ledger.database import Ledger
from slipway.planning.plan import SMALL_BATCH
from slipway.pod_main import raise_file_limit
from slipway.serving.service import QueueLimits
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Policy
from slipway_modeling.tokens import Tokens
from slipway_sandbox import servers
from slipway_sandbox.home import free_port
from slipway_sandbox.installer import install_servers
from tests.support.gateway import Door, chat
from tests.support.ledger import admit, deploy
from tests.support.models import save_model
from tests.support.repos import quantized
from tests.support.server_fixtures import new_database, running_alone
from tests.support.serving import eventually
from tests.support.sharing import predictor_process
from tests.support.stand_ins import predictor_on, url_of, vllm_of

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
QUESTION = "What is there to see in Paris, and which of its museums stay open late on a Friday? " * 5


def spec_of(build, formatter, output_tokens):
    params = GenerationParams(max_input_tokens=512, max_output_tokens=output_tokens, best_of=1, stopping_words=())
    return Spec(service="chat", model_uri=str(build), formatter=formatter, generation_params=params)


def session(**options):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), **options)


async def stream(http, url, body):
    """The seconds to the first event that has text, and the whole answer."""
    started, first_s, said = time.perf_counter(), None, []
    async with http.post(url, json=body | {"stream": True}, raise_for_status=True) as answer:
        while data := await answer.content.readany():
            first_s = first_s or time.perf_counter() - started
            said.append(data)
    return first_s, b"".join(said)


async def crowd(callers, each, call):
    async def caller():
        return [await call() for _ in range(each)]

    return [answer for answers in await asyncio.gather(*(caller() for _ in range(callers))) for answer in answers]


def at_a_gpus_pace(build, scratch):
    """The predictor has a core of its own. The stand-in and the callers share the other."""
    raise_file_limit()
    cores = os.sched_getaffinity(0)
    others, own = sorted(cores)[:2]
    with predictor_on("paced_vllm", spec_of(build, preset("native"), 2048), scratch) as (process, http):
        predictor, engine = psutil.Process(process.pid), vllm_of(process)
        for each, core in ((predictor, own), (engine, others), (psutil.Process(), others)):
            each.cpu_affinity([core])
        try:
            uvloop.run(_paced(str(http.base_url), url_of(engine), predictor, Tokens(build).encode(QUESTION)))
        finally:
            os.sched_setaffinity(0, cores)


def _cpu_s(process):
    """With that of the processes that run its templates."""
    helpers = [each for each in process.children() if "serve" not in each.cmdline()]
    return sum(sum(each.cpu_times()[:2]) for each in (process, *helpers))


async def _paced(url, engine_url, predictor, prompt):
    async with session() as http:

        def ask(tokens):
            return stream(http, url + CHAT, chat("chat", QUESTION, max_tokens=tokens))

        await crowd(256, 1, lambda: ask(8))
        for tokens, each in ((64, 8), (128, 4), (2048, 1)):
            before, started = _cpu_s(predictor), time.perf_counter()
            answers = await crowd(256, each, lambda tokens=tokens: ask(tokens))
            assert all(b'"length"' in said for _, said in answers)
            total = tokens * len(answers)
            detail = f"{total / (time.perf_counter() - started):,.0f} tokens a second"
            used_us = 1e6 * (_cpu_s(predictor) - before) / total
            show(f"CPU for a token at 256 streams of {tokens:,}, µs", used_us, detail, at_most=75)

        bare = {"prompt": prompt, "max_tokens": 2, "n": 1}
        rounds = [((await stream(http, engine_url + COMPLETIONS, bare))[0], (await ask(2))[0]) for _ in range(200)]
        theirs, ours = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
        show("first token, ms after the engine's", ours - theirs, f"{ours:.1f} against {theirs:.1f}", at_most=5)

        await crowd(100, 100, lambda: ask(1))
        warm = predictor.memory_info().rss
        await crowd(100, 1000, lambda: ask(1))
        after = predictor.memory_info().rss
        show("memory after 100,000 more requests, over before", after / warm, f"{after / 1e6:.0f} MB", at_most=1.05)
        await _flood(http, url)


async def _flood(http, url):
    """While the engine and the queue are full, 100 callers try again as soon as they are refused."""
    body = chat("chat", QUESTION, max_tokens=2048)

    async def timed(request):
        started = time.perf_counter()
        async with request as answer:
            return answer.status, time.perf_counter() - started

    async def hold():
        with suppress(aiohttp.ClientResponseError):
            await stream(http, url + CHAT, body)

    held = [asyncio.create_task(hold()) for _ in range(SMALL_BATCH.sequences + QueueLimits().places)]
    probes = [await timed(http.get(f"{url}/health")) for _ in range(100) if not await asyncio.sleep(0.05)]
    refused = asyncio.create_task(crowd(100, 20, lambda: timed(http.post(url + CHAT, json=body))))
    while not refused.done():
        probes.append(await timed(http.get(f"{url}/health")))
    assert {status for status, _ in refused.result()} == {429}
    show("in a flood: the slowest 429, s", max(seconds for _, seconds in refused.result()))
    show("in a flood: the slowest health probe, s", max(seconds for _, seconds in probes), at_most=1)
    for task in held:
        task.cancel()


def against_vllm_serve(scratch):
    """Both are up all along, with the same options, and take turns."""
    if not (program := os.environ.get("SLIPWAY_TEST_VLLM")):
        return print("Set SLIPWAY_TEST_VLLM to compare with `vllm serve`.")
    os.environ["PATH"] += os.pathsep + str(Path(program).parent)
    install_servers()
    build, port, peer_port = quantized(save_model(scratch / "tiny"), scratch / "tiny-build", "none"), *_ports(2)
    (scratch / "tiny.json").write_text(spec_of(build, preset(), 128).model_dump_json())
    with ExitStack() as stack:
        url = new_database(stack.enter_context(running_alone(servers.postgres, scratch / "postgres")))
        (ledger := Ledger(url)).migrate(Policy())
        deploy(ledger, admit(ledger, submission_id="chat"))
        key = Door(ledger).key(requests_per_minute=10**9, tokens_per_minute=10**9)
        process, http = stack.enter_context(predictor_process(scratch / "tiny.json", "--engine=vllm"))
        options = (command := vllm_of(process).cmdline())[command.index("serve") :]
        own = ("--port", "--served-model-name", "--scheduling-policy")
        peer = [program, *(each for each in options if not each.startswith(own)), "--served-model-name=chat"]
        kubeconfig = stack.enter_context(cluster_with([http.base_url.port], scratch))
        env = os.environ | {"SLIPWAY_LEDGER_URL": url, "KUBECONFIG": kubeconfig}
        for command, its_port in (([sys.executable, "-m", "slipway_gateway"], port), (peer, peer_port)):
            started = subprocess.Popen([*command, f"--port={its_port}"], env=env, **_QUIET)
            stack.enter_context(started)
            stack.callback(started.terminate)
            eventually(lambda its_port=its_port: is_up(its_port))
        uvloop.run(_take_turns(peer_port, port, key))
    return None


def _ports(count):
    return [free_port() for _ in range(count)]


async def _take_turns(peer_port, port, key):
    body = {"model": "chat", "prompt": QUESTION[:120], "max_tokens": 128, "ignore_eos": True}
    body |= {"temperature": 1, "top_k": 40, "top_p": 1, "stream_options": {"include_usage": True}}
    async with session(headers={"Authorization": f"Bearer {key}"}) as http:

        async def tokens_per_s(port):
            started = time.perf_counter()
            answers = await crowd(64, 4, lambda: stream(http, f"http://127.0.0.1:{port}{COMPLETIONS}", body))
            assert all(b'"completion_tokens":128' in said.replace(b" ", b"") for _, said in answers)
            return 128 * len(answers) / (time.perf_counter() - started)

        rounds = [(await tokens_per_s(peer_port), await tokens_per_s(port)) for _ in range(4)]
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
    detail = f"{ours:,.0f} tokens a second against {theirs:,.0f}"
    show("64 callers through the gateway, over `vllm serve` alone", ours / theirs, detail, at_least=0.85)
