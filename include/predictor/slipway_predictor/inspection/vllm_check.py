"""Has vLLM read a planned build's config, as it does before it claims a GPU, and plan its cache."""

import importlib.util
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway_predictor.inspection.vllm_cache import plan_caches

log = logging.getLogger(__name__)

_SOUND_CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
# vLLM's words when the family's code does not import, which on a node without a GPU says nothing about the model.
_CANNOT_IMPORT = "failed to be inspected"


class VllmCheck(NamedTuple):
    window: int
    gpus: int
    plan_for: Sequence[int] = ()
    """The numbers of GPUs for which to plan the cache."""


def ask_vllm(folder: Path, repo: str, check: VllmCheck) -> None:
    if not importlib.util.find_spec("vllm"):
        log.info("vLLM is not installed here, so it was not asked")
        return
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    if not (error := _objection(folder, check)):
        log.info("vLLM accepts %s, with a window of %d tokens and tensor parallelism %d", repo, *check[:2])
        for need in plan_caches(folder, check.window, check.plan_for):
            log.info("%s", need.as_log_line())
        return
    said = shorten(" ".join(_words(error).replace(str(folder), repo).split()), 600)
    if (
        isinstance(error, ImportError | OSError | MemoryError)
        or _CANNOT_IMPORT in said
        or not _accepts_a_sound_config()
    ):
        log.warning("vLLM cannot judge the model on this node: %s", said)
        return
    remedy = "Correct config.json or the token limits, or submit the original weights."
    raise SlipwayError(Code.INCONSISTENT_REPO, f"vLLM cannot serve {repo}. {said}", remedy) from error


def _objection(folder: Path, check: VllmCheck) -> Exception | None:
    try:
        from vllm.config import LoadConfig, ModelConfig, ParallelConfig
        from vllm.model_executor.model_loader.weight_utils import get_quant_config

        model = ModelConfig(str(folder), runner="generate", max_model_len=check.window, language_model_only=True)
        # Set afterwards, since it would otherwise look for that many GPUs.
        (parallel := ParallelConfig()).tensor_parallel_size = check.gpus
        model.verify_with_parallel_config(parallel)
        if model.quantization and model.dtype not in get_quant_config(model, LoadConfig()).get_supported_act_dtypes():
            return ValueError(f"It cannot compute {model.quantization} in {model.dtype}.")
    except Exception as error:
        return error
    return None


def _accepts_a_sound_config() -> bool:
    with tempfile.TemporaryDirectory(prefix="slipway-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_SOUND_CONFIG))
        return _objection(Path(folder), VllmCheck(window=16, gpus=1)) is None


def _words(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    return f"{type(error).__name__}: {error}"
