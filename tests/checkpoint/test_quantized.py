import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slipway.core.errors import Code
from slipway.settings import Settings
from slipway_modeling.loader import chat_model_class, load_model
from tests.support.divergence import divergence, log_probabilities
from tests.support.models import edit_json, edit_weights, save_model
from tests.support.prequantized import CONFIGS, prequantized
from tests.support.repos import quantized
from tests.support.submitting import check, codes, inspect

pytestmark = pytest.mark.models

SHAPES = {"intermediate_size": 256, "num_key_value_heads": 4, "head_dim": 32}


def save_prequantized(folder, method):
    save_model(folder, *(["gpt_oss"] if method == "mxfp4" else []), num_local_experts=4, **SHAPES)
    parameters = check(folder).plan.build("model").parameters
    tensors = prequantized(
        {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}, method
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=CONFIGS[method])
    return tensors, parameters


@pytest.mark.parametrize("method", CONFIGS)
def test_it_passes_through_unchanged_with_a_warning(method, tmp_path):
    tensors, parameters = save_prequantized(source := tmp_path / "source", method)
    found = check(source, profile="w4a16")
    plan = found.accepted().build("model")
    assert (codes(found), plan.profile, plan.parameters) == (["already_quantized"], "none", parameters)
    inspect(source)
    built = quantized(source, tmp_path / "build", "w4a16")
    torch.testing.assert_close(load_file(next(built.glob("*.safetensors"))), tensors, rtol=0, atol=0)
    assert json.loads((built / "config.json").read_text())["quantization_config"] == CONFIGS[method]


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_the_torch_engine_serves_it_as_stock_transformers_does(method, tmp_path):
    save_prequantized(source := tmp_path / "source", method)
    built, tokens = quantized(source, tmp_path / "build"), torch.arange(5, 45)[None]
    served = load_model(chat_model_class(built), built, torch.device("cpu"))(tokens).logits.log_softmax(-1)
    # Where Triton is installed, transformers would otherwise fetch a kernel from the Hub.
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if method == "mxfp4" else {}
    assert divergence(log_probabilities(source, tokens, **options), served) < 1e-4


@pytest.mark.parametrize(
    ("method", "platform"),
    [
        ("gptq", {"predictor_engine": "torch"}),
        ("awq", {"predictor_engine": "torch"}),
        ("mxfp4", {"gpu_compute_capability": 7.5}),
    ],
)
def test_a_form_that_the_platform_cannot_load_is_refused(method, platform, tmp_path):
    save_prequantized(tmp_path, method)
    assert codes(check(tmp_path, Settings(**platform))) == [Code.UNSUPPORTED_WEIGHTS]


@pytest.mark.parametrize(("group_size", "code"), [(128, Code.UNSUPPORTED_WEIGHTS), (-1, "already_quantized")])
def test_gptq_with_desc_act_is_refused_as_vllm_would(group_size, code, tmp_path):
    save_prequantized(tmp_path, "gptq")
    changed = CONFIGS["gptq"] | {"desc_act": True, "group_size": group_size}
    edit_json(tmp_path / "config.json", quantization_config=changed)
    assert codes(check(tmp_path)) == [code]


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8"])
def test_a_group_of_inputs_is_never_split_among_gpus(method, tmp_path):
    save_prequantized(tmp_path, method)  # Its four heads are one group of 128.
    assert check(tmp_path).accepted().build("model").max_parallel == 1


SPARSE = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}


@pytest.mark.parametrize(
    ("packed", "quantization", "cause"),
    [
        ("bitmask", SPARSE, "sparse"),
        ("W_q", {"quant_method": "hqq"}, "hqq"),
        ("codes", {"quant_method": "aqlm"}, "aqlm"),
        ("q_weight", None, "quantized already"),
    ],
    ids=["sparse", "HQQ", "AQLM", "EXL2"],
)
def test_another_packing_is_refused_by_its_name_and_not_as_missing_weights(repo, packed, quantization, cause):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name.replace("weight", packed)] = tensors.pop(name).to(torch.uint8)

    edit_weights(repo, pack)
    edit_json(repo / "config.json", quantization_config=quantization)
    [error] = check(repo).errors
    assert (error.code, cause in error.message) == ("unsupported_weights", True)
