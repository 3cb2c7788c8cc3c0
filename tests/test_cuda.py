"""The CUDA paths against the CPU's. With a GPU, the other tests of the quantizer and the predictor use it too.

Without one, a CPU that computes in 16 bits takes its place, so that these tests cannot rot.
"""

import asyncio
import statistics
from contextlib import contextmanager

import pytest
import torch

from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import preset
from slipway.chat.prompts.pieces import MarkedText
from slipway.planning.builds.estimates import MEASURED_TOKENS
from slipway.planning.builds.texts import PROBE
from slipway.settings import GateSettings
from slipway.storage.formats import Manifest, Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling import loader
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.requests import Call
from slipway_predictor.reward import RewardModel
from tests.support.divergence import divergence
from tests.support.models import FAMILIES, save_model, save_reward_model
from tests.support.predicting import torch_predictor
from tests.support.repos import contents, quantized

pytestmark = pytest.mark.models

CPU, GPU = torch.device("cpu"), torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def as_a_gpu():
    """Models that are loaded within it compute in a GPU's type."""
    with pytest.MonkeyPatch.context() as patch:
        if GPU == CPU:
            patch.setattr(loader, "compute_type", lambda _: torch.bfloat16)
        yield GPU


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("measure", [False, True], ids=["streamed", "measured"])
def test_a_gpu_builds_the_same_bytes_as_a_cpu(dtype, measure, tmp_path):
    # Each of its widest layers takes several of a GPU's blocks.
    sizes = {} if GPU == CPU else {"hidden_size": 2048, "intermediate_size": 9216}
    source = save_model(tmp_path / "source", dtype=dtype, **sizes)
    for profile in ("w8a16", "w8a8", "fp8", "w4a16", "none"):
        on_cpu, on_gpu = (
            contents(quantized(source, tmp_path / f"{profile}-{side}", profile, device=device.type, measure=measure))
            for side, device in enumerate((CPU, GPU))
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
        with as_a_gpu() as gpu:
            found = decoded(folder, gpu)
        rows = sorted(map(divergence, decoded(folder, CPU), found))
        # In 16 bits, a router's near tie can send one token to another expert, which alone costs 0.04 to 0.13.
        assert statistics.fmean(rows[:-1] if family == "mixtral" else rows) < 0.01, profile


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_gpu_ranks_candidates_as_a_cpu_does(family, tiny_llama, tmp_path):
    params = GenerationParams(top_p=0.9, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.5, best_of=6)
    spec = Spec(service="chat", model_uri="m", formatter=preset(), generation_params=params)
    folder = save_reward_model(tmp_path, family)
    with as_a_gpu() as gpu:
        reward = RewardModel(folder, gpu, preset())
        predictor = torch_predictor(tiny_llama, spec, gpu, reward=reward)
    reward.warm_up(params.window, params.candidates)
    prediction = asyncio.run(predictor.predict(EXAMPLE_CHAT, Call(params)))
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
        quantized(source, tmp_path / str(side), "w4a16", device=device.type, calibrate=True, measure=True)
        for side, device in enumerate((CPU, GPU))
    ]
    on_cpu, on_gpu = (Manifest.read(contents(build)["manifest.json"]).measurements for build in builds)
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.2)

    def drift(device):
        engine, probe = TorchEngine(builds[1], GenerationParams(), device), Tokens(source).encode(PROBE)
        served = [each.logprob for each in asyncio.run(engine.logprobs(probe[:MEASURED_TOKENS], 0))]
        return (torch.tensor(served) - torch.tensor(on_gpu.logprobs)).abs().mean()

    assert drift(CPU) < 0.02
    with as_a_gpu() as gpu:
        assert drift(gpu) < GateSettings().max_drift
