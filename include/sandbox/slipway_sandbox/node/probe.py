"""A container's readiness probe."""

import threading
import time

import httpx

from slipway.cluster.api import Object
from slipway_sandbox.node.container import Container

_HTTP = httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))
_FIRST_PERIOD_S = 0.25  # Until it first passes, so that small models deploy quickly.


class Probe:
    """As in the kubelet, a late answer is a failure, and `failureThreshold` of them in a row make a pod unready."""

    def __init__(self, spec: Object | None, container: Container, port: int | None) -> None:
        self.passes = spec is None
        if spec:
            url = f"http://127.0.0.1:{port}{spec['httpGet']['path']}"
            threading.Thread(target=self._repeat, args=(spec, container, url), daemon=True).start()

    def _repeat(self, spec: Object, container: Container, url: str) -> None:
        failures, period_s = 0, _FIRST_PERIOD_S
        while not container.ended:
            began = time.monotonic()
            if _answers(url, spec["timeoutSeconds"]):
                self.passes, failures, period_s = True, 0, spec["periodSeconds"]
            elif (failures := failures + 1) >= spec["failureThreshold"]:
                self.passes = False
            time.sleep(max(0, began + period_s - time.monotonic()))


def _answers(url: str, timeout_s: float) -> bool:
    try:
        return not _HTTP.get(url, timeout=timeout_s).is_error
    except httpx.TransportError:
        return False
