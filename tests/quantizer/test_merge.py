import json
import shutil
from copy import deepcopy
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import HubRepo
from slipway.planning.builds.recipe import Recipe
from slipway_modeling.tokens import Tokens
from slipway_quantizer.streaming import pipeline
from tests.support.adapters import save_adapter
from tests.support.commands import run
from tests.support.models import edit_json, edit_weights, save_model
from tests.support.repos import contents, quantized
from tests.support.submitting import check, codes, inspect
from tests.support.templates import CHATML
from tests.support.tokenizers import VOCABULARY

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning")]

TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
# The base's options, and the adapter's.
KINDS = {
    "plain": ({}, {"lora_alpha": 16}),
    "fp16": ({"dtype": torch.float16}, {}),
    "fp32": ({"dtype": torch.float32}, {}),
    "rsLoRA": ({}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3, "up_proj": 40}}),
    "DoRA": ({}, {"use_dora": True}),
    "saved modules": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "embeddings": ({}, {"target_modules": ["q_proj", *ENDS]}),
    "DoRA on embeddings": ({}, {"target_modules": ENDS, "use_dora": True}),
    "added tokens": ({}, {"added_tokens": 3, "modules_to_save": ENDS}),
    "added tokens, with LoRA": ({}, {"added_tokens": 3, "target_modules": ENDS}),
    "trainable tokens": ({}, {"added_tokens": 2, "trainable_token_indices": [7, VOCABULARY + 1]}),
    "tied": (TIED, {}),
    "tied, with its head saved": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied, with added tokens": (TIED, {"added_tokens": 3, "modules_to_save": ENDS}),
    "tied, with trainable tokens": (TIED, {"trainable_token_indices": [7]}),
    "tied, with a LoRA on its head": (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "tied, with a LoRA on its embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, with a LoRA on each": (TIED, {"target_modules": ENDS}),
    "tied, with DoRA on each": (TIED, {"target_modules": ENDS, "use_dora": True}),
    "tied, with tied LoRAs": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, with tied copies": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, with added tokens and a LoRA on each": (TIED, {"added_tokens": 3, "target_modules": ENDS}),
    "biases": ({"attention_bias": True}, {"bias": "all"}),
    "GPT-2": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "GPT-2 with DoRA": ({"family": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "experts": ({"family": "mixtral"}, {"target_modules": ["q_proj", "o_proj"]}),
}


@torch.no_grad()
def distance(found, expected):
    """Between two models' logits, as a share of the second's."""
    found, expected = (model.float().eval()(input_ids=torch.arange(5, 95)[None]).logits for model in (found, expected))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_adapter_computes_what_pefts_model_does(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_BLOCK_BYTES", 20_000)  # So that a tensor takes several blocks.
    base = save_model(tmp_path / "base", **KINDS[kind][0])
    trained = save_adapter(adapter := tmp_path / "adapter", base, **KINDS[kind][1])
    assert check(adapter).errors == ()
    inspect(adapter)
    built = transformers.AutoModelForCausalLM.from_pretrained(quantized(adapter, tmp_path / "build", "none", base))
    if not built.config.tie_word_embeddings and KINDS[kind][0] is TIED:
        assert "untied" in check(adapter).plan.build("model").repairs  # So no build from a tied merge is reused.
    else:
        # To the last bit of a 16-bit weight, or its neighbour: peft rounds the update before it adds it.
        most, merged = 1e-6 if kind == "fp32" else 2**-8, deepcopy(trained).merge_and_unload()
        torch.testing.assert_close(built.state_dict(), merged.state_dict(), rtol=2 * most, atol=most / 4)
    assert distance(built, trained) < (1e-4 if kind == "fp32" else 0.02)


def test_quantizing_while_merging_gives_the_bytes_of_quantizing_afterwards(tiny_llama, tmp_path):
    save_adapter(adapter := tmp_path / "adapter", tiny_llama)
    at_once = quantized(adapter, tmp_path / "at once", "w4a16", tiny_llama)
    afterwards = quantized(
        quantized(adapter, tmp_path / "merged", "none", tiny_llama), tmp_path / "afterwards", "w4a16"
    )
    weights = [
        {name: data for name, data in contents(each).items() if "safetensors" in name} for each in (at_once, afterwards)
    ]
    assert weights[0] == weights[1]


def test_the_program_finds_the_base_and_takes_the_adapters_tokenizer(tiny_llama, tmp_path):
    save_adapter(tmp_path / "adapter", tiny_llama, added_tokens=2, modules_to_save=ENDS)
    assert run("slipway-quantize", tmp_path / "adapter", tmp_path / "build").returncode == 0
    assert Tokens(tmp_path / "build").encode("<|new_1|>") == [0, VOCABULARY + 1]
    assert json.loads((tmp_path / "build/manifest.json").read_text())["base_repo"] == str(tiny_llama)


def test_an_adapter_on_the_hub_cannot_name_a_folder_and_base_repo_overrides_it(hub, tiny_llama, tmp_path):
    save_adapter(tmp_path, tiny_llama)
    on_hub, adapter = partial(check, open_repo=partial(HubRepo, endpoint=hub.url)), hub.publish(tmp_path).name
    [error] = on_hub(adapter).errors
    assert (error.field, "not a repo on the Hub" in error.message) == ("base_repo", True)
    assert on_hub(adapter, base_repo="acme/nothing").errors[0].field == "base_repo"
    bases = [hub.publish(tiny_llama) for _ in range(2)]
    plans = [on_hub(adapter, base_repo=f"https://huggingface.co/{base.name}").plan.build("model") for base in bases]
    assert [plan.base_commit for plan in plans] == [base.commit for base in bases]
    assert Recipe.of(plans[0]).digest != Recipe.of(plans[1]).digest
    assert codes(on_hub(bases[0].name, base_repo=bases[1].name)) == ["unused_field"]
    [swapped] = on_hub(bases[0].name, base_repo=adapter).errors
    assert (swapped.field, "Swap" in swapped.remedy) == ("base_repo", True)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.IA3Config(), "IA3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (peft.AdaLoraConfig(total_step=9), "ADALORA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PROMPT_TUNING"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "replicates layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_adapter_is_refused_by_name(config, named, tiny_llama, tmp_path):
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), config).save_pretrained(tmp_path)
    [error] = check(tmp_path).errors
    assert (error.code, named in error.message) == (Code.UNSUPPORTED_WEIGHTS, True)


def test_a_base_that_does_not_fit_or_is_quantized_is_refused(tiny_llama, tmp_path):
    save_adapter(adapter := tmp_path / "adapter", tiny_llama)
    for base, said in (
        (save_model(tmp_path / "wider", intermediate_size=512), "does not fit its base"),
        (save_model(tmp_path / "shallower", num_hidden_layers=1), "the base has no model.layers.1"),
        (quantized(tiny_llama, tmp_path / "quantized"), "is quantized"),
        (adapter, "is an adapter too"),
    ):
        assert said in check(adapter, base_repo=str(base)).errors[0].message


def edit_adapter(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(dict(change(name, tensor.clone()) for name, tensor in load_file(file).items()), file)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module.", "_fsdp_wrapped_module."])
def test_an_adapter_that_was_saved_inside_a_wrapper_is_merged(tiny_llama, prefix, tmp_path):
    trained = save_adapter(adapter := tmp_path / "adapter", tiny_llama)
    edit_adapter(adapter, lambda name, tensor: (prefix + name, tensor))
    build = quantized(adapter, tmp_path / "build", "none", tiny_llama)
    assert distance(transformers.AutoModelForCausalLM.from_pretrained(build), trained) < 0.02


@pytest.mark.parametrize(
    "damage",
    [
        lambda name, tensor: (name, tensor.flatten()),
        lambda name, tensor: (name, tensor[:0]),
        lambda name, tensor: (name, tensor[:1] if "lora_A" in name else tensor),
        lambda name, tensor: (name.replace("base_model.model.model", "optimizer"), tensor),
    ],
    ids=["flattened", "emptied", "of two ranks", "renamed"],
)
def test_a_damaged_adapter_is_not_told_that_its_base_is_wrong(tiny_llama, damage, tmp_path):
    save_adapter(tmp_path, tiny_llama)
    edit_adapter(tmp_path, damage)
    [error] = check(tmp_path).errors
    assert ("adapter_model.safetensors" in error.message, "base_repo" in error.remedy) == (True, False)


def test_a_trainers_folder_is_told_of_its_newest_checkpoint(hub, tiny_llama, tmp_path):
    for name in ("checkpoint-500", "checkpoint-1000", "runs"):
        shutil.copytree(tiny_llama, tmp_path / name)
    on_hub = check(hub.publish(tmp_path).name, open_repo=partial(HubRepo, endpoint=hub.url))
    for [error] in (check(tmp_path).errors, on_hub.errors):
        assert "checkpoint-1000/" in error.remedy


def test_a_pattern_that_would_backtrack_for_ever_is_only_a_pattern(tiny_llama, tmp_path):
    save_adapter(tmp_path, tiny_llama)
    edit_json(tmp_path / "adapter_config.json", alpha_pattern={"(.*)*(.*)*(.*)*x": 1})
    assert codes(check(tmp_path)) == []


def test_an_adapter_that_overflowed_is_named(tiny_llama, tmp_path):
    model = save_adapter(adapter := tmp_path / "adapter", tiny_llama)
    model.get_submodule("base_model.model.model.layers.1.mlp.up_proj.lora_B.default").weight.data[0, 0] = torch.nan
    model.save_pretrained(adapter)
    with pytest.raises(SlipwayError, match=r"up_proj\.lora_B") as raised:
        quantized(adapter, tmp_path / "build", base=tiny_llama)
    assert raised.value.code is Code.BAD_WEIGHTS


def test_a_lora_on_a_tied_head_is_refused_by_its_cause_if_no_copy_was_saved(tmp_path):
    trained = save_adapter(tmp_path / "first", save_model(tmp_path / "base", **TIED), target_modules=["lm_head"])
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    [error] = check(tmp_path / "adapter").errors
    assert ("tied" in error.message, "save_embedding_layers=True" in error.remedy) == (True, True)
    save_adapter(tmp_path / "resized", tmp_path / "base", target_modules=["lm_head"], added_tokens=3)
    assert "tied" in check(tmp_path / "resized").errors[0].message


def test_an_adapter_beside_whole_weights_is_applied_as_transformers_applies_it(hub, repo, tiny_llama, tmp_path):
    trained = save_adapter(repo, tiny_llama)
    assert run("slipway-quantize", repo, tmp_path / "build", "--profile=none").returncode == 0
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert distance(load(tmp_path / "build"), load(repo)) < 0.02 < distance(load(tiny_llama), trained)
    assert "adapter" in check(repo).warnings[0].message
    assert "adapter" in check(tiny_llama, reward_repo=str(repo)).errors[0].message

    # On the Hub its base is the one that it names, and this one names a folder.
    on_hub, published = partial(check, open_repo=partial(HubRepo, endpoint=hub.url)), hub.publish(repo)
    [error] = on_hub(published.name).errors
    assert (error.field, "merged in already" in error.remedy) == ("base_repo", True)
    assert on_hub(published.name, base_repo=published.name).plan.build("model").base_commit == published.commit


@pytest.mark.parametrize("where", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_and_a_generation_config_beside_an_adapter_win_over_its_bases(repo, where, tmp_path):
    (repo / "chat_template.jinja").write_text("{{ messages[0].content }}")
    save_adapter(adapter := tmp_path / "adapter", repo)
    before = Recipe.of(check(adapter).plan.build("model"))
    if where == "chat_template.jinja":
        (adapter / where).write_text(CHATML)
    else:
        edit_json(shutil.copy(repo / where, adapter / where), chat_template=CHATML)
    transformers.GenerationConfig(eos_token_id=[1, 3], do_sample=True, top_p=0.5).save_pretrained(adapter)
    plan, tokens = check(adapter).plan, Tokens(quantized(adapter, tmp_path / "build", "none", repo))
    assert (tokens.chat_template, tokens.end_ids, plan.submission.generation_params.top_p) == (CHATML, {1, 3}, 0.5)
    assert Recipe.of(plan.build("model")) != before


def test_a_lora_on_every_layer_of_a_multimodal_base_computes_what_pefts_model_does(repo, tmp_path):
    text = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": VOCABULARY, "initializer_range": 0.2}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14, "vision_use_head": False}
    images = {"mm_tokens_per_image": 4, "boi_token_index": 381, "eoi_token_index": 382, "image_token_index": 383}
    gemma = transformers.Gemma3ForConditionalGeneration
    gemma(transformers.Gemma3Config(text_config=text, vision_config=vision, **images)).save_pretrained(repo)
    trained = save_adapter(adapter := tmp_path / "adapter", repo, auto=gemma)
    assert any("vision_tower" in name and "lora_A" in name for name in trained.state_dict())
    assert distance(gemma.from_pretrained(quantized(adapter, tmp_path / "build", "none", repo)), trained) < 1e-4


def as_bitsandbytes(base):
    edit_weights(base, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.weight.absmax": torch.ones(4)}))
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (as_bitsandbytes, "bitsandbytes"),
        (lambda base: (base / "model.safetensors").rename(base / "model.gguf"), "GGUF"),
    ],
    ids=["4 bits", "GGUF"],
)
def test_a_base_that_cannot_be_merged_into_is_refused_with_base_repo_as_the_remedy(
    repo, tiny_llama, spoil, cause, tmp_path
):
    save_adapter(adapter := tmp_path / "adapter", repo)
    spoil(repo)
    [error] = check(adapter).errors
    assert (error.field, cause in error.message, "base_repo" in error.remedy) == ("base_repo", True, True)
    assert check(adapter, base_repo=str(tiny_llama)).errors == ()
