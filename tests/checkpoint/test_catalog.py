"""The catalog, held to today's transformers. `make catalog` does for every family what this does for a sample."""

import json
import random

import pytest
import torch
import transformers

from slipway.checkpoint.family.architectures import ARCHITECTURES, CATALOG
from slipway.submission.model import Profile
from slipway_modeling import loading
from tests.support.models import FAMILIES
from tools.catalog.candidates import vllm_version
from tools.catalog.family import judge
from tools.catalog.tiny import tiny_config
from tools.catalog.trial import WrongLogitsError, try_profiles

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
def test_a_current_family_is_built_and_served_with_its_originals_logits(model_type):
    family = ARCHITECTURES[model_type]
    profiles = [Profile.NONE, *([Profile.W8A16] if family.quantizable else [])]
    assert list(try_profiles(family.class_name, tiny_config(model_type), profiles)) == profiles


@pytest.mark.parametrize("model_type", random.Random(0).sample(sorted(ARCHITECTURES), 5))
def test_a_sample_of_the_entries_comes_out_the_same_again(model_type, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, model_type, family := ARCHITECTURES[model_type])  # The trial replaces it.
    verdict = judge(model_type, family.class_name)
    assert verdict.entry == WRITTEN["families"][model_type], verdict.note


@pytest.mark.parametrize("matrix", ["self_attn.v_proj", "mlp.down_proj"])
def test_the_trial_notices_one_matrix_that_is_loaded_wrongly(matrix, monkeypatch):
    def load_wrongly(*arguments):
        model = loading.load_model(*arguments)
        weight = model.get_submodule(f"model.layers.2.{matrix}").weight
        weight.data = torch.roll(weight.data, 1, dims=1)
        return model

    monkeypatch.setattr("slipway_predictor.engines.torch_engine.load_model", load_wrongly)
    with pytest.raises(WrongLogitsError):
        try_profiles("LlamaForCausalLM", tiny_config("llama"), [Profile.W8A16])
