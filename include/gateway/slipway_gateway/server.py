"""Puts the gateway together, and serves until it has drained after a signal."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from slipway.cluster.api import Cluster
from slipway.ledger.database import Ledger
from slipway.pod_main import LEAST_DRAIN_S
from slipway.settings import Settings
from slipway_gateway.counting import Counting
from slipway_gateway.demand import Demand
from slipway_gateway.forwarding import Forwarding
from slipway_gateway.holding import Holding
from slipway_gateway.limits import Limits
from slipway_gateway.metrics import Metrics
from slipway_gateway.peers import Peers
from slipway_gateway.pods import Pods
from slipway_gateway.routes import Routes
from slipway_gateway.tables import Tables
from slipway_gateway.voting import Voting
from slipway_gateway.waking import Waking

log = logging.getLogger(__name__)

_DRAIN_S = 100  # For requests that are still running. It fits in the pod's grace period.
_KEEP_ALIVE_S = 620  # Longer than proxies keep an idle connection, so that it is never closed under a request.


async def serve(cluster: Cluster, ledger: Ledger, settings: Settings, pod_name: str, host: str, port: int) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with running(cluster, Pods.follow(cluster, settings, pod_name), ledger, settings, host, port) as routes:
        gc.freeze()
        log.info("Listening on port %d", port)
        await stopping.wait()
        # Its Service learns of the stop no sooner than it does. Meanwhile each answer moves its caller to another pod.
        routes.is_draining = True
        await asyncio.sleep(LEAST_DRAIN_S)


@asynccontextmanager
async def running(
    cluster: Cluster, pods: Pods, ledger: Ledger, settings: Settings, host: str, port: int
) -> AsyncIterator[Routes]:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=60)
    timeout = aiohttp.ClientTimeout(sock_connect=2, sock_read=900)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as http:
        metrics, limits, demand = Metrics(), Limits(), Demand()
        tables, counting = Tables(ledger, metrics), Counting(ledger, limits, metrics)
        peers = Peers(http, pods, tables, limits, demand)
        waking = Waking(cluster, ledger, pods, tables, demand, settings)
        forwarding = Forwarding(http, pods, tables, counting, metrics, Holding(pods, tables, demand, settings))
        routes = Routes(tables, pods, peers, forwarding, Voting(ledger, tables, forwarding), metrics, settings)
        # aiohttp's own log quotes malformed requests, which may hold a key.
        (silent := logging.Logger("silent")).disabled = True
        server = web.Server(
            routes.handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            auto_decompress=False,
            keepalive_timeout=_KEEP_ALIVE_S,
        )
        await (runner := web.ServerRunner(server, shutdown_timeout=_DRAIN_S)).setup()
        work = tables.follow(), counting.keep_writing(), peers.keep_sharing(), waking.keep_watch()
        chores = list(map(asyncio.create_task, work))
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
            yield routes
        finally:
            await runner.cleanup()
            await forwarding.settle()
            for chore in chores:
                chore.cancel()
            await counting.write(is_last=True)
