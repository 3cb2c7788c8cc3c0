import json
from functools import partial

import peft
import pytest
import torch
import transformers

from slipway.builds.recipe import Recipe
from slipway.core.errors import Code, SlipwayError
from slipway.hub.remote import HubRepo
from slipway_predictor.tokens import Tokens
from slipway_quantizer import workers
from tests.support.adapters import save_adapter
from tests.support.commands import run
from tests.support.models import edit_json, save_model
from tests.support.repos import contents, quantized
from tests.support.submitting import check, codes, inspect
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
    "biases": ({"attention_bias": True}, {"bias": "all"}),
    "GPT-2": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "GPT-2 with DoRA": ({"family": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
    "experts": ({"family": "mixtral"}, {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_adapter_equals_pefts_merge_and_unload(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_BLOCK_BYTES", 20_000)  # So that a tensor takes several blocks.
    base = save_model(tmp_path / "base", **KINDS[kind][0])
    expected = save_adapter(adapter := tmp_path / "adapter", base, **KINDS[kind][1]).merge_and_unload().state_dict()
    assert check(adapter).errors == ()
    inspect(adapter)
    built = quantized(adapter, tmp_path / "build", "none", base)
    found = transformers.AutoModelForCausalLM.from_pretrained(built, dtype="auto").state_dict()
    # To the last bit of a 16-bit weight, or its neighbour: peft rounds the update before it adds it.
    most = 1e-6 if kind == "fp32" else 2**-8
    torch.testing.assert_close(found, expected, rtol=2 * most, atol=most / 4)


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
