"""OpenAI's own client, and V1's parameters, against a tiny model on the torch engine."""

import asyncio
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

from slipway.chat.formatter import preset
from slipway.serving.service import QueueLimits
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.http.openai.chat import ChatRequest
from slipway_predictor.http.openai.completions import CompletionRequest
from slipway_predictor.http.openai.responses import ResponsesRequest
from slipway_predictor.http.server import app_for
from tests.support.models import edit_json, save_model
from tests.support.predicting import predictor_with, spec_of
from tests.support.serving import eventually, serving_app
from tests.support.templates import CHATML

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:deprecated")]  # Its completions are.

PARAMS = GenerationParams(best_of=3, max_input_tokens=200, max_output_tokens=40, stopping_words=())
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
CHAT = "/v1/chat/completions"
PREDICT = "/v1/models/default:predict"


class Held(TorchEngine):
    """With the seed 13, it takes steps until it is abandoned."""

    busy = threading.Event()

    async def run(self, job):
        try:
            while job.seed == 13:
                self.busy.set()
                job.new_reply().add(50)
                job.on_step()
                await asyncio.sleep(0.01)
        finally:
            self.busy.clear()
        return await super().run(job)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), dtype=torch.float32)
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    return folder


@pytest.fixture(scope="module")
def http(folder):
    spec, tokens = (
        Spec(
            service="chat", submission_id="chat_v1", model_uri="m", formatter=preset("native"), generation_params=PARAMS
        ),
        Tokens(folder),
    )
    predictor = predictor_with(spec, tokens, Held(folder, PARAMS, torch.device("cpu")), None)
    with (
        serving_app(app_for(predictor, spec, 1, QueueLimits(places=0))) as url,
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
    assert [model.id for model in client.models.list()] == ["chat", "chat_v1", "default"]
    assert client.models.retrieve("chat").abilities["auto_tools"] is False
    assert chat(client, max_tokens=1).model == "chat_v1"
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
        ({"n": 129}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": True, "extra_body": {"best_of": 2}}, "best_of"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(301)), 1)}, "logit_bias"),
        ({"tools": [TOOL]}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [TOOL, TOOL], "tool_choice": "required"}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.name"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"extra_body": {"min_tokens": 41}}, "min_tokens"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "chat_template_kwargs"),
        ({"audio": {"voice": "ash", "format": "wav"}}, "audio"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
        ({"temperature": 3, "stream": True}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop.0"),
        ({"extra_body": {"truncation": "left"}}, "truncation"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "messages.0.content.0",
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
    reply = chat(client, n=1, logprobs=False, user="sam", tools=None, stop=None, store=True).choices[0].message
    assert chat(client, messages=[*MESSAGES, reply.model_dump(), MESSAGES[1]]).usage.prompt_tokens > 40


INNER_KEYS = ["role", "content", "text", "type", "function", "name", "parameters", "schema", "format", "tools", "1"]
WORDS = ["function", "json_schema", "required", "allowed_tools", "tool", "assistant", "reasoning"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER_KEYS), inner),
    max_leaves=4,
)
KINDS = (GenerationParams, ChatRequest, CompletionRequest, ResponsesRequest)
KEYS = st.sampled_from(sorted({name for kind in KINDS for name in kind.model_fields} - {"model", "max_output_tokens"}))


@settings(max_examples=300)
@given(st.dictionaries(KEYS, JSON.filter(lambda value: value != 13), max_size=2))
def test_no_body_gets_a_5xx(http, changes):
    bodies = {
        CHAT: {"model": "chat", "messages": MESSAGES, "max_tokens": 2} | changes,
        "/openai/v1/completions": {"model": "chat", "prompt": "", "max_tokens": 2} | changes,
        "/v1/responses": {"model": "chat", "input": "Hi", "max_output_tokens": 2} | changes,
        PREDICT: {"instances": [{}], "parameters": {"max_output_tokens": 2} | changes},
    }
    for path, body in bodies.items():
        answer = http.post(path, content=json.dumps(body))
        assert answer.status_code in (200, 400), answer.text
        assert "server_error" not in answer.text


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
    for wrong, code in (([5] * 201, "context_length_exceeded"), ([10**30], None), ([-1], None), ([ids] * 129, None)):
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


def typed(client, schema):
    return chat(client, response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})


CHAIN = {f"a{i}": {"allOf": [{"$ref": f"#/$defs/a{i + 1}"}]} for i in range(1300)} | {"a1300": {}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "strng"),
        ({"type": "string", "pattern": "("}, "cannot be used"),
        ({"$ref": "#"}, "cannot be used"),
        ({"$ref": "file:///schema.json"}, "cannot be used"),
        ({"type": "array", "maxItems": 10**9}, "too large to compile"),
        ({"$defs": CHAIN, "$ref": "#/$defs/a0"}, "too large to compile"),
        ({"description": "a" * 70_000}, "65,536 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_is_wrong_or_too_large_gets_400_and_the_next_is_served(client, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        typed(client, schema)
    assert typed(client, {"const": len(cause)}).choices[0].message.content.strip() == str(len(cause))


def test_a_model_whose_template_has_no_tools_can_be_made_to_call_one_and_reads_its_result(client):
    options = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}, "temperature": 0}
    options |= {"messages": MESSAGES[1:], "extra_body": {"truncation": "auto"}}
    asked = chat(client, **options).choices[0].message
    assert (asked.content, asked.tool_calls[0].function.name) == (None, "f")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    after = [MESSAGES[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    assert chat(client, messages=after).choices[0].message.content


def test_a_requests_stop_replaces_the_submissions_only_under_native():
    request = ChatRequest.model_validate({"model": "chat", "messages": MESSAGES, "stop": "b"})
    for formatter, expected in (("native", ("b",)), ("chatml", ("a", "b"))):
        [(_, call)] = request.asks(spec_of(formatter, stopping_words=["a"]))
        assert call.params.stopping_words == expected


def test_each_choice_and_each_scored_prompt_takes_a_place_in_the_queue():
    body = {"model": "chat", "prompt": ["a", "b", "c"], "n": 2, "echo": True, "logprobs": 0}
    for more, places in (({}, 12), ({"max_tokens": 0}, 6), ({"logprobs": None}, 6)):
        assert sum(call.passes for _, call in CompletionRequest.model_validate(body | more).asks(spec_of())) == places


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
    ],
)
def test_what_needs_stored_state_is_refused_by_name(client, options, named):
    with pytest.raises(openai.BadRequestError, match=f"{named}.*stored state"):
        client.responses.create(**{"model": "default", "input": "Hi"} | options)
