"""What every engine must do, behind the real routes. vLLM is the real one that SLIPWAY_TEST_VLLM names."""

import json
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slipway.chat.protocol import MAX_INSTANCES
from slipway.submission.generation import MAX_STOP_WORD_CHARS, MAX_STOP_WORDS
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.engines.vllm_engine import VllmEngine
from slipway_predictor.http.server import app_for
from slipway_predictor.predictor import Predictor
from tests.support.models import tiny_model
from tests.support.predicting import CPU, spec_of
from tests.support.repos import quantized
from tests.support.serving import eventually, serving_app
from tests.support.tokenizers import VOCABULARY, byte_level, save_tokenizer

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:deprecated")]  # The client's `completions`.

PREDICT = "/v1/models/chat:predict"
SPEC = spec_of(max_input_tokens=48, max_output_tokens=1000, best_of=3, temperature=0.1, stopping_words=())
# The model learns to go on from each prompt with its text.
SCRIPTS = {
    "a:": "1龍2User:3</s>",
    "b:": "<think>\nHm\n</think>\n1龍2\n3</s>",
    "c:": "<think>Hm<|im_end|></think>Yes.<|im_end|>No.</s>",
    "d:": "7" * 40,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny_model(dtype=torch.float32, initializer_range=0.02)
    rows = [torch.tensor(byte_level().encode(prompt + text).ids) for prompt, text in SCRIPTS.items()]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("scripted"))
    save_tokenizer(folder)
    # vLLM fails every request that has a stop id past the vocabulary, and would take the penalty as its default.
    generation = {"eos_token_id": [1, 128_009], "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@contextmanager
def serving_spec(spec, tokens, engine):
    app = app_for(Predictor(spec, tokens, engine, None), spec, at_once=engine.at_once, queue=MAX_INSTANCES)
    with serving_app(app) as url, httpx.Client(base_url=url, timeout=120) as http:
        yield http


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def served(request, source, tmp_path_factory):
    build, params = quantized(source, tmp_path_factory.mktemp("build"), "none"), SPEC.generation_params
    tokens = Tokens(build, SPEC.formatter)
    if request.param == "torch":
        engine = TorchEngine(build, params, CPU)
    else:
        request.getfixturevalue("vllm")
        engine = VllmEngine(build, tokens, params, CPU, gpus=1, at_once=2)
    with closing(engine), serving_spec(SPEC, tokens, engine) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/openai/v1", api_key="none", max_retries=0)
        complete = partial(client.completions.create, model="default", best_of=1, max_tokens=60)
        yield SimpleNamespace(name=request.param, engine=engine, tokens=tokens, http=http, complete=complete)


def predict(served, prompt, **parameters):
    answer = served.http.post(
        PREDICT, json={"instances": [prompt], "parameters": {"max_output_tokens": 60} | parameters}
    )
    assert answer.status_code == 200, answer.text
    return answer.json()["predictions"][0]


def own_logprobs(source, ids):
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(
            torch.tensor([ids])
        ).logits
    return logits[0, :-1].log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()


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
    assert [chunk.choices[0].text for chunk in parts] == [*"1龍2", ""]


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


def test_a_caller_that_hangs_up_is_dropped(served):
    with served.complete(prompt="d:", max_tokens=1000, temperature=0, stream=True) as stream:
        next(stream)
    eventually(lambda: 'slipway_requests_total{status="499"} 1.0' in served.http.get("/metrics").text, 60)


def test_vllms_400_is_our_400(served):
    if served.name != "vllm":
        pytest.skip("Only vLLM judges requests")
    with serving_spec(spec_of(max_output_tokens=5000), served.tokens, served.engine) as http:
        answer = http.post(PREDICT, json={"instances": ["a:"]})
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
        "max_input_tokens": st.integers(1, 10**30),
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
@given(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=48))
def test_any_token_ids_get_an_answer(served, ids):
    assert served.complete(prompt=ids, max_tokens=2).usage.prompt_tokens == len(ids)
