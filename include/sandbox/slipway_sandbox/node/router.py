"""Stands in for kube-proxy and a load balancer: each Service gets a port, whose connections go to its pods.

As in a cluster, a pod is chosen for each connection and not for each request, and without a ready one it is closed.
"""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.mirror import Mirror
from slipway.cluster.state.pods import is_ready
from slipway_sandbox.home import free_port
from slipway_sandbox.node.pod import PodRunner
from slipway_sandbox.stand_ins import LOCAL_PORT

log = logging.getLogger(__name__)


_LAG_S = 2  # Connections still reach a pod for this long after it was told to stop, or became unready.


class Router:
    def __init__(self, cluster: Cluster, pods: Mirror, runners: Mapping[str, PodRunner]) -> None:
        self._cluster, self._pods, self._runners = cluster, pods, runners
        self._services = Mirror(cluster, cluster.path(Resource.SERVICE), lambda _: None)
        self._listeners: dict[str, asyncio.Server] = {}
        self._ports: dict[str, int] = {}
        """By name, so that a Service that is made again has the same address, as its DNS name would."""
        self._last_ready: dict[str, float] = {}
        threading.Thread(target=asyncio.run, args=[self._run()], daemon=True).start()

    def unused_port(self) -> int:
        """Also avoids those that are promised to a pod or a Service, and that nothing listens on yet."""
        promised = [*map(_port_of, self._by_name().values()), *(each.port for each in list(self._runners.values()))]
        return free_port({*self._ports.values(), *filter(None, promised)})

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            now, wanted = time.monotonic(), self._by_name()
            self._last_ready = {
                uid: now if is_ready(pod) else self._last_ready.get(uid, -_LAG_S)
                for uid, pod in (self._pods.objects or {}).items()
            }
            for name in self._listeners.keys() - wanted.keys():
                self._listeners.pop(name).close()
            for name, service in wanted.items():
                try:
                    await self._listen(name, service)
                    if _port_of(service) != self._ports[name]:
                        await asyncio.to_thread(self._publish, name, service)
                except (ClusterError, OSError) as error:
                    log.info("Exposing %s: %s", name, error)
                    await asyncio.sleep(0.5)

    def _by_name(self) -> dict[str, Object]:
        return {each["metadata"]["name"]: each for each in (self._services.objects or {}).values()}

    async def _listen(self, name: str, service: Object) -> None:
        if name not in self._listeners:
            port = self._ports.setdefault(name, _port_of(service) or self.unused_port())
            try:
                self._listeners[name] = await asyncio.start_server(partial(self._forward, name), "127.0.0.1", port)
            except OSError:
                self._ports[name] = self.unused_port()
                raise

    def _publish(self, name: str, service: Object) -> None:
        port, path = self._ports[name], self._cluster.path(Resource.SERVICE, name)
        if service["spec"]["type"] == "LoadBalancer":
            ingress = [{"ip": "127.0.0.1", "ports": [{"port": port, "protocol": "TCP"}]}]
            self._cluster.call("PATCH", f"{path}/status", {"status": {"loadBalancer": {"ingress": ingress}}})
        else:
            self._cluster.call("PATCH", path, {"metadata": {"annotations": {LOCAL_PORT: str(port)}}})

    def _backends(self, name: str) -> list[int]:
        spec, now = self._by_name().get(name, {}).get("spec", {}), time.monotonic()
        if not spec.get("selector"):
            return []
        return [
            runner.port
            for uid, pod in (self._pods.objects or {}).items()
            if spec["selector"].items() <= pod["metadata"].get("labels", {}).items()
            and (is_ready(pod) or now - self._last_ready.get(uid, -_LAG_S) < _LAG_S)
            and (runner := self._runners.get(uid))
            and runner.port
            and pod["spec"]["containers"][0]["ports"][0]["containerPort"] == spec["ports"][0]["targetPort"]
        ]

    async def _forward(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            if backends := self._backends(name):
                pod_reader, pod_writer = await asyncio.open_connection("127.0.0.1", random.choice(backends))
                await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


def _port_of(service: Object) -> int | None:
    if ingress := service["status"]["loadBalancer"].get("ingress"):
        return int(ingress[0]["ports"][0]["port"])
    return int(service["metadata"].get("annotations", {}).get(LOCAL_PORT, 0)) or None


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
