"""Puts the gateway together, and serves until it has drained after a signal."""

import asyncio
import gc
import logging
import operator
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.database import Ledger
from slipway.pod_main import LEAST_DRAIN_S
from slipway_gateway.balancer import Balancer
from slipway_gateway.canaries import Canaries
from slipway_gateway.connections import Server
from slipway_gateway.limits import Limits, Peers
from slipway_gateway.metrics import Metrics
from slipway_gateway.pods import Pods
from slipway_gateway.proxy import Proxy
from slipway_gateway.records import Recorder
from slipway_gateway.routes import Routes
from slipway_gateway.routing_table import RoutingCache
from slipway_gateway.sleep import Demand, SleepController, WaitingRoom
from slipway_gateway.texts import TextKeeper
from slipway_gateway.usage import UsageCounter
from slipway_gateway.votes import Votes

log = logging.getLogger(__name__)

_DRAIN_S = 100  # For requests that are still running. With the last write, it fits in the pod's grace period.
_LAST_WRITE_S = 8


async def serve(pods: Pods, ledger: Ledger, host: str, port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with running(pods, ledger, host, port) as routes:
        gc.freeze()
        log.info("Listening on port %d", port)
        await stopping.wait()
        # Its Service learns of the stop no sooner than it does. Meanwhile each answer moves its caller to another pod.
        routes.is_draining = True
        await asyncio.sleep(LEAST_DRAIN_S)


@asynccontextmanager
async def running(pods: Pods, ledger: Ledger, host: str, port: int) -> AsyncIterator[Routes]:
    """If a background task dies, the block is cancelled and its error raised. A pod without one would look healthy."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=60)
    timeout = aiohttp.ClientTimeout(sock_connect=2, sock_read=900)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as http:
        metrics, limits, demand, balancer = Metrics(), Limits(), Demand(), Balancer(http, pods)
        canaries = Canaries(routing := RoutingCache(ledger, metrics))
        usage = UsageCounter(ledger, limits, metrics, canaries, demand)
        peers = Peers(http, pods, routing, limits, demand)
        recorder, texts = Recorder(ledger, metrics), TextKeeper(ledger, routing, metrics)
        proxy = Proxy(http, balancer, routing, usage, canaries, metrics, WaitingRoom(pods, routing, demand), texts)
        routes = Routes(routing, pods, peers, proxy, Votes(ledger, routing, proxy), metrics, usage, limits, recorder)
        await (runner := web.ServerRunner(server := Server(routes.handle), shutdown_timeout=_DRAIN_S)).setup()
        try:
            async with asyncio.TaskGroup() as group:
                work = (
                    routing.follow(),
                    _follow_cluster(routing, pods),
                    SleepController(ledger, pods, routing, demand).keep_watch(),
                    usage.keep_writing(),
                    recorder.keep_writing(),
                    recorder.keep_logging(),
                    texts.keep_storing(),
                    peers.keep_sharing(),
                    balancer.keep_watch(),
                    server.keep_closing_silent(),
                )
                chores = list(map(group.create_task, work))
                try:
                    await web.TCPSite(runner, host, port, backlog=1024).start()
                    yield routes
                finally:
                    await _drain(runner, server)
                    await proxy.settle()
                    for chore in chores:
                        chore.cancel()
        finally:
            last = usage.write(is_last=True), recorder.write(), recorder.log(), texts.store()
            await asyncio.wait(list(map(asyncio.create_task, last)), timeout=_LAST_WRITE_S)
            ledger.disconnect()  # A thread that waits for the ledger would keep the process alive.


async def _follow_cluster(routing: RoutingCache, pods: Pods) -> None:
    """The ledger says which namespace and installation to follow."""
    while not routing.is_loaded:
        await asyncio.sleep(0.05)
    pods.follow(routing.current.config)
    followed = operator.attrgetter("namespace", "installation", "on_knative")
    while followed(routing.current.config) == followed(pods.config):
        await asyncio.sleep(1)
    message = "Airflow's namespace, installation or deployment mode has changed."
    raise SlipwayError(Code.INTERNAL_ERROR, message, "The gateway will follow that when it has restarted.")


async def _drain(runner: web.ServerRunner, server: Server) -> None:
    """aiohttp alone would wait its timeout twice."""
    cut_off = asyncio.get_running_loop().call_later(_DRAIN_S, server.abort_all)
    await runner.cleanup()
    cut_off.cancel()
