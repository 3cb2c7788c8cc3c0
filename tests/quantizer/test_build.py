import hashlib
import json
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file

from slipway.core.errors import Code, Failure, SlipwayError
from slipway.hub.hub_repo import HubRepo
from slipway.storage.formats import Manifest
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway_quantizer.build import build
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.commands import run
from tests.support.divergence import divergence, log_probabilities, sample_tokens
from tests.support.models import FAMILIES, edit_weights, save_model
from tests.support.repos import ORDINARY, contents, quantized

pytestmark = pytest.mark.models

TOKENS = torch.arange(5, 45)[None]
MOST_DIVERGENCE = {"none": 1e-9, "w8a16": 0.001, "w8a8": 0.002, "fp8": 0.03, "w4a16": 0.15}


def from_hub(hub, published, folder, **options):
    with closing(HubRepo(published.name, "main", endpoint=hub.url)) as repo:
        build(repo, FolderStore(folder), Profile.W8A16, **options)
    return contents(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_transformers_loads_each_profile_and_agrees_with_the_original(family, tmp_path):
    source = save_model(tmp_path / "source", family)
    original = log_probabilities(source, TOKENS)
    # transformers cannot load int8 experts, which the next test covers.
    for profile in MOST_DIVERGENCE.keys() - ({"w8a8"} if family == "mixtral" else set()):
        built = quantized(source, tmp_path / profile, profile)
        assert divergence(original, log_probabilities(built, TOKENS)) < MOST_DIVERGENCE[profile], profile


def test_experts_are_quantized_as_vllm_needs_and_their_router_is_not(tmp_path):
    source = save_model(tmp_path / "source", "mixtral")
    config = json.loads((quantized(source, tmp_path / "w8a16") / "config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["weights"]["group_size"] == 128
    assert config["ignore"] == ["lm_head", r"re:.*\.gate$"]
    before = load_file(source / "model.safetensors")
    after = load_file(next(quantized(source, tmp_path / "w8a8", "w8a8").glob("*.safetensors")))
    expert, router = (f"model.layers.0.block_sparse_moe.{name}.weight" for name in ("experts.3.w2", "gate"))
    assert after[expert].dtype is torch.int8
    torch.testing.assert_close(after[expert] * after[f"{expert}_scale"], before[expert], atol=0.004, rtol=0)
    assert torch.equal(after[router], before[router])


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_repo_builds_the_same_from_the_hub_and_from_a_folder(kind, repo, tiny_llama, hub, tmp_path):
    ORDINARY[kind](repo)
    fetched = from_hub(hub, hub.publish(repo), tmp_path / "hub")
    local = contents(quantized(repo, tmp_path / "local"))
    assert fetched | {"manifest.json": b""} == local | {"manifest.json": b""}
    assert not any(name.endswith((".py", ".gguf", ".bin", ".md")) for name in fetched)
    original = log_probabilities(tiny_llama if kind == "needless auto_map" else repo, TOKENS)
    assert divergence(original, log_probabilities(tmp_path / "hub", TOKENS)) < 0.001


@pytest.mark.extended
def test_a_real_model_stays_within_its_divergence(real_build):
    source = real_model(CHAT_MODEL)
    tokens = sample_tokens(source)
    assert divergence(log_probabilities(source, tokens), log_probabilities(real_build("w8a16"), tokens)) < 0.005


def test_the_manifest_describes_every_file_and_shards_are_bounded(tiny_llama, tmp_path):
    files = contents(quantized(tiny_llama, tmp_path, shard_bytes=120_000))
    manifest = Manifest.read(files.pop("manifest.json"))
    assert {file.name: (file.size, file.sha256) for file in manifest.files} == {
        name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()
    }
    shards = [len(data) for name, data in files.items() if name.endswith(".safetensors")]
    assert len(shards) > 3
    assert max(shards) <= 120_000
    assert len(manifest.layer_errors) == 14
    assert all(0.003 < error < 0.01 for error in manifest.layer_errors.values())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).bos_token == "<s>"


def test_the_bytes_do_not_depend_on_the_number_of_threads(tmp_path, monkeypatch):
    source, builds = save_model(tmp_path / "source", intermediate_size=9216), []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        builds.append(contents(quantized(source, tmp_path / threads, "w4a16")))
    assert builds[0] == builds[1]


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_weights_that_are_not_finite_are_named_and_leave_no_build(name, value, repo, tmp_path):
    edit_weights(repo, lambda tensors: tensors[name][3, 3].fill_(value))
    with pytest.raises(SlipwayError, match=name) as raised:
        quantized(repo, tmp_path / "out")
    assert (raised.value.code, raised.value.retryable) == (Code.BAD_WEIGHTS, False)
    assert contents(tmp_path / "out").keys() == {"slipway-journal.json"}


def test_a_device_that_is_not_there_is_named_and_a_second_try_goes_on(tiny_llama, tmp_path):
    with pytest.raises(SlipwayError, match="no device cuda:99"):
        quantized(tiny_llama, tmp_path, device="cuda:99")
    assert "manifest.json" in contents(quantized(tiny_llama, tmp_path))


def test_a_corrupted_download_is_the_hubs_fault_and_its_shards_are_not_kept(hub, tiny_llama, tmp_path):
    published = hub.publish(tiny_llama, flip_byte=10_000)
    with pytest.raises(SlipwayError) as raised:
        from_hub(hub, published, tmp_path / "retried", shard_bytes=120_000)
    assert raised.value.code is Code.HUB_UNAVAILABLE
    published.flip_byte, published.drops = None, 1
    retried = from_hub(hub, published, tmp_path / "retried", shard_bytes=120_000)
    assert retried == from_hub(hub, published, tmp_path / "clean", shard_bytes=120_000)


def test_a_finished_build_is_not_made_again(hub, tiny_llama, tmp_path):
    published = hub.publish(tiny_llama)
    first = from_hub(hub, published, tmp_path)
    published.reads.clear()
    assert from_hub(hub, published, tmp_path) == first
    assert published.bytes_read < 100_000


def test_a_destination_with_other_files_is_left_alone(repo, tmp_path):
    for destination, profile in ((repo, "w8a16"), (quantized(repo, tmp_path / "built"), "fp8")):
        before = contents(destination)
        with pytest.raises(SlipwayError, match="new or empty"):
            quantized(repo, destination, profile)
        assert contents(destination) == before


def test_a_cpu_build_does_not_load_torch(tiny_llama, tmp_path):
    done = run("slipway-quantize", tiny_llama, tmp_path, "--device=cpu", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "numpy" in imported, "torch" in imported) == (0, True, False)


def test_the_program_ends_with_its_owners_exit_code_and_a_line_for_airflow(repo, tmp_path):
    good = run("slipway-quantize", repo, tmp_path / "good", "--profile", "fp8")
    assert (good.returncode, "s left" in good.stderr, "\r" in good.stderr) == (0, True, False)
    (repo / "config.json").unlink()
    bad = run("slipway-quantize", repo, tmp_path / "bad")
    assert (bad.returncode, Failure.from_log(bad.stderr).code) == (1, Code.INCOMPLETE_REPO)
    assert "Traceback" not in bad.stderr
