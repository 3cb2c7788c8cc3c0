import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from pydantic import ValidationError

from slipway.chat.formatter import preset
from slipway.chat.protocol import Abilities, Prediction, PredictRequest
from slipway.core.errors import Code, Failure, SlipwayError
from slipway.serving.service import QueueLimits
from slipway.storage.builds import fetch_build
from slipway.storage.formats import Spec
from slipway.storage.store import FolderStore
from slipway.submission.generation import GenerationParams
from slipway_predictor.http.server import app_for
from tests.support.serving import eventually, serving_app
from tests.support.stand_ins import predictor_on, vllm_of

pytestmark = pytest.mark.models

PREDICT = "/v1/models/chat:predict"
NOTHING = Abilities(auto_tools=False, forced_tools=False, typed_output=False, continuation=False)
ONE = {"instances": ["hello"]}


def spec_for(uri="m", **params):
    return Spec(
        service="chat",
        aliases=("old",),
        model_uri=str(uri),
        formatter=preset(),
        generation_params=GenerationParams(**params),
    )


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def http(gate):
    async def predict(instance, _call):
        if instance == "fail":
            raise RuntimeError("no memory")
        assert instance != "wait" or await asyncio.to_thread(gate.wait, 60)
        counts = {"input_tokens": 1, "output_tokens": 1, "finish_reason": "stop"}
        return Prediction(model_output="hi", model_input="", reward_input=None, candidates=(), **counts)

    app = app_for(SimpleNamespace(predict=predict, abilities=NOTHING), spec_for(), 1, QueueLimits(places=1))
    with serving_app(app) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client
        gate.set()


def test_it_speaks_kserve_v1_under_each_of_its_names(http):
    assert http.get("/v1/models").json()["models"] == ["chat", "old"]
    assert http.get("/v1/models/old").json().items() >= {"name": "old", "ready": True, "id": "old"}.items()
    assert http.get("/health").status_code == 200
    answer = http.post("/v1/models/old:predict", json={"instances": ["a", {"memory": None, "bot_name": "B"}]})
    assert [each["model_output"] for each in answer.json()["predictions"]] == ["hi", "hi"]
    assert 'slipway_requests_total{status="200"} 1.0' in http.get("/metrics").text


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/models/other:predict", b"{}", 404, "other"),
        (PREDICT, b"{", 400, "Invalid JSON"),
        (PREDICT, b'{"instances": []}', 400, "at least 1"),
        (PREDICT, b'{"instances": [{"chat_history": [{"sender": "a"}]}]}', 400, "chat_history.0.message"),
        (PREDICT, b'{"instances": [{"history": []}]}', 400, "instances.0.history"),
        (PREDICT, b" " * (2**20 + 1), 413, "1,048,576"),
        (PREDICT, b'{"instances": ["fail"]}', 500, "no memory"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_cause(http, path, body, status, cause):
    answer = http.post(path, content=body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]


def test_a_full_queue_answers_429_while_health_answers(http, gate):
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(http.post, PREDICT, json={"instances": ["wait"]}) for _ in range(2)]
        eventually(lambda: "slipway_requests_open 2.0" in http.get("/metrics").text)
        assert http.post(PREDICT, json=ONE).status_code == 429
        assert http.get("/v1/models/chat").status_code == 200
        gate.set()
        assert [each.result().status_code for each in waiting] == [200, 200]


def test_the_queue_counts_instances_and_a_body_is_not_parsed_until_it_has_a_place(http, gate):
    assert http.post(PREDICT, json={"instances": ["a"] * 16}).status_code == 200  # When nothing else is open.
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(http.post, PREDICT, json={"instances": ["wait"]})]
        eventually(lambda: "slipway_requests_open 1.0" in http.get("/metrics").text)
        assert "fewer instances" in http.post(PREDICT, json={"instances": ["a", "b"]}).json()["error"]
        waiting.append(pool.submit(http.post, PREDICT, json=ONE))
        eventually(lambda: "slipway_requests_open 2.0" in http.get("/metrics").text)
        assert http.post(PREDICT, content=b"{").status_code == 429
        gate.set()
        assert [each.result().status_code for each in waiting] == [200, 200]


def test_a_damaged_download_is_fetched_again_and_a_damaged_build_is_the_platforms_fault(tiny_build, tmp_path):
    class Flaky(FolderStore):
        damages = 1

        def download(self, name, target):
            super().download(name, target)
            if name.endswith(".safetensors") and self.damages:
                self.damages -= 1
                target.write_bytes(target.read_bytes()[:-1] + b"!")

    store, [shard] = Flaky(tiny_build), tiny_build.glob("*.safetensors")
    fetch_build(store, tmp_path / "once")
    assert (tmp_path / "once" / shard.name).read_bytes() == shard.read_bytes()
    store.damages = 99
    with pytest.raises(SlipwayError, match="SHA-256") as raised:
        fetch_build(store, tmp_path / "always")
    assert raised.value.code is Code.STORAGE_UNAVAILABLE


def on_faulty_vllm(build, tmp_path, **params):
    return predictor_on("faulty_vllm", spec_for(build, **params), tmp_path, "--gpus=2")


@pytest.mark.extended
def test_an_error_inside_vllms_stream_keeps_its_owner_and_sigterm_drains_and_stops_it(tiny_build, tmp_path):
    with on_faulty_vllm(tiny_build, tmp_path, best_of=3) as (process, http):
        child = vllm_of(process)
        assert {"--tensor-parallel-size=2", "--max-model-len=1088", "--host=127.0.0.1"} <= set(child.cmdline())
        assert (child.environ()["USE_HUB_KERNELS"], child.environ()["VLLM_NO_USAGE_STATS"]) == ("0", "1")
        for status in (400, 500):
            answer = http.post(PREDICT, json=ONE | {"parameters": {"seed": status}})
            assert (answer.status_code, "Not like that." in answer.text) == (status, True)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(http.post, PREDICT, json=ONE | {"parameters": {"presence_penalty": 1}})
            eventually(lambda: answer.done() or "slipway_requests_open 1.0" in http.get("/metrics").text, every_s=0.02)
            process.send_signal(signal.SIGTERM)
            assert len(answer.result().json()["predictions"][0]["candidates"]) == 3
        assert process.wait(60) == 0
        assert not child.is_running()


@pytest.mark.parametrize(
    "body",
    [
        b'{"instances": [' + b"1," * 500_000 + b"1]}",
        b'{"instances": [{"chat_history": [' + b"{}," * 340_000 + b"{}]}]}",
        json.dumps({"instances": [dict.fromkeys(map(str, range(80_000)), 0)]}).encode(),
    ],
    ids=["items", "turns", "keys"],
)
def test_a_body_with_very_many_mistakes_makes_only_a_few_errors(http, body):
    assert http.post(PREDICT, content=body).status_code == 400
    with pytest.raises(ValidationError) as raised:
        PredictRequest.model_validate_json(body)
    assert raised.value.error_count() <= 4


def test_a_client_that_leaves_halfway_is_counted_and_is_no_crash(http):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(f"POST {PREDICT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode())
    eventually(lambda: 'slipway_requests_total{status="499"} 1.0' in http.get("/metrics").text, 20)


def test_when_vllm_dies_so_does_the_predictor_with_the_cause_in_its_log(tiny_build, tmp_path):
    with on_faulty_vllm(tiny_build, tmp_path, temperature=0) as (process, _):
        vllm_of(process).send_signal(signal.SIGUSR1)
        failure = Failure.from_log(process.stderr.read())
        assert (process.wait(60), failure.code) == (1, Code.MODEL_CRASHED)
        assert failure.message.startswith("vLLM exited with code 1. RuntimeError: the cause\n")
