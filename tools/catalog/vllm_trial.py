"""Has a real vLLM run a family's builds on a CPU, and compares its logits with transformers'."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from slipway.checkpoint.family.architectures import Architecture, OnVllm
from slipway.checkpoint.family.dimensions import text_config
from slipway.core.text import shorten
from slipway.hub.repo import FolderRepo
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway_modeling.loader import chat_model_class, load_model
from slipway_quantizer.build import build
from tools.catalog.tiny import Json, random_model, save_repo, tiny_config
from tools.catalog.trial import MOST_ERROR, logit_distances
from tools.catalog.variants import with_text
from tools.vllm_python import python_of

_SIGMOID = {"scoring_func": "sigmoid"}
_DEEPSEEK = _SIGMOID | {"topk_method": "noaux_tc"}
# Keys that publishers write and transformers does not. The values are those that transformers computes with.
# By the `model_type` of the part of the config that holds them.
KEYS: dict[str, Json] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1} | _DEEPSEEK,
    "glm4v_moe_text": {"use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "lfm2": {"block_dim": 160, "conv_dim": 160},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "minimax_m2": {"rotary_dim": 128, "use_routing_bias": True} | _SIGMOID,
}
# Sizes that vLLM does not take as small as the tiny model has them.
SIZES: dict[str, Json] = {
    # vLLM lets these see one token more than the window, as they were trained. That shows only in a tiny window.
    "cohere2": {"sliding_window": 64},
    "cohere2_moe": {"sliding_window": 64},
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": {"sliding_window": 64},
    "glm_ocr_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "llama4_text": {"attention_chunk_size": 128},
}
# Tensors that are set to zero. On a CPU, vLLM applies a router's bias only where experts come in groups.
ZEROED = {"ernie4_5_moe": "e_score_correction_bias"}
_PROMPT, _STEPS = list(range(10, 30)), 6
# In 16 bits. Without VNNI, a CPU's 8-bit products also saturate.
_MOST_ROUNDED_ERROR = dict.fromkeys(Profile, 0.06) | {Profile.FP8: 0.25, Profile.W8A8: 0.3}
_ROUNDS_ACTIVATIONS = (Profile.FP8, Profile.W8A8)
# The CPU, the test's libraries or the tiny repo are at fault, and a real model on a GPU may well work.
_CANNOT_JUDGE = re.compile(
    r"NotImplementedError|ModuleNotFoundError|not subscriptable|failed to be inspected|_OpNamespace|it ended with code"
    r"|\bCPU\b|non-GPU|[Tt]riton|CUDA|topk_indices_buffer|not supported by MLA"
    r"|tokenizer is missing|Config' object has no attribute|pixel-shuffle|loop_config"
)


class Result(NamedTuple):
    verdict: OnVllm
    note: str


class Vllm:
    def __init__(self, program: str | Path) -> None:
        python, pipe = python_of(program), subprocess.PIPE
        command, root = [python.executable, "-m", "tools.catalog.vllm_worker"], Path(__file__).parents[2]
        self._worker = subprocess.Popen(
            command, cwd=root, env=python.environment, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )

    def compute(self, folder: Path, dtype: str) -> Json:
        assert self._worker.stdout
        request = {"folder": str(folder), "dtype": dtype, "prompt": _PROMPT, "steps": _STEPS}
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        return dict(json.loads(self._worker.stdout.readline()))

    def close(self) -> None:
        self._worker.communicate()


def sized_config(model_type: str) -> tuple[Json, Json]:
    """A tiny model's config at sizes that vLLM takes, and the keys that publishers would add."""
    config = tiny_config(model_type)
    text_type = text_config(config)["model_type"]
    return with_text(config, **SIZES.get(text_type, {})), KEYS.get(text_type, {})


def judge_on_vllm(vllm: Vllm, model_type: str, family: Architecture) -> tuple[Json, str]:
    """What the family's entry gains, and a note."""
    sized, keys = sized_config(model_type)
    plain = try_on_vllm(vllm, family, with_text(sized, **keys), Profile.NONE)
    entry: Json = {"on_vllm": plain.verdict.value}
    if plain.verdict is not OnVllm.RIGHT:
        return entry, plain.note
    for key in keys:
        others = {name: value for name, value in keys.items() if name != key}
        if try_on_vllm(vllm, family, with_text(sized, **others), Profile.NONE).verdict is not OnVllm.RIGHT:
            entry.setdefault("vllm_needs", []).append(key)
    if not family.quantizable:
        return entry, plain.note
    profiles = {"packed_on_vllm": Profile.W8A16}
    if not _has_experts(family):
        profiles["quantized_on_vllm"] = Profile.W8A8
    results = {key: try_on_vllm(vllm, family, with_text(sized, **keys), profile) for key, profile in profiles.items()}
    note = "; ".join(result.note for result in (plain, *results.values()))
    return entry | {key: result.verdict.value for key, result in results.items()}, note


def _has_experts(family: Architecture) -> bool:
    return any("{expert}" in module for module in family.modules)


@torch.no_grad()
def try_on_vllm(vllm: Vllm, family: Architecture, config: Json, profile: Profile) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        model: Any = random_model(family.class_name, config).bfloat16()
        for name, tensor in model.state_dict().items():
            if name.rpartition(".")[2] == ZEROED.get(config["model_type"]):
                tensor.zero_()
        source = save_repo(model, Path(scratch, "source"))
        build(FolderRepo(str(source)), FolderStore(built := Path(scratch, "build")), profile, device="cpu")
        is_exact = profile not in _ROUNDS_ACTIVATIONS and "error" not in (answer := vllm.compute(built, "float32"))
        if not is_exact:  # Some kernels have only 16 bits.
            answer = vllm.compute(built, "bfloat16")
        if error := " ".join(answer.get("error", "").replace(str(built), "the build").split()):
            verdict = OnVllm.UNTRIED if _CANNOT_JUDGE.search(error) else OnVllm.DOES_NOT_LOAD
            return Result(verdict, f"{profile}: {shorten(error, 200)}")
        # transformers cannot load experts as w8a8, so the original stands for those.
        loaded = source if profile is Profile.W8A8 and _has_experts(family) else built
        return _compare(
            answer, load_model(chat_model_class(loaded), loaded, torch.device("cpu")), profile, is_exact=is_exact
        )


def _compare(answer: Json, model: Any, profile: Profile, *, is_exact: bool) -> Result:
    tokens, found = torch.tensor([_PROMPT + answer["added"][:-1]]), torch.tensor(answer["logprobs"])
    expected = model(input_ids=tokens, use_cache=False).logits[0]
    distances = logit_distances(found - found.mean(1, True) + expected.mean(1, True), expected)
    if is_exact:
        error, limit = float(distances.max()), MOST_ERROR[Profile.NONE]
    else:
        # Rounding can send a token to another expert. The prompt and the steps take different kernels.
        error = float(max(part.median() for part in distances.split(len(_PROMPT))))
        limit = _MOST_ROUNDED_ERROR[profile]
    verdict = OnVllm.RIGHT if error < limit else OnVllm.WRONG
    if verdict is OnVllm.WRONG and not is_exact:
        own = logit_distances(model.bfloat16()(input_ids=tokens, use_cache=False).logits[0].float(), expected)
        if own.median() > error / 3:  # 16 bits alone take transformers about as far.
            verdict = OnVllm.UNTRIED
    return Result(verdict, f"{profile} {error:.3f}{'' if is_exact else ' in 16 bits'}")
