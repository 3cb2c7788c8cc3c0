"""Gateway pods in this process, over a real ledger. A test says which predictors' pods there are."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import uvloop

from slipway.accounts.keys import KeyRequest
from slipway.cluster.labels import ATTEMPT, INSTALLATION, KSERVE_SERVICE, ROLE
from slipway.ledger.accounts import keys
from slipway.ledger.submissions import submission_queries
from slipway.serving.access import TALLY, Tally
from slipway_gateway.pods import Pods
from slipway_gateway.server import running
from slipway_sandbox.home import free_port
from tests.support.ledger import PORTAL, SETTINGS
from tests.support.serving import eventually, serving


def ready_pod(name, url, labels):
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [{"ports": [{"containerPort": httpx.URL(url).port}]}]},
        "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
    }


def answer_well(exchange):
    exchange.reply(200, {"port": exchange.server.server_port}, {TALLY: Tally(7, 3)})


def chat(model, *said, **more):
    roles = ("user", "assistant") * len(said)
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
    return {"model": model, "messages": messages or [{"role": "user", "content": "Hi"}]} | more


class Door(ExitStack):
    """Leaving it stops all that it started."""

    def __init__(self, ledger, settings=SETTINGS):
        super().__init__()
        self.ledger, self.settings, self._pods, self._watchers = ledger, settings, {}, []
        self.http = self.enter_context(httpx.Client(timeout=60))

    def key(self, name="app", owner=PORTAL, **fields):
        return keys.create(self.ledger, owner, KeyRequest(name=name, **fields), self.settings).key

    def gateway(self):
        """The first is the one that `post` uses."""
        pod = self.enter_context(self._gateway(f"http://127.0.0.1:{free_port()}"))
        vars(self).setdefault("first", pod)
        return pod

    def replica(self, submission_id, url):
        service = submission_queries.submission_row(self.ledger, submission_id).service
        labels = {INSTALLATION: self.settings.installation, KSERVE_SERVICE: service.name, ATTEMPT: str(service.attempt)}
        self._change({url: ready_pod(url, url, labels | {ROLE: "predictor"})})
        return url

    def stub(self, submission_id, answer=answer_well):
        return self.replica(submission_id, self.enter_context(serving(answer)))

    def remove(self, url):
        self._change({url: None})

    def post(self, body, key=None, path="/v1/chat/completions", pod=None, **headers):
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.post((pod or self.first).url + path, json=body, headers=headers)

    def _change(self, pods):
        self._pods = {name: pod for name, pod in (self._pods | pods).items() if pod}
        for watcher in self._watchers:
            watcher.update(self._pods.values())

    @contextmanager
    def _gateway(self, url):
        pod, pods, stop = SimpleNamespace(url=url), Pods(self.settings, url), threading.Event()

        async def serve():
            async with running(pods, self.ledger, self.settings, "127.0.0.1", httpx.URL(url).port) as pod.routes:
                await asyncio.to_thread(stop.wait)

        def end():
            stop.set()
            thread.join()
            self.remove(url)

        self._watchers.append(pods)
        self._change({})
        (thread := threading.Thread(target=lambda: uvloop.run(serve()))).start()
        pod.stop = end
        try:
            eventually(lambda: hasattr(pod, "routes") and self.http.get(f"{url}/health").is_success, 30, 0.02)
            self._change({url: ready_pod(url, url, {ROLE: "gateway"})})
            yield pod
        finally:
            end()
