"""The predictor's own program on its defaults, in front of an engine with a GPU's pace."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import aiohttp
import httpx
import pytest

from slipway.chat.formatter import preset
from slipway.planning.plan import SMALL_BATCH
from slipway.pod_main import raise_file_limit
from slipway.serving.access import CALLER
from slipway.serving.service import QueueLimits
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from tests.support.serving import eventually
from tests.support.stand_ins import predictor_on, url_of, vllm_of

pytestmark = [pytest.mark.models, pytest.mark.extended]

PATH, ASKED = "/v1/completions", {"model": "chat", "prompt": "Hello there", "max_tokens": 4, "best_of": 1}


@pytest.fixture(scope="module")
def served(tiny_build, tmp_path_factory):
    raise_file_limit()
    params = GenerationParams(best_of=2, stopping_words=())
    spec = Spec(service="chat", model_uri=str(tiny_build), formatter=preset(), generation_params=params)
    with predictor_on("paced_vllm", spec, tmp_path_factory.mktemp("paced")) as (process, http):
        url = f"{url_of(vllm_of(process))}/health"
        yield SimpleNamespace(http=http, engine=lambda **query: httpx.get(url, params=query).json())


def while_held(served, count, look):
    """Sends streams to an engine that has stopped. `look` gets the statuses so far, and then the engine goes on."""
    statuses = Counter()

    async def send_all():
        async with aiohttp.ClientSession(str(served.http.base_url), connector=aiohttp.TCPConnector(limit=0)) as http:

            async def send():
                async with http.post(PATH, json=ASKED | {"stream": True}) as answer:
                    assert (await answer.text()).endswith("[DONE]\n\n") == answer.ok
                    statuses[answer.status] += 1

            sent = asyncio.gather(*(send() for _ in range(count)))
            try:
                await asyncio.to_thread(look, statuses)
            finally:
                served.engine(hold=0)
                await sent

    served.engine(hold=1)
    asyncio.run(send_all())
    return statuses


def test_128_streams_are_in_the_engine_at_once_and_none_is_refused(served):
    assert while_held(served, 128, lambda _: eventually(lambda: served.engine()["running"] == 128, 30)) == {200: 128}


def test_a_flood_is_refused_before_anything_has_ended_and_the_probe_answers(served):
    room = SMALL_BATCH.sequences + QueueLimits().places

    def look(statuses):
        eventually(lambda: statuses[429] >= 100 and served.engine()["running"] == SMALL_BATCH.sequences, 30)
        assert (statuses[200], served.http.get("/health").status_code) == (0, 200)

    assert set(while_held(served, room + 100, look)) == {200, 429}


def test_requests_share_connections_to_the_engine(served):
    served.http.post(PATH, json=ASKED).raise_for_status()
    before = served.engine()
    for stream in (True, False) * 5:
        served.http.post(PATH, json=ASKED | {"stream": stream}).raise_for_status()
    after = served.engine()
    assert [after[name] - before[name] for name in ("requests", "connections")] == [10, 0]


@pytest.mark.parametrize(("more", "asked_of_vllm"), [({}, None), ({"logprobs": 0}, 0), ({"best_of": 2}, 0)])
def test_log_probabilities_are_asked_for_only_to_rank_or_to_show(served, more, asked_of_vllm):
    served.http.post(PATH, json=ASKED | more).raise_for_status()
    assert served.engine()["last"]["logprobs"] == asked_of_vllm


def test_another_key_goes_ahead_of_a_backlog_inside_the_engine(served):
    def look(_):
        backlog = eventually(lambda: (seen := served.engine())["running"] == 50 and seen, 30)["last"]["priority"]
        with pytest.raises(httpx.ReadTimeout):
            served.http.post(PATH, json=ASKED | {"seed": 7}, headers={CALLER: "other"}, timeout=2)
        newcomer = served.engine()["last"]
        assert (newcomer["seed"], newcomer["priority"] < backlog) == (7, True)

    while_held(served, 50, look)
