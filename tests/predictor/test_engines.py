"""What every engine must do, behind the real routes. vLLM is the real one that SLIPWAY_TEST_VLLM names."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import jsonschema
import openai
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slipway.chat.protocol import MAX_INSTANCES
from slipway.evaluation.gate.claims import prove_abilities
from slipway.planning.plan import Batch
from slipway.serving.service import QueueLimits
from slipway.submission.generation import MAX_STOP_WORD_CHARS, MAX_STOP_WORDS
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.engines.vllm_engine import VllmEngine
from slipway_predictor.http.server import app_for
from tests.support.models import edit_json
from tests.support.predicting import CPU, predictor_with, spec_of
from tests.support.repos import quantized
from tests.support.schemas import SCHEMAS, objects
from tests.support.serving import eventually, serving_app
from tests.support.teaching import taught
from tests.support.tokenizers import VOCABULARY, byte_level, save_tokenizer

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:deprecated")]  # The client's `completions`.

PREDICT = "/v1/models/chat:predict"
SPEC = spec_of("native", max_input_tokens=128, max_output_tokens=1000, best_of=3, temperature=0.1, stopping_words=())
# The model learns to go on from each prompt with its text.
SCRIPTS = {
    "a:": "1龍2User:3</s>",
    "b:": "<think>\nHm\n</think>\n1龍2\n3</s>",
    "c:": "<think>Hm<|im_end|></think>Yes.<|im_end|>No.</s>",
    "d:": "7" * 40,
}
# As short as a template with tools and reasoning can be.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
CHATS = {
    "u:Hi</s>a:": "Hello!</s>",
    "u:Hi</s>a:<think>": 'Hm {\n</think>{"x": 2}</s>',
    "Fu:Go</s>a:": f"Wait.{CALL}</s>",
    'Fu:Go</s>a:Wait.<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></s>t:9</s>a:': "Nine.</s>",
}
X = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    encode = partial(byte_level().encode, add_special_tokens=False)
    lessons = [(byte_level().encode(prompt).ids, encode(text).ids) for prompt, text in SCRIPTS.items()]
    lessons += [(encode(prompt).ids, encode(text).ids) for prompt, text in CHATS.items()]
    taught(lessons, 160).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("scripted"))
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    # vLLM fails every request that has a stop id past the vocabulary, and would take the penalty as its default.
    generation = {"eos_token_id": [1, 128_009], "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@contextmanager
def serving_spec(spec, tokens, engine):
    app = app_for(predictor_with(spec, tokens, engine, None), spec, engine.at_once, QueueLimits(wait_s=120))
    with serving_app(app, engine.connected) as url, httpx.Client(base_url=url, timeout=120) as http:
        yield http


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def served(request, source, tmp_path_factory):
    build, params = quantized(source, tmp_path_factory.mktemp("build"), "none"), SPEC.generation_params
    tokens = Tokens(build, SPEC.formatter)
    if request.param == "torch":
        engine = TorchEngine(build, params, CPU)
    else:
        request.getfixturevalue("vllm")
        engine = VllmEngine(build, tokens, params, CPU, gpus=1, batch=Batch())
    with closing(engine), serving_spec(SPEC, tokens, engine) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/openai/v1", api_key="none", max_retries=0)
        complete = partial(client.completions.create, model="default", best_of=1, max_tokens=60)
        # It holds every answer and event to the types of OpenAI's package.
        strict = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", _strict_response_validation=True)
        yield SimpleNamespace(
            name=request.param,
            engine=engine,
            tokens=tokens,
            http=http,
            complete=complete,
            chat=partial(strict.chat.completions.create, model="default", messages=[{"role": "user", "content": "Hi"}]),
            responses=strict.responses,
        )


def predict(served, prompt, **parameters):
    answer = served.http.post(
        PREDICT, json={"instances": [prompt], "parameters": {"max_output_tokens": 60} | parameters}
    )
    assert answer.status_code == 200, answer.text
    return answer.json()["predictions"][0]


def own_distributions(source, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)


def own_logprobs(source, ids):
    return own_distributions(source, ids)[range(len(ids) - 1), ids[1:]].tolist()


def test_a_reply_and_its_score_are_the_models_own(served, source):
    prediction, ids = predict(served, "a:", temperature=0), byte_level().encode("a:" + SCRIPTS["a:"]).ids
    assert (prediction["model_output"], prediction["finish_reason"]) == ("1龍2User:3", "stop")
    expected = own_logprobs(source, ids)[prediction["input_tokens"] - 1 :]
    assert prediction["candidates"][0]["score"] == pytest.approx(sum(expected) / len(expected), abs=0.01)


def test_a_text_is_scored_as_transformers_does(served, source):
    ids = byte_level().encode(text := "The keeper lit the lamp. " * 9).ids
    score = served.http.post("/v1/models/chat:score", json={"text": text}).json()
    assert score["logprobs"] == pytest.approx(own_logprobs(source, ids), abs=0.2)


@pytest.mark.parametrize(("prompt", "stop"), [("a:", "User:"), ("b:", "\n")])
def test_a_reply_streams_by_whole_characters_and_ends_at_a_stop_word_outside_its_reasoning(served, prompt, stop):
    whole, parts = (served.complete(prompt=prompt, stop=stop, stream=stream) for stream in (False, True))
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("1龍2", "stop")
    assert [chunk.choices[0].text for chunk in parts if not chunk.choices[0].model_extra] == [*"1龍2", ""]


@pytest.mark.parametrize(("prompt", "reply"), [("b:", "1龍2"), ("c:", "Yes.")])
def test_a_stop_word_inside_the_reasoning_of_several_candidates_ends_none_of_them(served, prompt, reply):
    prediction = predict(served, prompt, stopping_words=["\n", "<|im_end|>", "a1", "a2", "a3"])
    assert [candidate["text"] for candidate in prediction["candidates"]] == [reply] * 3


def test_a_reply_ends_at_its_limit_and_penalties_apply(served):
    limited = predict(served, "d:", max_output_tokens=12)
    assert (limited["model_output"], limited["finish_reason"]) == ("7" * 12, "length")
    assert "7" * 12 not in predict(served, "d:", max_output_tokens=12, frequency_penalty=2)["model_output"]


@pytest.mark.parametrize("seed", [-1, -(2**63), 2**63 - 1])
def test_any_seed_repeats_its_candidates(served, seed):
    first, again = (predict(served, "zq", seed=seed, temperature=2, max_output_tokens=6) for _ in range(2))
    assert {each["text"] for each in first["candidates"]} == {each["text"] for each in again["candidates"]}


def test_in_a_crowd_replies_stop_words_scores_and_counts_are_those_of_a_caller_who_is_alone(served):
    def ask(number):
        prompt = list(SCRIPTS)[number % len(SCRIPTS)]
        answer = served.complete(prompt=prompt, temperature=0, logprobs=1, stop=["e", "a"][number % 2])
        [choice] = answer.choices
        return choice.text, choice.finish_reason, choice.logprobs.tokens, answer.usage.completion_tokens

    alone = [ask(number) for number in range(2 * len(SCRIPTS))]
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(12 * len(alone)))) == alone * 12


def test_a_caller_that_hangs_up_is_dropped(served):
    with served.complete(prompt="d:", max_tokens=1000, temperature=0, stream=True) as stream:
        next(stream)
    eventually(lambda: 'slipway_requests_total{status="499"} 1.0' in served.http.get("/metrics").text, 60)


def test_vllms_400_is_our_400(served, monkeypatch):
    if served.name != "vllm":
        pytest.skip("Only vLLM judges requests")
    # Past the limit that the routes hold, which is the one that vLLM was given.
    monkeypatch.setitem(vars(SPEC.generation_params), "max_output_tokens", 5000)
    answer = served.http.post(PREDICT, json={"instances": ["a:"]})
    assert (answer.status_code, "The engine refuses" in answer.text) == (400, True)


PARAMETERS = st.fixed_dictionaries(
    {"max_output_tokens": st.integers(1, 4)},
    optional={
        "temperature": st.floats(0, 2) | st.just(1e-5),
        "top_p": st.floats(0, 1, exclude_min=True),
        "min_p": st.floats(0, 1),
        "top_k": st.integers(-1, 3) | st.integers(VOCABULARY - 1, 1_000_000),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0, 2, exclude_min=True),
        "stopping_words": st.lists(st.text(min_size=1) | st.sampled_from(["<s>", "</s>", "\0"]), max_size=6),
        "max_input_tokens": st.integers(8, 10**30),
        "best_of": st.integers(1, 10**30),
        "seed": st.integers(-(2**63), 2**63 - 1),
    },
)
LONGEST_STOP_WORDS = [str(number).ljust(MAX_STOP_WORD_CHARS, "龍") for number in range(MAX_STOP_WORDS)]
TINIEST = {"temperature": 1e-5, "top_p": 5e-324, "repetition_penalty": 5e-324, "min_p": 1}


@settings(max_examples=60)
@given(PARAMETERS, st.lists(st.text() | st.builds(dict, memory=st.text()), min_size=1, max_size=2))
@example({"max_output_tokens": 2, "stopping_words": LONGEST_STOP_WORDS}, [""] * MAX_INSTANCES)
@example({"max_output_tokens": 4, "top_k": 0} | TINIEST, ["a:"])
def test_any_parameters_that_are_accepted_get_an_answer(served, parameters, instances):
    answer = served.http.post(PREDICT, json={"instances": instances, "parameters": parameters})
    assert answer.status_code == 200, answer.text
    assert all(isinstance(each["score"], float) for one in answer.json()["predictions"] for each in one["candidates"])
    served.engine.check()


@settings(max_examples=10)
@given(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=128))
def test_any_token_ids_get_an_answer(served, ids):
    assert served.complete(prompt=ids, max_tokens=2).usage.prompt_tokens == len(ids)


def test_a_batch_is_echoed_with_transformers_own_log_probabilities(served, source):
    prompts = [byte_level().encode(text).ids for text in ("a:1龍", "The keeper lit the lamp.")]
    ask = partial(served.complete, prompt=prompts, echo=True, logprobs=3, temperature=0)
    for ids, choice, longer in zip(prompts, ask(max_tokens=0).choices, ask(max_tokens=1).choices, strict=True):
        found = choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0], choice.text[:3]) == (None, None, "<s>")
        assert found.token_logprobs[1:] == pytest.approx(own_logprobs(source, ids), abs=0.2)
        best = own_distributions(source, ids).topk(3).values.flatten().tolist()
        assert [each for top in found.top_logprobs[1:] for each in list(top.values())[:3]] == pytest.approx(
            best, abs=0.2
        )
        assert longer.logprobs.tokens[:-1] == found.tokens
    chunks = [chunk.choices[0] for chunk in ask(max_tokens=1, stream=True) if chunk.choices[0].index == 1]
    assert [token for chunk in chunks[:-1] for token in chunk.logprobs.tokens] == longer.logprobs.tokens
    assert "".join(chunk.text for chunk in chunks) == longer.text


def test_n_gives_the_models_own_samples_with_their_tokens_whole_or_streamed(served):
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "temperature": 0}
    whole, chunks = served.chat(**options), [chunk.choices[0] for chunk in served.chat(stream=True, **options)]
    for index, choice in enumerate(whole.choices):
        tokens = choice.logprobs.content
        assert b"".join(bytes(each.bytes) for each in tokens).decode() == choice.message.content == "Hello!"
        assert all(each.top_logprobs[0].token == each.token and len(each.top_logprobs) == 2 for each in tokens)
        streamed = [
            each for chunk in chunks if chunk.index == index and chunk.logprobs for each in chunk.logprobs.content
        ]
        assert [each.token for each in streamed] == [each.token for each in tokens]
    assert whole.usage.completion_tokens == 2 * (len(tokens) + 1)
    varied = served.complete(prompt="zq", n=4, temperature=2, seed=1, max_tokens=8)
    assert len({choice.text for choice in varied.choices}) > 1


def test_the_end_can_be_ignored(served):
    ask = partial(served.complete, prompt="a:", temperature=0, max_tokens=30)
    assert ask(extra_body={"ignore_eos": True}).usage.completion_tokens == 30 > ask().usage.completion_tokens
    assert ask(stop=["1", "User"], extra_body={"min_tokens": 2}).choices[0].text == "1龍2"


def test_a_bias_and_a_least_length_apply(served):
    ask = partial(served.complete, prompt="a:", temperature=0, max_tokens=30)
    biased = ask(logit_bias={str(byte_level().token_to_id("z")): 100})
    longer = ask(extra_body={"min_tokens": (least := ask().usage.completion_tokens + 3)})
    if served.name == "vllm":
        pytest.skip("vLLM took both requests, but on a CPU it lacks the kernel that applies them")
    assert (biased.choices[0].text, longer.usage.completion_tokens > least) == ("z" * 30, True)


def test_a_last_message_is_continued(served):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "H"}]
    answer = served.chat(messages=messages, temperature=0, extra_body={"continue_final_message": True})
    assert answer.choices[0].message.content == "ello!"


def typed(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def is_still_reasoning(choice):
    """No schema bounds what comes before the reply."""
    return choice.finish_reason == "length" and not choice.message.content and any(choice.message.model_extra.values())


@settings(max_examples=25)
@given(schema=SCHEMAS, arguments=objects(SCHEMAS), seed=st.integers(0, 99), stop=st.sampled_from([None, '"', "1"]))
def test_each_reply_and_forced_call_that_finishes_fits_its_schema(served, schema, arguments, seed, stop):
    ask = partial(served.chat, temperature=1.5, seed=seed, stop=stop, max_tokens=250)
    [choice] = ask(response_format=typed(schema)).choices
    if not is_still_reasoning(choice):
        assert choice.finish_reason == "stop", choice  # These schemas allow only short values.
        jsonschema.validate(json.loads(choice.message.content), schema)
    tool = {"type": "function", "function": {"name": "f", "parameters": arguments}}
    [choice] = ask(tools=[tool], tool_choice={"type": "function", "function": {"name": "f"}}).choices
    if not is_still_reasoning(choice):
        assert choice.finish_reason == "tool_calls", choice
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), arguments)


def test_a_schema_may_spell_a_special_token(served):
    assert json.loads(served.chat(response_format=typed({"const": "</s>"})).choices[0].message.content) == "</s>"


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_comes_before_a_typed_reply_in_a_field_of_its_own(served, stream):
    answer = served.chat(response_format=typed(X), reasoning_effort="low", stop="\n", temperature=0, stream=stream)
    parts = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
    assert "".join(part.model_extra.get("reasoning", "") for part in parts) == "Hm {"
    assert "".join(part.content or "" for part in parts) == '{"x": 2}'


@pytest.mark.parametrize("strict", [False, True])
def test_responses_call_a_tool_and_read_its_result_whole_or_streamed(served, strict):
    tool = {"type": "function", "name": "f", "description": "F", "parameters": X, "strict": strict}
    options = {"model": "default", "tools": [tool], "temperature": 0, "input": [{"role": "user", "content": "Go"}]}
    whole = served.responses.create(**options)
    with served.responses.stream(**options) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Wait."
    for response in (whole, streamed):
        assert (response.output_text, response.output[1].arguments, response.status) == (
            "Wait.",
            '{"x": 1}',
            "completed",
        )
    result = {"type": "function_call_output", "call_id": whole.output[1].call_id, "output": "9"}
    options["input"] += [*(item.model_dump() for item in whole.output), result]
    assert served.responses.create(**options).output_text == "Nine."
    options["text"] = {"format": {"type": "json_schema", "name": "s", "schema": {"const": 9}}}
    typed_output = served.responses.create(max_output_tokens=60, **options).output
    assert "function_call" not in [item.type for item in typed_output]  # It had meant to answer in words.


def test_responses_have_reasoning_typed_output_and_log_probabilities_and_say_when_they_are_cut_off(served):
    options = {"model": "default", "input": "Hi", "temperature": 0, "reasoning": {"effort": "low"}, "top_logprobs": 1}
    options["text"] = {"format": {"type": "json_schema", "name": "s", "schema": X}}
    *_, last = served.responses.create(stream=True, **options)
    for response in (served.responses.create(**options), last.response):
        thought, message = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm {", '{"x": 2}')
        assert len(message.content[0].logprobs) == response.usage.output_tokens - 1
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    *_, last = served.responses.create(stream=True, max_output_tokens=2, **options)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def test_the_gate_tries_every_ability_that_is_claimed(served):
    abilities = prove_abilities(str(served.http.base_url), "default", 120)
    assert abilities.claimed == ["auto_tools", "forced_tools", "typed_output", "continuation", "logprobs"]
