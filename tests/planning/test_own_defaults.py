"""What a submission gets where it says nothing."""

from contextlib import contextmanager

import openai
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.formatter import preset
from slipway.planning.own_defaults import share_window
from slipway.serving.service import QueueLimits
from slipway.settings import Settings
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Policy
from slipway_predictor.http.server import app_for
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.models import edit_json, save_reward_model
from tests.support.predicting import torch_predictor
from tests.support.repos import quantized
from tests.support.serving import serving_app
from tests.support.submitting import check, codes
from tests.support.templates import CHATML

pytestmark = pytest.mark.models


@pytest.fixture
def chat_repo(repo):
    edit_json(repo / "tokenizer_config.json", chat_template=CHATML)
    return repo


def params_of(repo, settings=None, **conf):
    return check(repo, settings, **conf).accepted().submission.generation_params


def limits_of(repo, settings=None, **conf):
    return (params := params_of(repo, settings, **conf)).max_input_tokens, params.max_output_tokens


def test_a_repo_gets_its_own_template_and_one_without_gets_todays_role_play(chat_repo, tiny_llama):
    found = check(chat_repo)
    served = found.plan.submission
    assert (served.formatter, served.generation_params.stopping_words, codes(found)) == (preset("native"), (), [])
    for served in (check(tiny_llama).plan.submission, check(chat_repo, formatter="pygmalion").plan.submission):
        assert (served.formatter, served.generation_params) == (preset("pygmalion"), GenerationParams())
        assert served.model_dump()["generation_params"].keys() == GenerationParams.model_fields.keys()


@pytest.mark.parametrize(
    "own", [{}, {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}]
)
def test_sampling_is_what_transformers_would_use(chat_repo, own):
    edit_json(chat_repo / "generation_config.json", **own)
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_repo)
    expected, _ = model._prepare_generation_config(None, do_sample=True)
    names = ("temperature", "top_p", "top_k", "repetition_penalty")
    assert params_of(chat_repo).model_dump(include=set(names)) == {name: getattr(expected, name) for name in names}
    assert params_of(chat_repo, top_k=7).top_k == 7


def test_a_repo_that_turns_sampling_off_is_greedy_unless_several_candidates_are_wanted(chat_repo, tmp_path):
    edit_json(chat_repo / "generation_config.json", do_sample=False)
    alone, ranked = params_of(chat_repo), params_of(chat_repo, reward_repo=str(save_reward_model(tmp_path / "reward")))
    assert [(each.greedy, each.best_of) for each in (alone, ranked)] == [(True, 1), (False, 8)]


def test_an_option_that_no_engine_has_is_named(chat_repo):
    edit_json(chat_repo / "generation_config.json", temperature=5, num_beams=4, typical_p=1.0)
    [warning] = (found := check(chat_repo)).warnings
    assert ("num_beams, temperature" in warning.message, found.plan.submission.generation_params.temperature) == (
        True,
        1,
    )


@pytest.mark.parametrize(
    ("window", "conf", "limits"),
    [
        (2048, {}, (1536, 512)),
        (8192, {}, (6144, 2048)),
        (8192, {"max_output_tokens": 192}, (8000, 192)),
        (8192, {"max_input_tokens": 7000}, (7000, 1192)),
        (8192, {"max_input_tokens": 9000}, (6144, 2048)),
        (32_768, {}, (28_672, 4096)),
        (131_072, {}, (32_768, 4096)),
        (256, {}, (192, 64)),
    ],
    ids=str,
)
def test_the_limits_are_as_large_as_the_window_and_the_platform_allow(chat_repo, window, conf, limits):
    edit_json(chat_repo / "config.json", max_position_embeddings=window)
    assert limits_of(chat_repo, **conf) == limits


def test_no_default_is_over_a_platforms_ceiling_or_a_window_that_vllm_would_refuse(chat_repo):
    low = Settings(max_input_tokens=500, max_output_tokens=20, max_best_of=2)
    assert limits_of(chat_repo, low) == limits_of(chat_repo, low, formatter="chatml") == (500, 20)
    edit_json(chat_repo / "config.json", model_max_length=1200)
    assert sum(limits_of(chat_repo)) == 1200


@pytest.mark.parametrize("gib", [0.0013, 0.0025, 2.004, 2.02, 80])
def test_a_default_window_never_costs_a_further_gpu(chat_repo, gib):
    edit_json(chat_repo / "config.json", max_position_embeddings=131_072)
    settings = Settings(gpu_memory_gib=gib + 2 / 0.94 + 0.5)  # Beside what the engine itself takes.
    standard = check(chat_repo, settings, max_input_tokens=1024, max_output_tokens=64).accepted()
    plan = check(chat_repo, settings).accepted()
    window = plan.submission.generation_params.window
    assert plan.service_size.gpus == standard.service_size.gpus == (2 if gib < 0.002 else 1)
    assert (window > 1088, window == 36_864) == (gib > 2, gib == 80)


@given(st.integers(2, 200_000), st.integers(1, 40_000), st.integers(1, 5000))
def test_open_limits_fill_the_window_up_to_the_ceilings(window, most_in, most_out):
    limits = share_window(window, {}, Policy(max_input_tokens=most_in, max_output_tokens=most_out))
    tokens_in, tokens_out = limits.values()
    assert (1 <= tokens_in <= most_in, 1 <= tokens_out <= most_out) == (True, True)
    assert tokens_in + tokens_out == min(window, most_in + most_out)


def test_a_template_that_uses_a_token_without_an_embedding_is_refused(chat_repo):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_repo)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = CHATML.replace("<|im_start|>", "<|turn|>")
    tokenizer.save_pretrained(chat_repo)
    assert codes(check(chat_repo)) == ["inconsistent_repo"]


@contextmanager
def served(plan, build):
    spec = Spec.read(Spec.of(plan.submission, "chat", {"model": str(build)}).model_dump_json().encode())
    with serving_app(app_for(torch_predictor(build, spec), spec, 1, QueueLimits(places=0))) as url:
        yield openai.OpenAI(base_url=f"{url}/openai/v1", api_key="none", max_retries=0)


@pytest.mark.extended
def test_a_real_models_name_alone_gives_the_greedy_replies_of_generate(tmp_path):
    source = real_model(CHAT_MODEL)
    plan, build = check(source, profile="none").accepted(), quantized(source, tmp_path, "none")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    log = " ".join(f"On day {day} the keeper trimmed the wick and saw {day % 7 + 2} ships." for day in range(1, 93))
    questions = {
        "List three primary colours, one on each line.": 2,
        "Write a Python function that adds two numbers.": 2,
        f"In one sentence, what is the keeper's job in this log?\n\n{log}": 1,
    }
    with served(plan, build) as client:
        for question, least_lines in questions.items():
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
            ids = model.generate(prompt, do_sample=False, max_new_tokens=48)[0, prompt.shape[1] :]
            answer = client.chat.completions.create(model="default", messages=messages, temperature=0, max_tokens=48)
            reply = answer.choices[0].message.content
            assert (reply, answer.usage.prompt_tokens) == (
                tokenizer.decode(ids, skip_special_tokens=True),
                prompt.shape[1],
            )
            assert len(reply.splitlines()) >= least_lines
    assert prompt.shape[1] >= 1500
