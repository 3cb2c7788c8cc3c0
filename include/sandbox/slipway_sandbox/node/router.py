"""Stands in for kube-proxy and a load balancer: each such Service gets a port, whose connections go to its pods.

As in a cluster, a pod is chosen for each connection and not for each request, and without a ready one it is closed.
"""

import asyncio
import logging
import random
import threading
from contextlib import closing, suppress
from functools import partial

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.state.status import is_ready
from slipway_sandbox.home import free_port
from slipway_sandbox.kserve import DECLARED_PORT, port_of
from slipway_sandbox.mirror import Mirror

log = logging.getLogger(__name__)


class Router:
    def __init__(self, cluster: Cluster, pods: Mirror) -> None:
        self._cluster, self._pods = cluster, pods
        self._services = Mirror(cluster, cluster.path(Resource.SERVICE), threading.Event())
        self._listeners: dict[str, asyncio.Server] = {}
        self._ports: dict[str, int] = {}
        """By name, so that a Service that is made again has the same address, as its DNS name would."""
        threading.Thread(target=asyncio.run, args=[self._run()], daemon=True).start()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            wanted = self._balanced()
            for name in self._listeners.keys() - wanted.keys():
                self._listeners.pop(name).close()
            for name, service in wanted.items():
                try:
                    await self._expose(name, service)
                except (ClusterError, OSError) as error:
                    log.info("Exposing %s: %s", name, error)
                    await asyncio.sleep(1)

    def _balanced(self) -> dict[str, Object]:
        services = (self._services.objects or {}).values()
        return {each["metadata"]["name"]: each for each in services if each["spec"]["type"] == "LoadBalancer"}

    async def _expose(self, name: str, service: Object) -> None:
        ingress = service["status"]["loadBalancer"].get("ingress")
        if name not in self._listeners:
            port = self._ports.pop(name, None) or (ingress[0]["ports"][0]["port"] if ingress else free_port())
            try:
                self._listeners[name] = await asyncio.start_server(partial(self._forward, name), "127.0.0.1", port)
            except OSError:
                self._ports[name] = free_port()
                raise
            self._ports[name] = port
        ports = [{"port": self._ports[name], "protocol": "TCP"}]
        if not ingress or ingress[0]["ports"] != ports:
            status = {"status": {"loadBalancer": {"ingress": [{"ip": "127.0.0.1", "ports": ports}]}}}
            path = self._cluster.path(Resource.SERVICE, name, "status")
            await asyncio.to_thread(self._cluster.call, "PATCH", path, status)

    def _backends(self, name: str) -> list[int]:
        spec = self._balanced().get(name, {}).get("spec", {})
        if not spec.get("selector"):
            return []
        return [
            port_of(pod)
            for pod in (self._pods.objects or {}).values()
            if spec["selector"].items() <= pod["metadata"].get("labels", {}).items()
            and is_ready(pod)
            and pod["metadata"].get("annotations", {}).get(DECLARED_PORT, "8080") == str(spec["ports"][0]["targetPort"])
        ]

    async def _forward(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            if backends := self._backends(name):
                pod_reader, pod_writer = await asyncio.open_connection("127.0.0.1", random.choice(backends))
                await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
