import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from slipway.core.errors import Code, Owner, SlipwayError
from slipway.planning.template_check import TemplateCheck
from tests.support.commands import slipway_json
from tests.support.models import edit_json, edit_weights, save_model, save_reward_model
from tests.support.repos import ORDINARY, quantized
from tests.support.submitting import check, greedy_reply, inspect
from tests.support.templates import CHATML

pytestmark = pytest.mark.models


def setting(name="config.json", **changes):
    return lambda repo: edit_json(repo / name, **changes)


def without(tensor):
    return lambda repo: edit_weights(repo, lambda tensors: tensors.pop(tensor))


def adding(tensor, *shape):
    return lambda repo: edit_weights(repo, lambda tensors: tensors.update({tensor: torch.ones(shape)}))


UNSEEN_AT_PREFLIGHT = {
    "activation": ("llama", setting(hidden_act="nonsense"), Code.INCONSISTENT_REPO, "nonsense"),
    "rope": ("llama", setting(rope_parameters={"rope_type": "llama3"}), Code.INCONSISTENT_REPO, "factor"),
    "forward pass": ("gptj", setting(rotary_dim=64), Code.INCONSISTENT_REPO, "cannot run"),
    "mixed layers": (
        "gemma2",
        setting(layer_types=["sliding_attention", "full_attention"] * 2),
        Code.INCONSISTENT_REPO,
        "layer_types",
    ),
    "stray bias": ("mistral", adding("model.layers.0.mlp.up_proj.bias", 256), Code.INCONSISTENT_REPO, "up_proj.bias"),
    "missing bias": ("gpt_neox", without("gpt_neox.layers.1.attention.dense.bias"), Code.INCOMPLETE_REPO, "dense.bias"),
    "a size of its own": (
        "gpt_neox",
        adding("gpt_neox.layers.1.attention.query_key_value.weight", 256, 128),
        Code.INCONSISTENT_REPO,
        "384",
    ),
    "tokenizer": ("llama", setting("tokenizer_config.json", eos_token=7), Code.INCONSISTENT_REPO, "tokenizer"),
}


@pytest.mark.parametrize("kind", UNSEEN_AT_PREFLIGHT)
def test_what_only_transformers_can_see_is_refused_with_its_words(kind, tmp_path):
    family, damage, code, said = UNSEEN_AT_PREFLIGHT[kind]
    damage(save_model(tmp_path, family))
    assert check(tmp_path).errors == ()
    with pytest.raises(SlipwayError, match=said) as raised:
        inspect(tmp_path)
    assert raised.value.code is code


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_repo_passes_and_none_of_its_code_is_run(kind, repo):
    ORDINARY[kind](repo)
    assert inspect(repo) is None


@pytest.mark.parametrize("family", ["gpt2", "bert", "roberta"])
def test_a_reward_model_is_inspected_as_a_classifier(family, tmp_path):
    inspect(save_reward_model(tmp_path, family, pad_token_id=1))
    edit_json(tmp_path / "config.json", hidden_act="nonsense", activation_function="nonsense")
    with pytest.raises(SlipwayError, match="nonsense"):
        inspect(tmp_path)


GONE = object()
VALUES = st.sampled_from(
    [GONE, None, True, False, 0, 1, 2, 3, -1, 64, 10**6, 0.5, 2.0, "", "gelu", "<s>", "<x>", [], [1], {}]
)
KEYS = {
    "config.json": [
        "head_dim",
        "sliding_window",
        "rope_scaling",
        "rope_theta",
        "layer_types",
        "quantization_config",
        "torch_dtype",
    ],
    "generation_config.json": ["pad_token_id", "temperature", "top_k", "do_sample", "max_length"],
    "tokenizer_config.json": [
        "add_bos_token",
        "add_eos_token",
        "pad_token",
        "unk_token",
        "model_max_length",
        "added_tokens_decoder",
    ],
    "tokenizer.json": [],
}
RENAMES = ["module.{}", "_orig_mod.{}", "model.{}", "{}.old", "extra"]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return [
        save_model(tmp_path_factory.mktemp(name), name) for name in ("llama", "qwen3", "mixtral", "gemma2", "gpt_neox")
    ]


def mutate(repo, draw):
    if (name := draw(st.sampled_from(["config.json", "config.json", *KEYS, "weights"]))) != "weights":
        values = json.loads((repo / name).read_text())
        values[draw(st.sampled_from(sorted({*values, *KEYS[name]})))] = draw(VALUES)
        (repo / name).write_text(json.dumps({key: value for key, value in values.items() if value is not GONE}))
        return

    def rename(tensors):
        chosen = draw(st.sampled_from([sorted(tensors), *([each] for each in sorted(tensors))]))
        pattern = draw(st.sampled_from(RENAMES))
        tensors.update({pattern.format(each): tensors.pop(each) for each in chosen})

    edit_weights(repo, rename)


@settings(max_examples=120)
@given(st.data())
@pytest.mark.extended
def test_whatever_is_accepted_loads_and_replies(sound, data):
    with tempfile.TemporaryDirectory() as scratch:
        repo = shutil.copytree(data.draw(st.sampled_from(sound)), Path(scratch, "repo"))
        for _ in range(data.draw(st.integers(1, 2))):
            mutate(repo, data.draw)
        refusal = None
        try:
            check(repo, max_input_tokens=32, max_output_tokens=12).accepted()
            inspect(repo)
        except SlipwayError as error:
            refusal = error
        event("refused" if refusal else "accepted")
        if refusal:
            assert refusal.code.owner is Owner.SUBMITTER
        else:
            assert isinstance(greedy_reply(quantized(repo, Path(scratch, "build"))), str)


@pytest.mark.parametrize(
    ("template", "code", "cause"),
    [
        (None, Code.INCOMPLETE_REPO, "no chat template"),
        ("{% for m in messages %}", Code.INCONSISTENT_REPO, "TemplateSyntaxError"),
        ("{{ raise_exception('needs a persona') if not persona }}" + CHATML, Code.INCONSISTENT_REPO, "needs a persona"),
        ("{{ messages.__class__.__mro__ }}", Code.INCONSISTENT_REPO, "unsafe"),
        ("{{ 'x' * 2 ** 40 }}", Code.INCONSISTENT_REPO, "MiB"),
        ("Hello", Code.INCONSISTENT_REPO, "leaves the user's message out"),
        ("x" * 300 + CHATML, Code.INVALID_SUBMISSION, "template alone"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_native_template_that_is_missing_or_fails_is_refused(template, code, cause, repo):
    edit_json(repo / "tokenizer_config.json", chat_template=template)
    with pytest.raises(SlipwayError, match=cause) as raised:
        inspect(repo, template=TemplateCheck(variables={}, max_input_tokens=200))
    assert raised.value.code is code


@pytest.mark.extended
def test_the_command_tries_a_native_template_with_the_submitters_variables(repo):
    edit_json(repo / "tokenizer_config.json", chat_template="{{ raise_exception(why) if why }}" + CHATML)
    conf = {"model_repo": str(repo), "formatter": "native", "chat_template_kwargs": {"why": "$(HOME) {{ 7 * 7 }}"}}
    code, found = slipway_json("preflight", "-", stdin=json.dumps(conf))
    assert (code, "$(HOME) {{ 7 * 7 }}" in found["errors"][0]["message"]) == (1, True)
