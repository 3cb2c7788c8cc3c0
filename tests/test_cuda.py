"""The CUDA paths against the CPU's. With a GPU, the other tests of the quantizer and the predictor use it too."""

import asyncio

import pytest
import torch

from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import preset
from slipway.chat.prompts.pieces import MarkedText
from slipway.planning.builds.texts import PROBE
from slipway.settings import GateSettings
from slipway.storage.formats import Manifest, Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.requests import Call
from slipway_predictor.reward import RewardModel
from tests.support.divergence import divergence
from tests.support.models import FAMILIES, save_model, save_reward_model
from tests.support.predicting import torch_predictor
from tests.support.repos import contents, quantized

pytestmark = [pytest.mark.models, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_gpu_builds_the_same_bytes_as_a_cpu(dtype, tmp_path):
    # Each of its widest layers takes several of a GPU's blocks.
    source = save_model(tmp_path / "source", hidden_size=1024, intermediate_size=9216, dtype=dtype)
    for profile in ("w8a16", "w8a8", "fp8", "w4a16", "none"):
        on_cpu, on_gpu = (
            contents(quantized(source, tmp_path / f"{profile}-{device}", profile, device=device))
            for device in ("cpu", "cuda")
        )
        # The errors that it reports are sums of floats, which a GPU adds in another order.
        errors = [Manifest.read(build.pop("manifest.json")).layer_errors for build in (on_cpu, on_gpu)]
        assert [name for name in on_cpu if on_cpu[name] != on_gpu[name]] == [], profile
        assert errors[1] == pytest.approx(errors[0], abs=2e-5), profile


@torch.no_grad()
def decoded(folder, device):
    """Log-probabilities after a prompt and after each of three steps, in which a candidate drops out."""
    decoder = TorchEngine(folder, GenerationParams(), device).decoder
    logits = [decoder.prefill(torch.arange(5, 45, device=device), 3, 4)]
    logits += [decoder.step(torch.arange(first, first + 3, device=device)) for first in (50, 60)]
    decoder.keep(torch.tensor([0, 2], device=device))
    logits += [decoder.step(torch.tensor([70, 71], device=device))]
    return torch.cat(logits).float().cpu().log_softmax(1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_decodes_each_profile_as_a_cpu_does(family, dtype, tmp_path):
    source = save_model(tmp_path / "source", family, dtype=dtype)
    for profile in {"w8a16", "w8a8", "fp8", "w4a16", "none"} - ({"w8a8"} if family == "mixtral" else set()):
        folder = quantized(source, tmp_path / profile, profile)
        assert divergence(decoded(folder, CPU), decoded(folder, CUDA)) < 0.01, profile


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_gpu_ranks_candidates_as_a_cpu_does(family, tiny_llama, tmp_path):
    params = GenerationParams(top_p=0.9, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.5, best_of=6)
    spec = Spec(service="chat", model_uri="m", formatter=preset(), generation_params=params)
    folder = save_reward_model(tmp_path, family)
    reward = RewardModel(folder, CUDA, preset())
    reward.warm_up(params.window, params.candidates)
    prediction = asyncio.run(torch_predictor(tiny_llama, spec, CUDA, reward=reward).predict(EXAMPLE_CHAT, Call(params)))
    prompt = prediction.reward_input.removesuffix(prediction.model_output)
    expected = RewardModel(folder, CPU, preset()).score(
        [MarkedText.from_template(prompt + each.text) for each in prediction.candidates]
    )
    assert len(expected) == 6
    assert [candidate.score for candidate in prediction.candidates] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gpu_calibrates_and_measures_as_well_as_a_cpu(family, tmp_path):
    source = save_model(tmp_path / "source", family)
    builds = [
        quantized(source, tmp_path / device, "w4a16", device=device, calibrate=True, measure=True)
        for device in ("cpu", "cuda")
    ]
    on_cpu, on_gpu = (Manifest.read(contents(build)["manifest.json"]).measurements for build in builds)
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.2)
    for device, most_drift in ((CPU, 0.02), (CUDA, GateSettings().max_drift)):
        engine = TorchEngine(builds[1], GenerationParams(), device)
        served = [each.logprob for each in asyncio.run(engine.logprobs(Tokens(source).encode(PROBE)[:512], 0))]
        assert (torch.tensor(served) - torch.tensor(on_gpu.logprobs)).abs().mean() < most_drift
