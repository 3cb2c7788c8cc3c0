"""Gateway pods in this process, over a real ledger. A test says which predictors' pods there are."""

import asyncio
import secrets
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import uvloop
from sqlalchemy import text

from slipway.accounts.keys import KeyRequest
from slipway.cluster.api import Resource
from slipway.cluster.labels import ATTEMPT, INSTALLATION, KSERVE_SERVICE, ROLE, is_stopped, label
from slipway.ledger import gateway_role
from slipway.ledger.accounts import keys
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import publish_config
from slipway.ledger.submissions import submission_queries
from slipway.serving.access import TALLY, Tally
from slipway_gateway.pods import Pods
from slipway_gateway.server import running
from slipway_sandbox.home import free_port
from tests.support.ledger import PORTAL, SETTINGS
from tests.support.serving import eventually, serving

_PASSWORD = secrets.token_hex(8)


def ready_pod(name, url, labels):
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [{"ports": [{"containerPort": httpx.URL(url).port}]}]},
        "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
    }


def _pod_of(service, url, placed_at, start_s):
    pod = ready_pod(name := service["metadata"]["name"], url, service["metadata"]["labels"] | {KSERVE_SERVICE: name})
    pod["metadata"]["uid"], pod["spec"]["nodeName"] = f"{name} {placed_at}", placed_at and "node"
    is_so = {"PodScheduled": bool(placed_at), "Ready": bool(placed_at) and time.monotonic() > placed_at + start_s}
    pod["status"]["conditions"] = [{"type": kind, "status": str(value)} for kind, value in is_so.items()]
    return pod


def as_gateway(ledger):
    gateway_role.provide(ledger, _PASSWORD)
    return Ledger(ledger.engine.url.set(username=gateway_role.role_name(ledger), password=_PASSWORD))


def answer_well(exchange):
    exchange.reply(200, {"port": exchange.server.server_port}, {TALLY: Tally(7, 3)})


def chat(model, *said, **more):
    roles = ("user", "assistant") * len(said)
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
    return {"model": model, "messages": messages or [{"role": "user", "content": "Hi"}]} | more


def request_head(key, length, *more):
    lines = "POST /v1/chat/completions HTTP/1.1", "Host: x", f"Authorization: Bearer {key}", f"Content-Length: {length}"
    return "\r\n".join([*lines, *more, "", ""]).encode()


class GivenPods(Pods):
    """It follows what the test says, in place of an API server."""

    def __init__(self, door, name):
        super().__init__(None, name)
        self._door = door

    def follow(self, config):
        self.config, self.cluster = config, self._door.cluster
        self._door._watchers.append(self)
        self._door._change({})


class Door(ExitStack):
    """Leaving it stops all that it started."""

    def __init__(self, ledger, settings=SETTINGS, cluster=None):
        super().__init__()
        self.cluster, self._changing = cluster, threading.Lock()
        self.ledger, self.settings, self._pods, self._watchers = ledger, settings, {}, []
        publish_config(ledger, settings)
        self.http = self.enter_context(httpx.Client(timeout=60))

    def key(self, name="app", owner=PORTAL, **fields):
        return keys.create(self.ledger, owner, KeyRequest(name=name, **fields), self.settings).key

    def connect(self, sent=b""):
        """A bare socket to the first pod."""
        made = self.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(self.first.url).port), 20))
        made.sendall(sent)
        return made

    def gateway(self):
        """The first is the one that `post` uses."""
        pod = self.enter_context(self._gateway(f"http://127.0.0.1:{free_port()}"))
        vars(self).setdefault("first", pod)
        return pod

    def replica(self, submission_id, url):
        service = submission_queries.submission_row(self.ledger, submission_id).service
        labels = {INSTALLATION: self.settings.installation, KSERVE_SERVICE: service.name, ATTEMPT: str(service.attempt)}
        self._change({(url, submission_id): ready_pod(url, url, labels | {ROLE: "predictor"})})
        return url

    def stub(self, submission_id, answer=answer_well):
        return self.replica(submission_id, self.enter_context(serving(answer)))

    def run_kserve(self, url, room, start_s=0.2):
        """Has the cluster's services followed on a node with `room` for that many. Every pod answers at `url`."""

        def follow():
            placed = {}
            while not stop.wait(0.02):
                services = self.cluster.find(Resource.INFERENCE_SERVICE, {})
                awake = {each["metadata"]["name"]: each for each in services if not is_stopped(each)}
                self._change({name: None for name in placed.keys() | pending if name not in awake})
                placed = {name: at for name, at in placed.items() if name in awake}
                for name, service in awake.items():
                    if name not in placed and len(placed) < self.room:
                        placed[name] = time.monotonic()
                        self.starts.append(name)
                    pending.add(name)
                    self._change({name: _pod_of(service, url, placed.get(name), start_s)})
                for watcher in self._watchers:
                    watcher.update_services(services)

        stop, pending, self.starts, self.room = threading.Event(), set(), [], room
        (thread := threading.Thread(target=follow)).start()
        self.callback(thread.join)
        self.callback(stop.set)

    @contextmanager
    def rerouted(self, submission_id, url):
        """For the block, that address is the submission's only replica."""
        before, service = self._pods, submission_queries.submission_row(self.ledger, submission_id).service_name
        self._change({name: None for name, pod in before.items() if label(pod, KSERVE_SERVICE) == service})
        try:
            yield self.replica(submission_id, url)
        finally:
            self._change({(url, submission_id): None} | before)

    def count(self, table):
        with self.ledger.reading() as db:
            return db.scalar(text(f"SELECT count(*) FROM {table}"))

    def remove(self, url):
        self._change({url: None})

    def post(self, body, key=None, path="/v1/chat/completions", pod=None, **headers):
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.post((pod or self.first).url + path, json=body, headers=headers)

    def _change(self, pods):
        with self._changing:
            self._pods = {name: pod for name, pod in (self._pods | pods).items() if pod}
            for watcher in self._watchers:
                watcher.update(self._pods.values())

    @contextmanager
    def _gateway(self, url):
        pod, pods, stop = SimpleNamespace(url=url), GivenPods(self, url), threading.Event()

        ledger = as_gateway(self.ledger)  # A pod ends its connections when it stops.

        async def serve():
            async with running(pods, ledger, "127.0.0.1", httpx.URL(url).port) as pod.routes:
                while not stop.is_set():
                    await asyncio.sleep(0.02)

        def run():
            try:
                uvloop.run(serve())
            except Exception as error:
                pod.error = error

        def end():
            stop.set()
            thread.join()
            ledger.engine.dispose()
            self.remove(url)

        (thread := threading.Thread(target=run)).start()
        pod.stop = end
        try:
            eventually(lambda: hasattr(pod, "routes") and self.http.get(f"{url}/health").is_success, 30, 0.02)
            self._change({url: ready_pod(url, url, {ROLE: "gateway"})})
            yield pod
        finally:
            end()
        assert not hasattr(pod, "error"), pod.error
