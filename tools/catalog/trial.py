"""Takes a tiny model through Slipway's own inspector, quantizer and engine, and compares it with its original."""

import asyncio
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch import Tensor

from slipway.chat.formatter import Formatter
from slipway.chat.prompts.pieces import MarkedText
from slipway.checkpoint.reader import read_checkpoint
from slipway.hub.repo import FolderRepo
from slipway.planning.builds.layout import lay_out
from slipway.planning.builds.texts import PROBE
from slipway.storage.store import FolderStore
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Profile
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.inspection.checks import inspect_build
from slipway_predictor.reward import RewardModel
from slipway_quantizer.build import build
from tools.catalog.tiny import Json, random_model, save_repo

# The distance between the build's logits and the original's, as a share of the original's spread.
# Rounding gives about a third of these. A matrix that is loaded wrongly gives several times the limit of w8a16.
MOST_ERROR = {Profile.NONE: 0.005, Profile.W8A16: 0.06, Profile.W8A8: 0.1, Profile.FP8: 0.25, Profile.W4A16: 0.6}

_MOST_DRIFT = 0.02

_CPU = torch.device("cpu")
_PROMPT, _STEPS = 20, 8
# Three candidates that share a prompt, and then differ. The second drops out half way.
_TOKENS = torch.cat([torch.arange(10, 10 + _PROMPT).expand(3, -1), torch.arange(50, 50 + 3 * _STEPS).view(3, -1)], 1)


class WrongLogitsError(Exception):
    pass


def logit_distances(found: Tensor, expected: Tensor) -> Tensor:
    distances: Tensor = (found - expected).norm(dim=-1) / (expected - expected.mean(-1, True)).norm(dim=-1)
    return distances


@torch.no_grad()
def try_profiles(class_name: str, config: Json, profiles: Iterable[Profile]) -> dict[Profile, float]:
    """Returns each profile's error, and raises if one is too large."""
    model, errors = random_model(class_name, config), {}
    expected = model(input_ids=_TOKENS, use_cache=False).logits[[0, 2], _PROMPT - 1 :]
    with tempfile.TemporaryDirectory() as scratch:
        repo = FolderRepo(str(save_repo(model.to(torch.bfloat16), Path(scratch, "source"))))
        checkpoint = read_checkpoint(repo, "model")
        # transformers itself saves some towers in a way that vLLM cannot load.
        if changes := [*(each for each in checkpoint.repairs if each.code != "tower_names"), *checkpoint.unused]:
            raise ValueError(f"a sound repo is changed: {changes[0]}")
        for profile in profiles:
            if profile is Profile.W8A8 and checkpoint.has_experts:
                continue  # transformers cannot load them.
            inspect_build(lay_out(checkpoint, profile))
            if build(repo, FolderStore(built := Path(scratch, profile)), profile, device="cpu").profile is not profile:
                raise ValueError(f"it was not built as {profile}")
            distances = logit_distances(_served_logits(built), expected)
            # Rounding can send a token to another expert, which makes a few large.
            errors[profile] = float(distances.max() if profile is Profile.NONE else distances.median())
            if not errors[profile] < MOST_ERROR[profile]:
                raise WrongLogitsError(f"as {profile} its logits are off by {errors[profile]:.2g}")
    return errors


@torch.no_grad()
def try_by_layer(class_name: str, config: Json, *, quantized: bool) -> None:
    """A build that is made one layer at a time must record the log-probabilities that the engine then gives."""
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(class_name, config)
        repo = FolderRepo(str(save_repo(model.to(torch.bfloat16), Path(scratch, "source"))))
        profile, built = Profile.W4A16 if quantized else Profile.NONE, Path(scratch, "build")
        measured = build(
            repo, FolderStore(built), profile, device="cpu", calibrate=quantized, measure=True
        ).measurements
        assert measured
        engine = TorchEngine(built, GenerationParams(), _CPU)
        ids = Tokens(built).encode(PROBE)[: len(measured.logprobs) + 1]
        served = torch.tensor([each.logprob for each in asyncio.run(engine.logprobs(ids, 0))])
    if not (error := float((served - torch.tensor(measured.logprobs)).abs().mean() / served.std())) < _MOST_DRIFT:
        raise WrongLogitsError(f"its log-probabilities are off by {error:.2g}")


def _served_logits(folder: Path) -> Tensor:
    """Of the first and the last candidate: [2, steps + 1, vocabulary]."""
    decoder = TorchEngine(folder, GenerationParams(), _CPU).decoder
    rows, found = _TOKENS, [decoder.prefill(_TOKENS[0, :_PROMPT], 3, _STEPS).expand(2, -1)]
    for step in range(_STEPS):
        if step == _STEPS // 2:
            decoder.keep(kept := torch.tensor([0, 2]))
            rows = rows[kept]
        found.append(decoder.step(rows[:, _PROMPT + step])[[0, -1]])
    return torch.stack(found, 1)


@torch.no_grad()
def try_as_reward_model(config: Json) -> None:
    class_name = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[
        transformers.CONFIG_MAPPING[config["model_type"]]
    ].__name__
    model, texts = random_model(class_name, config), [" Yes.", " No, never."]
    with tempfile.TemporaryDirectory() as scratch:
        repo = FolderRepo(str(save_repo(model, Path(scratch, "source"))))
        inspect_build(lay_out(read_checkpoint(repo, "reward"), Profile.NONE))
        build(repo, FolderStore(built := Path(scratch, "build")), Profile.NONE)
        reward = RewardModel(built, _CPU, Formatter.of())
    expected = [float(model(torch.tensor([reward.tokens.encode(f"Well?{text}")])).logits[0, -1]) for text in texts]
    scores = reward.score([MarkedText.from_template(f"Well?{text}") for text in texts])
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-3)
