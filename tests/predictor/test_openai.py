"""OpenAI's own client, and V1's parameters, against a tiny model on the torch engine."""

import json
import socket
import threading
from functools import partial

import httpx
import openai
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from slipway.chat.presets import preset
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.http.server import app_for
from slipway_predictor.predictor import Predictor
from tests.support.models import edit_json, save_model
from tests.support.serving import eventually, serving_app
from tests.support.templates import CHATML

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:deprecated")]  # Its completions are.

PARAMS = GenerationParams(best_of=3, max_input_tokens=200, max_output_tokens=24, stopping_words=())
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
CHAT = "/openai/v1/chat/completions"
PREDICT = "/v1/models/default:predict"


class Held(TorchEngine):
    """With the seed 13, it takes steps until it is abandoned."""

    busy = threading.Event()

    def run(self, job):
        try:
            while job.seed == 13:
                self.busy.set()
                job.new_reply().add(50)
                job.on_step()
                threading.Event().wait(0.01)
        finally:
            self.busy.clear()
        return super().run(job)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), dtype=torch.float32)
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    return folder


@pytest.fixture(scope="module")
def http(folder):
    spec, tokens = (
        Spec(service="chat", model_uri="m", formatter=preset("native"), generation_params=PARAMS),
        Tokens(folder),
    )
    predictor = Predictor(spec, tokens, Held(folder, PARAMS, torch.device("cpu")), None)
    with (
        serving_app(app_for(predictor, spec, at_once=1, queue=0)) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(
        base_url=f"{http.base_url}/openai/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def chat(client, **options):
    return client.chat.completions.create(**{"model": "default", "messages": MESSAGES} | options)


def test_it_lists_its_names(client):
    assert [model.id for model in client.models.list()] == ["chat", "default"]
    assert client.models.retrieve("chat").owned_by == "slipway"
    with pytest.raises(openai.NotFoundError) as raised:
        chat(client, model="gpt")
    assert raised.value.code == "model_not_found"


def test_a_greedy_chat_is_what_transformers_generates_from_the_template(client, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=6)[
        0, prompt.shape[1] :
    ]
    answer = chat(client, temperature=0, max_completion_tokens=6)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        tokenizer.decode(ids),
        "length",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt.shape[1], 6)


@settings(max_examples=15)
@given(text=st.text(max_size=20), start=st.integers(0, 20), length=st.integers(0, 5))
def test_at_temperature_0_a_stream_equals_the_whole_reply(client, text, start, length):
    options = {"temperature": 0, "messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}
    options["stop"] = chat(client, **options).choices[0].message.content[start : start + length] or None
    whole = chat(client, **options)
    *chunks, last, usage = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (last.choices[0].finish_reason, usage.usage) == (whole.choices[0].finish_reason, whole.usage)
    assert whole.choices[0].finish_reason == "stop" or not options["stop"]


def test_a_seed_repeats_a_reply_and_the_best_of_several_streams_whole(client):
    replies = [chat(client, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]
    assert [chunk.choices[0].delta.content for chunk in chat(client, seed=1, stream=True)] == ["", replies[0], None]
    assert len(list(chat(client, seed=1, stream=True, extra_body={"best_of": 1}))) > 4


def test_a_completion_is_of_the_prompt_as_it_is_within_the_submissions_limits(client, http):
    options = {"model": "chat", "prompt": "<|im_start|>The storm", "temperature": 0, "max_tokens": 9999}
    whole = client.completions.create(**options)
    [same] = http.post(PREDICT, json={"instances": [options["prompt"]], "parameters": {"temperature": 0}}).json()[
        "predictions"
    ]
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (same["model_output"], same["output_tokens"])
    assert same["output_tokens"] <= PARAMS.max_output_tokens
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none")  # Its own type has no chunk without a reason.
    assert (
        "".join(chunk.choices[0].text for chunk in lenient.completions.create(stream=True, **options))
        == same["model_output"]
    )


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
        ({"temperature": 3, "stream": True}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop.0"),
        ({"extra_body": {"truncation": "left"}}, "truncation"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "messages.0.content",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_refused_by_name(client, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, **options)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    assert param in raised.value.message


def test_values_that_mean_nothing_are_accepted_and_so_is_a_reply_sent_back(client):
    reply = chat(client, n=1, logprobs=False, user="sam", tools=None, stop=None).choices[0].message
    assert chat(client, messages=[*MESSAGES, reply.model_dump(), MESSAGES[1]]).usage.prompt_tokens > 40


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
    max_leaves=4,
)
KEYS = st.sampled_from(
    [
        *GenerationParams.model_fields,
        "messages",
        "prompt",
        "stop",
        "seed",
        "stream_options",
        "max_tokens",
        "n",
        "truncation",
    ]
)


@given(st.dictionaries(KEYS, JSON.filter(lambda value: value != 13), max_size=2))
def test_no_body_gets_a_5xx(http, changes):
    bodies = {
        CHAT: {"model": "chat", "messages": MESSAGES, "max_tokens": 2} | changes,
        "/openai/v1/completions": {"model": "chat", "prompt": "", "max_tokens": 2} | changes,
        PREDICT: {"instances": [{}], "parameters": {"max_output_tokens": 2} | changes},
    }
    for path, body in bodies.items():
        answer = http.post(path, content=json.dumps(body))
        assert answer.status_code in (200, 400), answer.text


@pytest.mark.parametrize("stream", [True, False])
def test_overload_gets_429_and_a_client_that_hangs_up_frees_the_engine(client, http, stream):
    body = json.dumps({"model": "chat", "messages": MESSAGES, "seed": 13, "best_of": 1, "stream": stream})
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert Held.busy.wait(30)
        with pytest.raises(openai.RateLimitError) as raised:
            chat(client, stream=stream)
        assert raised.value.response.headers["Retry-After"] == "1"
    eventually(lambda: not Held.busy.is_set(), 30, 0.01)
    assert chat(client).choices


def test_v1_honours_parameters_and_names_what_it_lowered_or_ignored(http):
    parameters = {"temperature": 0, "max_output_tokens": 999, "best_of": 2, "top_kk": 1}
    first, second = (http.post(PREDICT, json={"instances": [{}], "parameters": parameters}).json() for _ in range(2))
    assert first == second
    assert len(first["predictions"][0]["candidates"]) == 1
    assert ("top_k?" in first["warnings"][0], "max_output_tokens" in first["warnings"][1]) == (True, True)
    wrong = http.post(PREDICT, json={"instances": [{}], "parameters": {"top_p": 2}})
    assert (wrong.status_code, wrong.json()["error"].startswith("parameters.top_p")) == (400, True)


def test_metrics_count_requests_tokens_and_times(client, http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}

    before, usage, after = read(), chat(client).usage, read()
    grown = {
        name[0].removeprefix("slipway_"): value - before.get(name, 0)
        for name, value in after.items()
        if name[1:] in ((), ("200",))
    }
    assert (grown["input_tokens_total"], grown["output_tokens_total"]) == (usage.prompt_tokens, usage.completion_tokens)
    assert grown["requests_total"] == grown["time_to_first_token_seconds_count"] == grown["request_seconds_count"] == 1
    assert 0 < grown["time_to_first_token_seconds_sum"] < grown["request_seconds_sum"]
    assert after["slipway_requests_queued",] == 0


LONG = "What is this? " + "The storm has come. " * 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", [LONG, LONG * 100], ids=["long", "too long to count"])
def test_openais_routes_refuse_what_does_not_fit_unless_they_may_shorten_it(client, stream, text):
    messages = [{"role": "user", "content": text}]
    for ask in (
        partial(chat, client, messages=messages),
        partial(client.completions.create, model="chat", prompt=text),
    ):
        with pytest.raises(openai.BadRequestError, match="200 tokens") as raised:
            ask(stream=stream)
        assert raised.value.code == "context_length_exceeded"
        assert 190 < ask(max_tokens=1, extra_body={"truncation": "auto"}).usage.prompt_tokens <= 200


def test_a_prompt_may_be_token_ids_up_to_the_very_limit(client, folder):
    create = partial(client.completions.create, model="chat", temperature=0, max_tokens=4)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode("The storm")
    assert create(prompt=ids).choices == create(prompt=[ids]).choices == create(prompt="The storm").choices
    assert create(prompt=[5] * 200).usage.prompt_tokens == 200
    for wrong, code in (([5] * 201, "context_length_exceeded"), ([10**30], None), ([-1], None), ([ids, ids], None)):
        with pytest.raises(openai.BadRequestError) as raised:
            create(prompt=wrong)
        assert raised.value.code == code


def test_a_v1_conversation_is_shortened_and_says_so(http):
    short, long = ({"chat_history": [{"sender": "user", "message": text}]} for text in ("Hello", LONG))
    answer = http.post(PREDICT, json={"instances": [short, long]}).json()
    assert [each["shortened"] for each in answer["predictions"]] == [False, True]
    assert [warning[:43] for warning in answer["warnings"]] == ["instances.1: The conversation was shortened"]
    last = http.post(PREDICT.replace(":predict", ":stream"), json={"instances": [long]}).text.rpartition(
        'data: {"prediction'
    )[2]
    assert '"warnings":["The conversation was shortened' in last
