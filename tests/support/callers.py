"""Apps that keep calling an endpoint, and an observer of how long pods really live."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE, SUBMISSION, label
from slipway.cluster.mirror import Mirror

_MARK = "You are version "


def marked(version):
    """Fields that make a submission's prompts say which version it is."""
    return {"response_template": f"{_MARK}{version}"}


@contextmanager
def calling(stack, endpoint):
    """One caller keeps its connection alive, and one opens a new one each time. Neither ever retries."""
    calls, stop = SimpleNamespace(lost=[], answered=[[], []]), threading.Event()
    url, headers = stack.client.endpoint(endpoint).url, stack.with_key

    def call(answered, keepalive):
        limits, parameters = httpx.Limits(max_keepalive_connections=keepalive), {"max_output_tokens": 1, "best_of": 1}
        with httpx.Client(limits=limits, headers=headers, timeout=60) as http:
            while not stop.wait(0.1):
                body = {"instances": [{"memory": f"Talk {len(answered)}"}], "parameters": parameters}
                try:
                    answer = http.post(f"{url}/v1/models/default:predict", json=body).raise_for_status()
                    answered.append(answer.json()["predictions"][0]["model_input"].rpartition(_MARK)[2])
                except httpx.HTTPError as error:
                    calls.lost.append(repr(error))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, answered, keepalive) for keepalive, answered in enumerate(calls.answered)]
        try:
            yield calls
        finally:
            stop.set()
    for caller in callers:
        caller.result()


@contextmanager
def timing_pods(cluster):
    """Yields the seconds for which pods were on the node and had not ended, by submission and role."""
    seconds, stop = defaultdict(float), threading.Event()
    pods = Mirror(cluster, cluster.path(Resource.POD), lambda _: None)

    def count():
        last = time.monotonic()
        while not stop.wait(0.05):
            passed, last = time.monotonic() - last, time.monotonic()
            for pod in (pods.objects or {}).values():
                if pod["spec"].get("nodeName") and pod["status"]["phase"] in ("Pending", "Running"):
                    seconds[label(pod, SUBMISSION), label(pod, ROLE)] += passed

    threading.Thread(target=count, daemon=True).start()
    try:
        yield seconds
    finally:
        stop.set()
        pods.close()
