import gc
import os
import shutil
from functools import partial

import pytest
import torch

from slipway.core.errors import Code
from slipway.hub.hub_repo import HubRepo
from slipway.hub.repo import FolderRepo
from slipway.settings import Settings
from tests.support.cases import CHAT_MODEL, REWARD_MODEL
from tests.support.models import FAMILIES, edit_json, edit_weights, save_model, save_reward_model, to_pickle
from tests.support.repos import DOOMED, ORDINARY
from tests.support.submitting import check, codes
from tests.support.tokenizers import VOCABULARY

pytestmark = pytest.mark.models


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_is_accepted(family, tmp_path):
    found = check(save_model(tmp_path, family))
    assert codes(found) == (["not_quantized"] if family == "gpt2" else [])
    assert found.plan.build("model").profile == ("none" if family == "gpt2" else "w8a16")


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_repo_is_accepted(kind, repo):
    ORDINARY[kind](repo)
    assert codes(check(repo)) == (["already_quantized"] if kind == "compressed-tensors" else [])


@pytest.mark.parametrize("kind", DOOMED)
def test_a_doomed_repo_is_refused_with_what_was_found_and_what_to_do(kind, repo):
    damage, code, found = DOOMED[kind]
    damage(repo)
    [error] = check(repo).errors
    assert (error.code, error.field) == (code, "model_repo")
    assert found in error.message
    assert error.remedy


def test_a_pickle_that_would_run_code_is_refused_unrun(repo, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    to_pickle(repo, {"trap": Trap()})
    assert codes(check(repo)) == [Code.UNSUPPORTED_WEIGHTS]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("family", "labels"), [("gpt2", 2), ("llama", 1), ("bert", 1)])
def test_a_reward_model_is_stored_unquantized(family, labels, tiny_llama, tmp_path):
    found = check(tiny_llama, reward_repo=str(save_reward_model(tmp_path, family, num_labels=labels)))
    assert [(build.kind, build.profile) for build in found.plan.builds] == [("model", "w8a16"), ("reward", "none")]


def test_the_faults_of_both_repos_come_at_once(repo, tiny_llama):
    (repo / "config.json").unlink()
    found = [(error.field, error.code) for error in check(repo, reward_repo=str(tiny_llama)).errors]
    assert found == [("model_repo", Code.INCOMPLETE_REPO), ("reward_repo", Code.UNSUPPORTED_ARCHITECTURE)]


def test_a_reward_model_without_its_head_is_incomplete(tiny_llama, tmp_path):
    edit_weights(save_reward_model(tmp_path), lambda tensors: tensors.pop("score.weight"))
    assert codes(check(tiny_llama, reward_repo=str(tmp_path))) == [Code.INCOMPLETE_REPO]


def test_the_input_limit_is_lowered_to_fit_the_window(tiny_llama):
    found = check(tiny_llama, max_input_tokens=4096)
    assert codes(found) == ["input_limit_lowered"]
    assert found.plan.submission.generation_params.max_input_tokens == 2048 - 64


def test_a_window_with_no_room_for_the_cue_is_refused(repo):
    assert codes(check(repo, max_input_tokens=2)) == [Code.INVALID_SUBMISSION]
    edit_json(repo / "config.json", max_position_embeddings=64)
    assert codes(check(repo)) == [Code.INVALID_SUBMISSION]


def test_special_tokens_that_the_tokenizer_lacks_get_a_warning(tiny_llama):
    assert codes(check(tiny_llama, formatter="chatml")) == []
    [warning] = check(tiny_llama, formatter="llama3").warnings
    assert "<|eot_id|>" in warning.message


def test_a_token_without_an_embedding_is_refused_only_if_a_template_uses_it(repo):
    edit_json(repo / "tokenizer_config.json", added_tokens_decoder={str(VOCABULARY): {"content": "<pad>"}})
    assert codes(check(repo)) == ["tokens_without_embeddings"]
    assert codes(check(repo, response_template="<pad>")) == [Code.INCONSISTENT_REPO]


def test_weights_that_the_model_does_not_use_get_a_warning(repo):
    edit_weights(repo, lambda tensors: tensors.update({"v_head.weight": torch.ones(2)}))
    assert codes(check(repo)) == ["unused_weights"]


def test_more_than_the_gpus_hold_is_too_large(tiny_llama):
    assert codes(check(tiny_llama, Settings(gpu_memory_gib=0.001))) == [Code.TOO_LARGE]


@pytest.mark.parametrize(
    ("family", "shape", "profile", "platform"),
    [
        ("llama", {}, "w8a8", {"gpu_compute_capability": 10.0}),
        ("llama", {}, "fp8", {"gpu_compute_capability": 7.0}),
        ("llama", {"intermediate_size": 200}, "w4a16", {}),
        ("mixtral", {}, "w8a8", {"predictor_engine": "torch"}),
    ],
)
def test_a_profile_that_cannot_be_served_is_refused(family, shape, profile, platform, tmp_path):
    [error] = check(save_model(tmp_path, family, **shape), Settings(**platform), profile=profile).errors
    assert (error.code, error.field) == (Code.INVALID_SUBMISSION, "profile")


def test_it_reads_no_weights_and_no_extra_files(hub, repo, tmp_path):
    ORDINARY["extra files"](repo)
    large = save_model(shutil.copytree(repo, tmp_path / "large"), intermediate_size=16_384)
    published = [hub.publish(folder) for folder in (repo, large)]
    for each in published:
        assert check(each.name, open_repo=partial(HubRepo, endpoint=hub.url)).plan.build("model").commit == each.commit
    assert abs(published[0].bytes_read - published[1].bytes_read) < 100
    read = {name for name, _, _ in published[0].reads}
    assert read == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_real_repos_on_the_hub_are_accepted():
    open_repo = partial(HubRepo, endpoint=Settings().hub_endpoint, tries=6)
    found = check(
        CHAT_MODEL, open_repo=open_repo, reward_repo=REWARD_MODEL, formatter="chatml", reward_formatter="pygmalion"
    )
    assert codes(found) == []
    assert found.plan.build("model").parameters == 134_515_008
    assert codes(check("distilbert/distilgpt2", open_repo=open_repo)) == ["input_limit_lowered", "not_quantized"]


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.jinja"])
def test_native_needs_a_template_and_choosing_pygmalion_warns_of_one(place, repo):
    assert codes(check(repo, formatter="native")) == [Code.INCOMPLETE_REPO]
    if place.endswith(".json"):
        edit_json(repo / place, chat_template="{{ raise_exception('Airflow must not run this') }}")
    else:
        (repo / place).write_text("{{ raise_exception('Airflow must not run this') }}")
    assert [codes(check(repo, formatter=name)) for name in ("native", "chatml", "pygmalion")] == [
        [],
        [],
        ["own_template_unused"],
    ]


def test_preflight_leaves_garbage_collection_on_since_airflows_api_server_runs_it(tiny_llama):
    def open_repo(name, _revision):
        assert gc.isenabled()
        return FolderRepo(name)

    assert check(tiny_llama, open_repo=open_repo).errors == ()
