"""Adapters and variants on one predictor. peft's own model, unmerged, says what each should answer."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from slipway.chat.protocol import ATTACH_PATH, WAITED, Score
from slipway.evaluation.gate.quality import judge_score, over_base
from slipway.hub.repo import FolderRepo
from slipway.planning.builds.texts import PROBE
from slipway.planning.preflight import run_preflight
from slipway.settings import Settings
from slipway.storage.builds import read_manifest
from slipway.storage.store import FolderStore
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Submission
from slipway_predictor.engines.torch_engine import TorchEngine
from tests.support.adapters import PROMPT, greedy, save_adapter
from tests.support.models import save_model
from tests.support.predicting import CPU, spec_of
from tests.support.repos import quantized
from tests.support.serving import eventually
from tests.support.sharing import GREEDY, SharedService, stored_adapter

SPEC = spec_of(
    max_input_tokens=400, max_output_tokens=100, best_of=1, stopping_words=(), presence_penalty=0, frequency_penalty=0
)
KINDS = [
    {},
    {"r": 8, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
    {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 20}},
]
V1 = "/v1/models/default"


def with_adapters(base, folder):
    """A service that has one of each kind, and what each should say."""
    service, expected = SharedService(quantized(base, folder / "base", "none"), folder / "specs"), {}
    for seed, options in enumerate(KINDS):
        expected[str(seed)] = greedy(save_adapter(folder / f"lora{seed}", base, seed=seed, **options))
        service.add(str(seed), SPEC, stored_adapter(folder / f"lora{seed}", base, folder / f"built{seed}"))
    service.add("base", SPEC)
    return service, expected | {"base": greedy(transformers.AutoModelForCausalLM.from_pretrained(base))}


def check_interleaved(service, expected, tolerance):
    tokenizer, names = transformers.AutoTokenizer.from_pretrained(service.build), [*expected] * 3
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda name: service.post(name, "/v1/completions", GREEDY).json(), names))
    assert len({str(ids) for ids, _ in expected.values()}) == len(expected)
    for name, answer in zip(names, answers, strict=True):
        [choice], (ids, logprobs) = answer["choices"], expected[name]
        prompt, whole = tokenizer.batch_decode([PROMPT, PROMPT + ids], skip_special_tokens=True)
        assert (answer["model"], prompt + choice["text"]) == (name, whole)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


@pytest.fixture(scope="module")
def shared(tiny_llama, tmp_path_factory):
    service, expected = with_adapters(tiny_llama, tmp_path_factory.mktemp("shared"))
    with service.running("--queue=16"):
        yield service, expected


def test_each_adapter_gives_its_own_replies_when_requests_are_interleaved(shared):
    check_interleaved(*shared, tolerance=0.01)


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=pytest.mark.soak) for each in ("nemo", "qwen2", "qwen3"))]
)
def test_so_they_do_on_vllm(vllm, tmp_path, family):
    service, expected = with_adapters(save_model(tmp_path / "repo", family, dtype=torch.float16, head_dim=64), tmp_path)
    with service.running(engine="vllm"):
        check_interleaved(service, expected, tolerance=0.1)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_the_torch_engine_applies_an_adapter_as_peft_does_on_each_path(tmp_path, family):
    base = save_model(tmp_path / "base", family)
    ids, logprobs = greedy(save_adapter(tmp_path / "lora", base), 20)
    engine = TorchEngine(base, GenerationParams(), CPU)
    alone = asyncio.run(engine.logprobs(PROMPT + ids, 0))
    own = engine.for_member("a", None, stored_adapter(tmp_path / "lora", base, tmp_path / "built"))
    assert [each.logprob for each in asyncio.run(own.logprobs(PROMPT + ids, 0))[-20:]] == pytest.approx(
        logprobs, abs=0.01
    )
    assert asyncio.run(engine.logprobs(PROMPT + ids, 0)) == alone


def test_a_bad_template_or_adapter_is_its_own_fault_and_harms_no_neighbour(shared, tmp_path):
    service, expected = shared
    damaged, looping = (shutil.copytree(service.specs.parent / "built0", tmp_path / name) for name in ("a", "b"))
    (damaged / "adapter_model.safetensors").write_text("damaged")
    service.add("damaged", SPEC, damaged)
    service.add("templateless", spec_of("native"), looping)
    failures = [service.post(name, ATTACH_PATH).json() for name in ("damaged", "templateless", "unknown")]
    assert [(each["owner"], each["field"]) for each in failures[:2]] == [
        ("platform", "adapter_build"),
        ("submitter", "formatter"),
    ]
    assert service.post("damaged", "/v1/completions", GREEDY).status_code == 503
    check_interleaved(service, expected, tolerance=0.01)


def test_a_neighbours_load_refuses_nobody_else_and_is_taken_out_of_their_latency(shared):
    service, _ = shared
    with ThreadPoolExecutor(30) as pool:
        flood = [pool.submit(service.post, "0", "/v1/completions", GREEDY | {"max_tokens": 100}) for _ in range(30)]
        eventually(lambda: any(each.done() and each.result().status_code == 429 for each in flood), 30, 0.01)
        answer = service.post("1", f"{V1}:predict", {"instances": ["Hi"], "parameters": {"max_output_tokens": 1}})
    assert (answer.status_code, 0 < float(answer.headers[WAITED]) < answer.elapsed.total_seconds()) == (200, True)


def test_a_submission_is_served_from_when_its_spec_is_written_until_it_is_deleted(shared):
    service, _ = shared
    service.add("new", spec_of("vicuna", max_input_tokens=400, max_output_tokens=2))
    assert service.post("new", ATTACH_PATH).is_success
    [prediction] = service.post("new", f"{V1}:predict", {"instances": [{}]}).json()["predictions"]
    assert "<|im_start|>" not in prediction["model_input"]
    shutil.rmtree(service.specs / "new")
    eventually(lambda: service.post("new", "/v1/completions", GREEDY).status_code == 503, 30)


def test_the_gate_proves_an_adapter_and_catches_one_that_is_not_applied(shared, tiny_llama, tmp_path):
    service, _ = shared
    stored_adapter(service.specs.parent / "lora0", tiny_llama, tmp_path / "adapter", measure=True)
    quantized(tiny_llama, tmp_path / "base", measure=True)
    build = over_base(*(read_manifest(FolderStore(tmp_path / name)) for name in ("adapter", "base")))
    scores = (Score(**service.post(name, f"{V1}:score", {"text": PROBE}).json()) for name in ("0", "base"))
    applied, dropped = (judge_score(score, build, Settings(max_bits_per_byte=50)) for score in scores)
    assert (applied.fault, applied.drift < 0.05, "does not compute" in dropped.fault.message) == (None, True, True)


def planned(repo, base=None):
    asked = Submission(model_repo=str(repo), base_repo=base and str(base), placement="shared")
    return run_preflight(asked.with_defaults(Settings()), Settings(), lambda name, _: FolderRepo(name), asked=asked)


def test_a_plain_adapter_is_planned_over_the_very_build_that_its_base_gets(tiny_llama, tmp_path):
    save_adapter(tmp_path, tiny_llama)
    model, adapter = planned(tmp_path, tiny_llama).accepted().builds
    assert (model, adapter.kind, adapter.repo) == (
        planned(tiny_llama).accepted().build("model"),
        "adapter",
        str(tmp_path),
    )


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"use_dora": True}, "a DoRA"),
        ({"modules_to_save": ["norm"]}, "whole modules"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embeddings"),
        ({"added_tokens": 2}, "adds tokens"),
        ({"r": 128}, "over 64"),
    ],
)
def test_any_other_is_merged_and_the_report_says_why(tiny_llama, tmp_path, options, why):
    save_adapter(tmp_path, tiny_llama, **options)
    plan, _, warnings = planned(tmp_path, tiny_llama)
    assert ([build.kind for build in plan.builds], plan.submission.placement) == (["model"], "dedicated")
    assert why in next(each.message for each in warnings if each.code == "adapter_merged")
