"""The worst bodies under the size limit, against a real predictor and Airflow's API server."""

import json
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import urlopen

import httpx

from benchmarks.measuring import show, timed
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import token_of
from slipway.serving.access import TOKEN
from slipway_sandbox import processes
from tests.support.crowd import admin_http
from tests.support.hub import LocalHub
from tests.support.models import save_model
from tests.support.stack import SETTINGS, running_stack

CONVERSATIONS = {
    "500,000 wrong turns": '{"chat_history": [' + "1," * 500_000 + "1]}",
    "340,000 empty turns": '{"chat_history": [' + "{}," * 340_000 + "{}]}",
    "37,000 good turns and a wrong one": '{"chat_history": [' + '{"sender":"","message":""},' * 37_000 + "1]}",
    "80,000 unknown keys": json.dumps(dict.fromkeys(map(str, range(80_000)), 0)),
    "500,000 levels": '{"memory": ' + "[" * 500_000 + "]" * 500_000 + "}",
}
FILES = {
    "JSON of 120,000 items": "[" + "1," * 120_000 + "1]",
    "a long comment": '{"a": 1, //' + "x" * 250_000 + "\n}",
    "JSON5 at its limit": '{"a": [' + "1," * 250 + "], //" + "x" * 3500 + "\n}",
    "YAML of 60,000 items": "a:\n" + "- 1\n" * 60_000,
    "one long YAML text": "a: " + "x " * 125_000,
}


def measure(scratch):
    with LocalHub() as hub, running_stack(scratch / "sandbox", SETTINGS | {"HF_ENDPOINT": hub.url}) as stack:
        report = stack.deploy(hub.publish(save_model(scratch / "tiny")))
        on_the_node = processes.family(stack.home, "node")
        [predictor] = [each for each in on_the_node if "slipway_predictor" in " ".join(each.cmdline())]
        bodies = {name: '{"instances": [' + body + "]}" for name, body in CONVERSATIONS.items()}
        bodies["500,000 wrong instances"] = '{"instances": [' + "1," * 500_000 + "1]}"
        with httpx.Client(base_url=report.service.url, headers=stack.with_key) as http:
            worst("predictor", predictor, http, f"/v1/models/{report.service.name}:predict", bodies)
            chats = {
                name: body.replace('{"chat_history"', '{"model": "default", "messages"')
                for name, body in CONVERSATIONS.items()
            }
            chats["34,000 good messages and a wrong one"] = (
                '{"model": "default", "messages": [' + '{"role":"user","content":""},' * 34_000 + "1]}"
            )
            worst("OpenAI route", predictor, http, "/openai/v1/chat/completions", chats)
        crowd(predictor, report.service.name, token_of(Ledger(stack.home.database_url("slipway")), report.service.name))
        server, api = processes.find(stack.home, "api-server"), f"/slipway/api/submissions/{report.submission_id}"
        with admin_http(stack) as http:
            worst("chat route", server, http, f"{api}/chat", CONVERSATIONS)
            worst("resubmit route", server, http, f"{api}/resubmit", CONVERSATIONS)
            worst("validate route", server, http, "/slipway/api/validate", CONVERSATIONS | FILES)


def crowd(predictor, name, token, callers=200, seconds=20):
    """Callers that never wait, each with a valid request. The probe goes straight to the pod, as a kubelet's does."""
    [port] = [each.laddr.port for each in predictor.net_connections() if each.status == "LISTEN"]
    history = [{"sender": "user", "message": "Hi"}] * 10_000
    body, until = json.dumps({"instances": [{"chat_history": history}]}).encode(), time.time() + seconds

    def call(_):
        statuses, connection = Counter(), HTTPConnection("127.0.0.1", port, timeout=120)
        while time.time() < until:
            connection.request("POST", f"/v1/models/{name}:predict", body, {TOKEN: token})
            (answer := connection.getresponse()).read()
            statuses[answer.status] += 1
        return statuses

    with ProcessPoolExecutor(1) as kubelet, ThreadPoolExecutor(callers) as pool:
        slowest = kubelet.submit(slowest_probe_s, f"http://127.0.0.1:{port}/health", until)
        statuses = sum(pool.map(call, range(callers)), Counter())
    assert statuses.keys() == {200, 429}, statuses
    detail = f"{statuses[200]} answered, {statuses[429]} refused in {seconds} s"
    show(f"slowest health probe amid {callers} callers, s", slowest.result(), detail, at_most=1)


def slowest_probe_s(url, until):
    times = []
    while time.time() < until:
        times.append(timed(lambda: urlopen(url).close()))
        time.sleep(0.2)
    return max(times)


def worst(name, process, http, path, bodies):
    seconds, megabytes = {}, {}
    for kind, body in bodies.items():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
        before = peak_mb(process)
        seconds[kind] = statistics.median(refusal_s(http, path, body) for _ in range(5))
        megabytes[kind] = peak_mb(process) - before
    slowest, largest = max(seconds, key=seconds.get), max(megabytes, key=megabytes.get)
    show(f"{name}: slowest refusal, s", seconds[slowest], slowest, at_most=0.2)
    show(f"{name}: most further memory, MB", megabytes[largest], largest, at_most=100)


def refusal_s(http, path, body):
    started = time.perf_counter()
    answer = http.post(path, content=body, headers={"Content-Type": "application/json"})
    seconds = time.perf_counter() - started
    assert answer.is_client_error or answer.json()["ok"] is False, answer.text
    return seconds


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000
