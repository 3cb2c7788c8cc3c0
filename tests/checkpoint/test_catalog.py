"""The catalog, held to today's transformers. `make catalog` does for every family what this does for a sample."""

import json
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from slipway.checkpoint.family.architectures import ARCHITECTURES, CATALOG, OnVllm
from slipway.core.errors import Code
from slipway.settings import Settings
from slipway.submission.model import Profile
from slipway_modeling import loader
from tests.support.cases import ROOT
from tests.support.models import FAMILIES
from tests.support.submitting import check, codes
from tools.catalog.family import judge, vllm_version
from tools.catalog.tiny import tiny_config
from tools.catalog.trial import WrongLogitsError, try_profiles
from tools.catalog.vllm_trial import Vllm, judge_on_vllm, sized_config, try_on_vllm

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]

WRITTEN = json.loads(CATALOG.read_bytes())
QUANTIZED = ["qwen3_moe", "qwen3_5", "qwen3_next", "gemma3", "gemma4", "mistral3", "deepseek_v3", "glm4", "glm4_moe"]
CURRENT = [*QUANTIZED, "gpt_oss", "llama4"]


def test_it_was_made_with_the_versions_that_serve():
    assert WRITTEN["versions"] == {"transformers": transformers.__version__, "vllm": vllm_version()}, (
        "run `make catalog`"
    )


def test_it_has_the_current_families_and_all_that_were_released():
    assert len(ARCHITECTURES) >= 90
    assert sum(family.quantizable for family in ARCHITECTURES.values()) >= 75
    assert all(ARCHITECTURES[name].quantizable for name in QUANTIZED)
    assert all(ARCHITECTURES[model_type].has_classifier for model_type, _ in FAMILIES.values())


@pytest.mark.parametrize("model_type", CURRENT)
@pytest.mark.extended
def test_a_current_family_is_built_and_served_with_its_originals_logits(model_type):
    family = ARCHITECTURES[model_type]
    profiles = [Profile.NONE, *([Profile.W8A16] if family.quantizable else [])]
    assert list(try_profiles(family.class_name, tiny_config(model_type), profiles)) == profiles


@pytest.mark.parametrize("model_type", random.Random(0).sample(sorted(ARCHITECTURES), 5))
@pytest.mark.extended
def test_a_sample_of_the_entries_comes_out_the_same_again(model_type, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, model_type, family := ARCHITECTURES[model_type])  # The trial replaces it.
    verdict = judge(model_type, family.class_name)
    written = WRITTEN["families"][model_type]  # vLLM and images have trials of their own.
    on_torch = {key: value for key, value in written.items() if "vllm" not in key and "images" not in key}
    assert verdict.entry == on_torch, verdict.note


def test_most_families_are_right_on_vllm_and_the_docs_give_the_counts():
    counts = Counter(family.on_vllm for family in ARCHITECTURES.values())
    assert counts[OnVllm.RIGHT] >= 100
    assert not any(ARCHITECTURES[name].on_vllm.is_refused for name in CURRENT)
    page = (ROOT / "docs/models.md").read_text()
    assert all(f"| {verdict.value.capitalize()} | {counts[verdict]} |" in page for verdict in OnVllm)


@pytest.fixture(scope="module")
def engine(vllm):
    with closing(Vllm(vllm)) as started:
        yield started


@pytest.mark.parametrize("name", ["glm4v", "gemma3n_text"])
def test_the_verdicts_on_vllm_come_out_the_same_again(engine, name):
    entry, note = judge_on_vllm(engine, name, ARCHITECTURES[name])
    assert entry == {key: value for key, value in WRITTEN["families"][name].items() if "vllm" in key}, note


@pytest.mark.parametrize(
    ("name", "profile"), [("llama", "w8a16"), *(("qwen3_moe", each) for each in ("w8a16", "w4a16", "fp8", "w8a8"))]
)
def test_vllms_own_loader_takes_the_default_profile_and_quantized_experts(engine, name, profile):
    result = try_on_vllm(engine, ARCHITECTURES[name], sized_config(name)[0], Profile(profile))
    assert result.verdict is OnVllm.RIGHT, result.note


@pytest.mark.parametrize(
    ("change", "profile", "code"),
    [
        ({"on_vllm": OnVllm.WRONG}, "none", Code.UNSUPPORTED_ARCHITECTURE),
        ({"on_vllm": OnVllm.DOES_NOT_LOAD}, "none", Code.UNSUPPORTED_ARCHITECTURE),
        ({"vllm_needs": ["head_dim", "topk_method"]}, "none", Code.INCONSISTENT_REPO),
        ({"quantized_on_vllm": OnVllm.WRONG}, "w8a16", Code.INVALID_SUBMISSION),
        ({"packed_on_vllm": OnVllm.DOES_NOT_LOAD}, "w4a16", Code.INVALID_SUBMISSION),
        ({"on_vllm": OnVllm.UNTRIED, "vllm_needs": ["head_dim"]}, "w8a16", None),
    ],
)
def test_what_vllm_cannot_serve_is_refused_only_where_it_serves(change, profile, code, tiny_llama, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "llama", replace(ARCHITECTURES["llama"], **change))
    on_vllm, on_torch = (
        check(tiny_llama, Settings(predictor_engine=each), profile=profile) for each in ("vllm", "torch")
    )
    assert (codes(on_vllm), codes(on_torch)) == ([code] if code else [], [])


@pytest.mark.parametrize("matrix", ["self_attn.v_proj", "mlp.down_proj"])
def test_the_trial_notices_one_matrix_that_is_loaded_wrongly(matrix, monkeypatch):
    def load_wrongly(*arguments):
        model = loader.load_model(*arguments)
        weight = model.get_submodule(f"model.layers.2.{matrix}").weight
        weight.data = torch.roll(weight.data, 1, dims=1)
        return model

    monkeypatch.setattr("slipway_predictor.engines.torch_engine.load_model", load_wrongly)
    with pytest.raises(WrongLogitsError):
        try_profiles("LlamaForCausalLM", tiny_config("llama"), [Profile.W8A16])
