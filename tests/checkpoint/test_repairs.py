"""Odd repos that have one clear meaning. Each must reply as the sound repo that it was made from does."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from slipway.planning.builds.recipe import Recipe
from slipway.storage.formats import Manifest
from slipway.submission.model import Profile
from tests.support.models import edit_json, edit_weights, save_model, tiny_model
from tests.support.repos import quantized
from tests.support.submitting import check, greedy_reply, inspect
from tests.support.tokenizers import VOCABULARY

pytestmark = pytest.mark.models

LLAMA, TIED, QWEN3, MIXTRAL = ("llama", {}), ("llama", {"tie_word_embeddings": True}), ("qwen3", {}), ("mixtral", {})
BIASED = ("llama", {"attention_bias": True})


def setting(name="config.json", **changes):
    return lambda repo: edit_json(repo / name, **changes)


def writing(name, text):
    return lambda repo: (repo / name).write_text(text)


def renaming(rename, **config):
    def spoil(repo):
        edit_weights(repo, lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}))
        edit_json(repo / "config.json", **config)

    return spoil


def as_in_memory(repo):
    save_file(tiny_model("mixtral").state_dict(), repo / "model.safetensors")


def with_the_stop_id_of_llama_3(repo):
    for name in ("config.json", "generation_config.json"):
        edit_json(repo / name, bos_token_id=128_000, eos_token_id=[1, 128_009])


COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {}}
# The sound repo, what makes it odd, and the repair that the submitter is told of.
ODD = {
    "torch.compile": (LLAMA, renaming("_orig_mod.{}".format), "tensor_names"),
    "DistributedDataParallel": (LLAMA, renaming("module.{}".format), "tensor_names"),
    "merged by peft, under its prefix": (QWEN3, renaming("base_model.model.{}".format), "tensor_names"),
    "activation checkpointing": (
        LLAMA,
        renaming(lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
        "tensor_names",
    ),
    "no head": (TIED, renaming(lambda name: name.removeprefix("model."), architectures=["LlamaModel"]), "class_name"),
    "FSDP's class": (LLAMA, setting(architectures=["FSDPLlamaForCausalLM"]), "class_name"),
    "fused experts": (MIXTRAL, as_in_memory, "fused_experts"),
    "biases without their flag": (BIASED, setting(attention_bias=False), "bias_flags"),
    "a flag without its biases": (LLAMA, setting(mlp_bias=True), "bias_flags"),
    "tied over a trained head": (LLAMA, setting(tie_word_embeddings=True), "untied"),
    "pruned": (QWEN3, setting(layer_types=["full_attention"] * 5), "layer_types"),
    "a whole number for a float": (LLAMA, setting(initializer_range=1), "number_types"),
    "a float for a whole number": (LLAMA, setting(hidden_size=128.0), "number_types"),
    "stale bitsandbytes": (LLAMA, setting(quantization_config={"quant_method": "bitsandbytes"}), "stale_quantization"),
    "stale compressed-tensors": (LLAMA, setting(quantization_config=COMPRESSED), "stale_quantization"),
    "foreign stop id": (LLAMA, with_the_stop_id_of_llama_3, "token_ids"),
    "foreign pad id": (LLAMA, setting(pad_token_id=VOCABULARY), "token_ids"),
    "trailing comma": (LLAMA, writing("generation_config.json", '{"eos_token_id": 1,}'), "generation_config"),
    "empty special tokens": (LLAMA, setting("tokenizer_config.json", bos_token="", unk_token=""), "empty_tokens"),
    "unnamed BOS": (LLAMA, writing("tokenizer_config.json", '{"eos_token": "</s>"}'), None),
    "another family's tokenizer": (
        ("qwen2", {}),
        setting("tokenizer_config.json", tokenizer_class="LlamaTokenizer"),
        None,
    ),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_repo_replies_as_its_sound_twin_and_the_submitter_is_told(kind, tmp_path):
    (family, config), spoil, repair = ODD[kind]
    sound = save_model(tmp_path / "sound", family, **config)
    if config.get("attention_bias"):
        edit_weights(sound, lambda tensors: [each.normal_() for name, each in tensors.items() if "bias" in name])
    spoil(odd := shutil.copytree(sound, tmp_path / "odd"))
    found = check(odd)
    assert {warning.code for warning in found.warnings} == ({"repaired"} if repair else set())
    assert repair is None or repair in found.accepted().build("model").repairs
    inspect(odd)
    assert greedy_reply(quantized(odd, tmp_path / "a")) == greedy_reply(quantized(sound, tmp_path / "b"))


def test_a_trained_head_is_untied_in_the_builds_config_since_vllm_would_ignore_it(repo, tmp_path):
    edit_json(repo / "config.json", tie_word_embeddings=True)
    assert json.loads((quantized(repo, tmp_path / "build") / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_build_from_before_a_repair_is_not_reused_and_a_sound_one_is(repo, tmp_path):
    def is_as_released():
        plan = check(repo).plan.build("model")
        return Recipe.of(plan).digest == Recipe(commit=plan.commit, profile=Profile.W8A16).digest

    assert is_as_released()
    edit_json(repo / "config.json", tie_word_embeddings=True)
    assert not is_as_released()
    manifest = Manifest.read((quantized(repo, tmp_path / "build") / "manifest.json").read_bytes())
    assert Recipe.of(manifest) == Recipe.of(check(repo).plan.build("model"))


def test_a_tensor_under_two_names_has_no_clear_meaning(repo):
    edit_weights(repo, lambda tensors: tensors.update({"_orig_mod.model.norm.weight": torch.ones(128)}))
    assert "model.norm.weight twice" in check(repo).errors[0].message
