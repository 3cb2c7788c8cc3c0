"""Builds that run the model: calibrated and measured ones."""

import json
import logging
import re
import shutil
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file

from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import HubRepo
from slipway.planning.builds.estimates import MEASURED_TOKENS
from slipway.planning.builds.recipe import Recipe
from slipway.planning.builds.texts import PROBE, calibration_texts
from slipway.storage.formats import Manifest
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway_modeling.loader import load_model
from slipway_modeling.tokens import Tokens
from slipway_quantizer.build import build
from slipway_quantizer.layerwise import gptq
from slipway_quantizer.layerwise.samples import token_rows
from tests.support.cases import CHAT_MODEL, real_model
from tests.support.commands import run
from tests.support.divergence import divergence, held_out_texts, log_probabilities, sample_tokens
from tests.support.launches import Launches
from tests.support.models import edit_json, edit_weights, save_model
from tests.support.repos import ORDINARY, contents, quantized
from tests.support.serving import eventually

pytestmark = pytest.mark.models


def manifest_of(folder):
    return Manifest.read((folder / "manifest.json").read_bytes())


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {
        name: each.flatten().view(torch.uint8).numpy().tobytes()
        for file in files
        for name, each in load_file(file).items()
    }


def rows_of(texts, folder, most):
    return token_rows(texts, Tokens(folder), length=512, most=most)


@pytest.mark.extended
def test_calibration_keeps_a_real_models_first_layers_much_closer_on_chat_that_it_has_not_seen(tmp_path):
    """`make bench ONLY=calibration` does the same with whole models."""
    source = shutil.copytree(real_model(CHAT_MODEL), tmp_path / "source")
    edit_json(source / "config.json", num_hidden_layers=4)
    edit_weights(
        source, lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(r"\.([4-9]|\d\d)\.", name)]
    )
    original = log_probabilities(source, tokens := sample_tokens(source))
    builds = (quantized(source, tmp_path / str(flag), "w4a16", calibrate=flag) for flag in (False, True))
    rounded, calibrated = (divergence(original, log_probabilities(each, tokens)) for each in builds)
    assert calibrated < 0.65 * rounded


@pytest.mark.parametrize("family", ["llama", "mixtral", "gptj"])
@pytest.mark.parametrize("profile", ["w8a16", "w4a16"])
def test_the_measurements_are_what_transformers_finds_for_the_stored_build(family, profile, tmp_path):
    source = save_model(tmp_path / "source", family)
    built = quantized(source, tmp_path / "build", profile, calibrate=profile == "w4a16", measure=True)
    measured, tokenizer = manifest_of(built).measurements, transformers.AutoTokenizer.from_pretrained(source)
    probe = tokenizer(PROBE, return_tensors="pt").input_ids[:, :MEASURED_TOKENS]
    kl = divergence(log_probabilities(source, probe), log_probabilities(built, probe))
    assert measured.kl == pytest.approx(kl, rel=0.15)
    expected = log_probabilities(built, probe)[0, :-1].gather(1, probe[0, 1:, None]).flatten()
    assert (torch.tensor(measured.logprobs) - expected).abs().mean() < 0.02


@pytest.mark.parametrize("profile", list(Profile))
def test_measuring_changes_no_tensor_and_not_the_recipe(profile, tiny_llama, tmp_path):
    plain, measured = (quantized(tiny_llama, tmp_path / str(flag), profile, measure=flag) for flag in (False, True))
    assert tensors_of(plain) == tensors_of(measured)
    assert Recipe.of(manifest_of(plain)) == Recipe.of(manifest_of(measured))
    assert manifest_of(measured).layer_errors == pytest.approx(manifest_of(plain).layer_errors, rel=0.02)
    assert not {"measurements", "calibration"} & json.loads((plain / "manifest.json").read_text()).keys()


@pytest.mark.parametrize("kind", sorted(ORDINARY.keys() - {"compressed-tensors"}))
def test_an_ordinary_repo_is_measured(kind, repo, tmp_path):
    ORDINARY[kind](repo)
    assert 0 < manifest_of(quantized(repo, tmp_path / "build", measure=True)).measurements.kl < 0.001


def test_a_calibrated_build_has_the_same_layout_and_another_recipe(tiny_llama, tmp_path):
    plain, calibrated = (quantized(tiny_llama, tmp_path / str(flag), "w4a16", calibrate=flag) for flag in (False, True))
    sizes = [{name: len(data) for name, data in tensors_of(each).items()} for each in (plain, calibrated)]
    assert sizes[0] == sizes[1]
    assert contents(plain)["config.json"] == contents(calibrated)["config.json"]
    assert Recipe.of(manifest_of(plain)).digest != Recipe.of(manifest_of(calibrated)).digest


def test_an_expert_that_gets_no_token_is_calibrated_too(tmp_path, caplog):
    source = save_model(tmp_path / "source", "mixtral", num_hidden_layers=1)
    # With equal scores, every token goes to the same two experts.
    edit_weights(source, lambda tensors: tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_())
    original, inputs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    original.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, 1)))
    original(rows_of(held_out_texts(), source, 1024))

    @torch.no_grad()
    def each_experts_output(model):
        experts, [x] = model.model.layers[0].mlp.experts, inputs
        routes = (torch.full((len(x), 1), number) for number in range(experts.num_experts))
        return torch.stack([experts(x, chosen, torch.ones(len(x), 1)) for chosen in routes])

    with caplog.at_level(logging.INFO):
        builds = [quantized(source, tmp_path / str(flag), "w4a16", calibrate=flag) for flag in (False, True)]
    loaded = (load_model(transformers.AutoModelForCausalLM, each, torch.device("cpu")) for each in builds)
    expected = each_experts_output(original)
    rounded, calibrated = ((each_experts_output(each) - expected).norm(dim=(1, 2)) for each in loaded)
    assert (calibrated < rounded).all(), (calibrated, rounded)
    assert "Rounding" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_matrix_whose_inputs_overflow_is_rounded_as_without_calibration(dtype, tmp_path, monkeypatch, caplog):
    source = save_model(tmp_path / "source", "mixtral", dtype=dtype)
    monkeypatch.setattr(gptq, "hessian", lambda x, _: torch.full((len(x), x.shape[2], x.shape[2]), torch.nan))
    with caplog.at_level(logging.INFO):
        builds = [quantized(source, tmp_path / str(flag), "w4a16", calibrate=flag) for flag in (False, True)]
    assert tensors_of(builds[0]) == tensors_of(builds[1])
    assert "got no finite input" in caplog.text


def test_eight_times_the_experts_take_at_most_twice_the_calls(tmp_path):
    def calls(experts):
        sizes = {"num_hidden_layers": 1, "num_local_experts": experts, "hidden_size": 256, "intermediate_size": 256}
        source = save_model(tmp_path / f"source-{experts}", "mixtral", **sizes)
        with Launches() as launches:
            quantized(source, tmp_path / f"build-{experts}", "w4a16", device="cpu", calibrate=True)
        return launches.count

    assert calls(32) <= 2 * calls(4)


@pytest.fixture(autouse=True)
def one_lane(monkeypatch):
    """So that shards are made in order. `test_lanes.py` has several."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


class KilledError(BaseException):
    pass


class Dying(FolderStore):
    def __init__(self, folder, lives):
        super().__init__(folder)
        self.lives, self.made = lives, []

    def create(self, name):
        if name.endswith(".safetensors"):
            if len(self.made) == self.lives:
                raise KilledError
            self.made.append(name)
        return super().create(name)


@pytest.mark.parametrize(("family", "shard_bytes"), [("llama", 10**9), ("mixtral", 150_000)])
def test_a_killed_build_resumes_from_the_hub_and_ends_with_the_same_bytes(family, shard_bytes, hub, tmp_path):
    """The small shards end amid a layer's experts."""
    published = hub.publish(save_model(tmp_path / "source", family, num_hidden_layers=4, max_shard_size="400KB"))

    def attempt(name, lives=99):
        with closing(HubRepo(published.name, "main", endpoint=hub.url)) as repo:
            store = Dying(tmp_path / name, lives)
            build(repo, store, Profile.W4A16, shard_bytes=shard_bytes, calibrate=True, measure=True)
        return store.made

    whole = attempt("whole")
    with pytest.raises(KilledError):
        attempt("resumed", lives=3)
    assert attempt("resumed") == whole[3:]
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.parametrize("damage", [0x01, 0xFF], ids=["slightly", "to NaN"])
def test_no_shard_of_a_damaged_download_is_kept_and_the_submitter_is_not_blamed(damage, tiny_llama, hub, tmp_path):
    class Damaging(HubRepo):
        def read_into(self, name, start, buffer):
            super().read_into(name, start, buffer)
            if len(buffer) == self.files[name].size > 100_000:
                buffer[-2000:-1996] = bytes([damage] * 4)

    name = hub.publish(tiny_llama).name
    with closing(Damaging(name, "main", endpoint=hub.url)) as repo, pytest.raises(SlipwayError) as raised:
        build(repo, FolderStore(tmp_path / "resumed"), Profile.W8A16, measure=True)
    assert raised.value.code is Code.HUB_UNAVAILABLE
    with closing(HubRepo(name, "main", endpoint=hub.url)) as repo:
        for folder in ("resumed", "whole"):
            build(repo, FolderStore(tmp_path / folder), Profile.W8A16, measure=True)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_a_layer_is_built_while_later_ones_still_download(hub, tmp_path):
    source = save_model(tmp_path / "source", num_hidden_layers=12, intermediate_size=8192)  # Ten ranges.
    store, last_ranges = Dying(tmp_path / "build", 99), []

    class Slow(HubRepo):
        def read_into(self, name, start, buffer):
            if len(buffer) > 1 << 22 and start == 8 * len(buffer):  # It holds part of the layers 8 and 9.
                last_ranges.append(eventually(lambda: len(store.made) > 4, 60))
            super().read_into(name, start, buffer)

    with closing(Slow(hub.publish(source).name, "main", endpoint=hub.url)) as repo:
        assert build(repo, store, Profile.W8A16, measure=True).measurements
    assert last_ranges == [True]


@pytest.mark.parametrize("measure", [True, False])
def test_a_build_that_was_begun_with_measuring_the_other_way_starts_again(measure, tiny_llama, hub, tmp_path):
    with closing(HubRepo(hub.publish(tiny_llama).name, "main", endpoint=hub.url)) as repo:
        with pytest.raises(KilledError):
            build(repo, Dying(tmp_path / "resumed", 2), Profile.W8A16, shard_bytes=120_000, measure=not measure)
        for name in ("resumed", "whole"):
            build(repo, FolderStore(tmp_path / name), Profile.W8A16, shard_bytes=120_000, measure=measure)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_weights_that_are_not_finite_are_named(repo, tmp_path):
    edit_weights(repo, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3, 3].fill_(float("nan")))
    with pytest.raises(SlipwayError, match="up_proj") as raised:
        quantized(repo, tmp_path / "out", "w4a16", calibrate=True)
    assert raised.value.code is Code.BAD_WEIGHTS


def test_chats_are_in_the_repos_own_template_unless_that_fails(repo, tmp_path):
    def text_with(template):
        edit_json(
            (folder := shutil.copytree(repo, tmp_path / str(len(template)))) / "tokenizer_config.json",
            chat_template=template,
        )
        return transformers.AutoTokenizer.from_pretrained(folder).decode(
            rows_of(calibration_texts(), folder, 8192).flatten()
        )

    assert "[[assistant]]" in text_with("{% for m in messages %}[[{{ m.role }}]]{{ m.content }}{% endfor %}")
    assert "\nAssistant: " in text_with("{{ raise_exception('no') }}")


def test_calibration_has_not_seen_the_texts_that_builds_are_measured_on():
    def phrases(*texts):
        words = " ".join(texts).split()
        return set(zip(*(words[start:] for start in range(8)), strict=False))

    seen, held_out = (
        [*(turn for chat in each.chats for turn in chat), *each.documents]
        for each in (calibration_texts(), held_out_texts())
    )
    assert not phrases(*seen) & phrases(*held_out, PROBE)


def test_the_program_takes_both_flags_and_calibrates_only_w4a16(tiny_llama, tmp_path):
    wrong = run("slipway-quantize", tiny_llama, tmp_path, "--calibrate")
    assert (wrong.returncode, "--profile w4a16" in wrong.stderr) == (2, True)
    done = run("slipway-quantize", tiny_llama, tmp_path, "--profile=w4a16", "--calibrate", "--measure")
    assert (done.returncode, "KL divergence" in done.stderr) == (0, True), done.stderr
    assert manifest_of(tmp_path).calibration
