"""The gateway's own program beside nginx, each on one core, in front of the same stub. And simulated canaries."""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import httpx
import psutil
import uvloop

from benchmarks.measuring import show
from slipway.cluster.labels import ATTEMPT, INSTALLATION, KSERVE_SERVICE, ROLE
from slipway.ledger.database import Ledger
from slipway.pod_main import raise_file_limit
from slipway.submission.model import Policy
from slipway_sandbox import servers
from slipway_sandbox.home import free_port
from slipway_sandbox.installer import install, install_servers
from tests.support.canaries import Model, Traffic, simulate
from tests.support.gateway import Door, as_gateway, chat, ready_pod, request_head
from tests.support.ledger import admit, deploy
from tests.support.server_fixtures import new_database, running_alone
from tests.support.serving import eventually, serving

# Without workers it stays the user that it is, but as root it would look the user `nobody` up.
NGINX = """user root root; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off;
  upstream stub {{ server 127.0.0.1:{}; server 127.0.0.1:{}; keepalive 600; }}
  server {{
    listen 127.0.0.1:{} backlog=1024;
    location / {{ proxy_pass http://stub; proxy_http_version 1.1; proxy_set_header Connection "";
                  proxy_buffering off; }}
  }}
}}"""
_AS_CONTAINERD = "prlimit", "--nofile=1024:"
PATH, QUESTION = "/v1/chat/completions", "What is there to see in Paris? " * 30


def measure(scratch):
    install_servers()
    raise_file_limit()
    others, own = sorted(os.sched_getaffinity(0))[:2]
    *replicas, nginx_port, port = (free_port() for _ in range(4))
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {others})
        url = new_database(stack.enter_context(running_alone(servers.postgres, scratch / "postgres")))
        (ledger := Ledger(url)).migrate(Policy())
        deploy(ledger, admit(ledger, submission_id="chat"))
        key = Door(ledger).key(requests_per_minute=10**9, tokens_per_minute=10**9)
        stack.enter_context(process(others, sys.executable, Path(__file__).parent / "peers/stub_model.py", *replicas))
        (scratch / "var/tmp/nginx").mkdir(parents=True)  # Where this build keeps bodies.
        (scratch / "nginx.conf").write_text(NGINX.format(*replicas, nginx_port))
        nginx = (install(["nginx"], "nginx") / "nginx", "-p", scratch, "-c", "nginx.conf", "-e", "stderr")
        env = {
            "SLIPWAY_LEDGER_URL": as_gateway(ledger).engine.url.render_as_string(hide_password=False),
            "KUBECONFIG": stack.enter_context(cluster_with(replicas, scratch)),
        }
        gateway = *_AS_CONTAINERD, sys.executable, "-m", "slipway_gateway", "--port", port
        access_log = stack.enter_context((scratch / "gateway.log").open("w"))
        proxies = {
            nginx_port: stack.enter_context(process(own, *nginx)),
            port: stack.enter_context(process(own, *gateway, env=env, log=access_log)),
        }
        eventually(lambda: is_up(port))
        uvloop.run(compare(replicas[0], proxies, key))
    canaries()


@contextmanager
def process(core, *command, env=None, log=None):
    pinned = ["taskset", "-c", str(core), *map(str, command)]
    with subprocess.Popen(pinned, env=os.environ | (env or {}), stderr=log) as started:
        try:
            yield psutil.Process(started.pid)
        finally:
            started.terminate()


@contextmanager
def cluster_with(ports, scratch):
    """A kubeconfig for an API that lists the stub's ports as pods, and never has news."""
    labels = {INSTALLATION: "slipway", KSERVE_SERVICE: "chat", ATTEMPT: "1", ROLE: "predictor"}
    pods, over = [ready_pod(str(port), f"http://127.0.0.1:{port}", labels) for port in ports], threading.Event()
    for pod in pods:
        pod["metadata"]["uid"] = pod["metadata"]["name"]

    def answer(exchange):
        if "watch=" in exchange.path:
            over.wait()
        exchange.reply(200, {"items": pods if "/pods" in exchange.path else [], "metadata": {"resourceVersion": "1"}})

    with serving(answer) as url:
        named = {"name": "stub"}
        config = {"current-context": "stub", "clusters": [named | {"cluster": {"server": url}}]}
        (scratch / "kubeconfig").write_text(
            json.dumps(config | {"contexts": [named | {"context": {"cluster": "stub"}}]})
        )
        try:
            yield str(scratch / "kubeconfig")
        finally:
            over.set()


def is_up(port):
    with suppress(httpx.HTTPError):
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success


async def compare(direct, proxies, key):
    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as http:

        async def call(port, *said, **more):
            """The seconds to its first byte and to its last, and the body."""
            started = time.perf_counter()
            async with http.post(f"http://127.0.0.1:{port}{PATH}", json=chat("chat", *said, **more)) as answer:
                first, first_s = await answer.content.readany(), time.perf_counter() - started
                return first_s, (body := first + await answer.read()) and time.perf_counter() - started, body

        nginx, gateway = proxies

        async def added_ms(count):
            """By the gateway, and by nginx."""
            ports = direct, nginx, gateway
            rounds = [[(await call(port, f"{n} {QUESTION}"))[0] for port in ports] for n in range(count)]
            alone, theirs, ours = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
            return ours - alone, theirs - alone

        ours, theirs = await added_ms(3000)
        show("added to the median first byte, ms", ours, f"{ours / theirs:.1f} times nginx's {theirs:.2f}", at_most=2)

        used, lasted = {}, {}
        for port, proxy in proxies.items():
            before = sum(proxy.cpu_times()[:2])
            streams = await asyncio.gather(*(call(port, str(n), stream=True, max_tokens=200) for n in range(500)))
            assert {body.count(b"data: ") for _, _, body in streams} == {200}
            lasted[port] = max(seconds for _, seconds, _ in streams)
            used[port] = (sum(proxy.cpu_times()[:2]) - before) / lasted[port]
        detail = f"{used[gateway] / used[nginx]:.1f} times nginx's; {lasted[gateway]:.1f} s against {lasted[nginx]:.1f}"
        show("500 streams of 20 events a second, share of a core", used[gateway], detail, at_most=1)

        async def crowd(port, count):
            async def caller(first):
                for n in range(first, count, 20):
                    await call(port, f"{n} {QUESTION}", user=str(n))

            before = sum(proxies[port].cpu_times()[:2])
            await asyncio.gather(*map(caller, range(20)))
            return 1000 * (sum(proxies[port].cpu_times()[:2]) - before) / count, proxies[port].memory_info().rss / 1e6

        (theirs, _), (_, warm), (ours, after) = (
            await crowd(nginx, 10_000),
            await crowd(gateway, 10_000),
            await crowd(gateway, 100_000),
        )
        show("memory after 100,000 more requests, over before", after / warm, f"{after:.0f} MB", at_most=1.05)
        show("CPU for each request, ms", ours, f"{ours / theirs:.1f} times nginx's {theirs:.3f}")

        async def stays(n):
            turns = [
                json.loads((await call(gateway, *[f"Talk {n}"] * length))[2])["replica"] for length in (1, 3, 5, 7)
            ]
            return turns[1:].count(turns[0]) / 3

        shares = [
            share for first in range(0, 1000, 8) for share in await asyncio.gather(*map(stays, range(first, first + 8)))
        ]
        show("later turns that reach their first one's replica", statistics.fmean(shares), "8 at once", at_least=0.9)
        await amid_a_crowd(gateway, proxies[gateway], key, added_ms)


def canaries(count=500):
    def share(model, traffic, *states):
        with ProcessPoolExecutor() as pool:
            ends = list(pool.map(partial(simulate, model, traffic=traffic), range(count), chunksize=10))
        return 100 * sum(state in states for state, _ in ends) / count, statistics.median(lost for _, lost in ends)

    traffics = {"steady": Traffic(), "with incidents": Traffic(strains=(1, 1, 30, 2))}
    for name, traffic in traffics.items():
        rolled_back, _ = share(Model(), traffic, "worse", "inconclusive")
        show(f"equal candidates rolled back, {name}, %", rolled_back, at_most=5)
        for fault, model in (("fail", Model(fails_on=0.1)), ("hang", Model(hangs_on=0.1))):
            promoted, lost = share(model, traffic, "promoted")
            detail = f"a median of {lost:.0f} of its conversations had lost a request"
            show(f"those that {fault} on a tenth promoted, {name}, %", promoted, detail, at_most=1)


async def amid_a_crowd(port, gateway, key, added_ms):
    """5,000 connections that send nothing, and 2,000 bodies of 1 MiB whose last byte is held back."""

    async def connect(sent=b""):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        with suppress(ConnectionError):
            writer.write(sent)
            await writer.drain()

    for whose, authorization in (("no key", "none"), ("the caller's own key", key)):
        writers, body = [], request_head(authorization, 2**20) + b" " * (2**20 - 1)
        for sent in (b"",) * 25 + (body,) * 10:
            await asyncio.gather(*(connect(sent) for _ in range(200)))
        await asyncio.sleep(0.5)
        ours, _ = await added_ms(500)
        status = Path(f"/proc/{gateway.pid}/status").read_text()
        peak_mb = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
        show(f"amid a crowd with {whose}: added, ms", ours, f"{gateway.num_fds():,} files open", at_most=2)
        show(f"amid a crowd with {whose}: peak memory, MiB", peak_mb, at_most=2048)
        for writer in writers:
            writer.transport.abort()
