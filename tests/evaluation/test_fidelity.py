"""The gate against real predictors: sound ones, untrained ones, and ones that compute another model than was built."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slipway.chat.formatter import preset
from slipway.chat.protocol import predict_url
from slipway.core.errors import Code, Owner
from slipway.evaluation.gate.check import run_gate
from slipway.planning.builds.texts import PROBE
from slipway.planning.workload import Workload
from slipway.serving.service import QueueLimits
from slipway.settings import GateSettings
from slipway.storage.formats import Manifest, Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.http.server import app_for
from tests.support.models import edit_json, save_model
from tests.support.predicting import predictor_with
from tests.support.repos import quantized
from tests.support.serving import serving, serving_app

pytestmark = pytest.mark.models

SETTINGS = GateSettings(concurrency=1, stress_min_requests=1, stress_max_requests=1)
PARAMS = GenerationParams(temperature=0, max_input_tokens=508, max_output_tokens=4, stopping_words=())


def manifest_of(build):
    return Manifest.read((build / "manifest.json").read_bytes())


def gate_on(build, manifest=None, params=PARAMS):
    spec, tokens = (
        Spec(service="chat", model_uri="m", formatter=preset("chatml"), generation_params=params),
        Tokens(build),
    )
    predictor = predictor_with(spec, tokens, TorchEngine(build, params, torch.device("cpu")), None)
    with serving_app(app_for(predictor, spec, 1, QueueLimits(places=1))) as url:
        return run_gate(
            predict_url(url, "chat"), Workload(input_tokens=128), 600, SETTINGS, manifest or manifest_of(build)
        )


@pytest.mark.parametrize(
    "profile", ["w8a16", *(pytest.param(each, marks=pytest.mark.soak) for each in ("w8a8", "fp8", "w4a16"))]
)
@pytest.mark.extended
def test_a_real_model_passes(profile, real_build):
    stress, fault = gate_on(real_build(profile))
    assert fault is None
    assert 0.5 < stress.bits_per_byte < 1.2
    assert stress.drift < 0.01


@pytest.mark.extended
def test_a_real_model_that_samples_gibberish_is_the_submitters_fault(real_build):
    params = PARAMS.model_copy(update={"temperature": 2, "top_k": 0, "best_of": 1, "max_output_tokens": 32})
    stress, fault = gate_on(real_build("w8a16"), params=params)
    assert (fault.code, "gibberish" in fault.message, stress.drift < 0.01) == (Code.BAD_REPLIES, True, True)


def swap_layers(build):
    shards = {path: load_file(path) for path in build.glob("*.safetensors")}
    tensors = {name: tensor.clone() for shard in shards.values() for name, tensor in shard.items()}
    swapped = {".layers.12.": ".layers.17.", ".layers.17.": ".layers.12."}
    for path, shard in shards.items():
        for ours, other in swapped.items():
            if any(ours in name for name in shard):
                save_file({name: tensors[name.replace(ours, other)] for name in shard}, path, metadata={"format": "pt"})


def wrong_rope_base(build):
    edit_json(build / "config.json", rope_theta=json.loads((build / "config.json").read_text())["rope_theta"] / 10)


@pytest.mark.parametrize("damage", [swap_layers, wrong_rope_base])
@pytest.mark.extended
def test_a_predictor_that_computes_another_model_is_the_platforms_fault(damage, real_build, tmp_path):
    damage(build := shutil.copytree(real_build("w8a16"), tmp_path / "served"))
    stress, fault = gate_on(build)
    assert (fault.code, fault.code.owner, fault.retryable, stress.passed) == (
        Code.INTERNAL_ERROR,
        Owner.PLATFORM,
        False,
        False,
    )
    assert stress.drift > SETTINGS.max_drift_8_bit_activations  # So it would be caught in any profile.


@pytest.mark.parametrize("measure", [True, False], ids=["measured", "unmeasured"])
def test_a_random_model_is_the_submitters_fault(measure, tiny_llama, tmp_path):
    stress, fault = gate_on(quantized(tiny_llama, tmp_path, "none", measure=measure))
    assert (fault.code, stress.drift is not None) == (Code.BAD_WEIGHTS, measure)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    ids = tokenizer(PROBE, return_tensors="pt").input_ids[:, :511]
    loss = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)(
        ids, labels=ids
    ).loss.item()
    assert stress.bits_per_byte == pytest.approx(
        loss * 510 / math.log(2) / len(tokenizer.decode(ids[0, 1:])), abs=0.002
    )


def test_a_random_model_is_the_submitters_fault_even_on_a_predictor_that_drifts(tiny_llama, tmp_path):
    other = quantized(save_model(tmp_path / "other", seed=1), tmp_path / "served")
    stress, fault = gate_on(other, manifest_of(quantized(tiny_llama, tmp_path / "built", measure=True)))
    assert (stress.drift > SETTINGS.max_drift, fault.code) == (True, Code.BAD_WEIGHTS)


@pytest.mark.parametrize(
    ("status", "reply", "code"), [(405, "Hello.", Code.INTERNAL_ERROR), (500, "", Code.BAD_REPLIES)]
)
def test_a_service_that_cannot_score_does_not_pass(status, reply, code, tiny_llama, tmp_path):
    def answer(exchange):
        exchange.reply(status if exchange.path.endswith(":score") else 200, {"predictions": [{"model_output": reply}]})

    with serving(answer) as url:
        verdict = run_gate(
            predict_url(url, "chat"),
            Workload(input_tokens=128),
            60,
            SETTINGS,
            manifest_of(quantized(tiny_llama, tmp_path)),
        )
    assert verdict.fault.code is code
