"""The families that both vLLM and transformers can generate with, and what the catalog says of each."""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from slipway.checkpoint.family.architectures import ARCHITECTURES, Architecture, Role
from slipway.core.text import shorten
from slipway.submission.model import Profile
from tools.catalog.survey import Survey
from tools.catalog.tiny import Json, tiny_config
from tools.catalog.trial import try_as_reward_model, try_by_layer, try_profiles

_DOCKERFILE = Path(__file__).parents[2] / "include/predictor/Dockerfile"
_MODELS = "vllm/model_executor/models"
_TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_QUANTIZED = [profile for profile in Profile if profile is not Profile.NONE]


def vllm_version() -> str:
    [version] = re.findall(r"vllm-openai:v([\d.]+)", _DOCKERFILE.read_text())
    return str(version)


def vllm_classes() -> set[str]:
    """Read from its wheel, since vLLM cannot be installed without CUDA's libraries."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
        subprocess.run([sys.executable, "-m", "pip", *download, f"vllm=={vllm_version()}"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return {name for name, (module, served_as) in _registered(wheel) if _generates(wheel, module, served_as)}


def _registered(wheel: zipfile.ZipFile) -> Iterator[tuple[str, tuple[str, str]]]:
    for node in ast.parse(wheel.read(f"{_MODELS}/registry.py")).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in _TABLES:
            yield from ast.literal_eval(node.value).items()


def _generates(wheel: zipfile.ZipFile, module: str, class_name: str) -> bool:
    """Some only embed or transcribe."""
    path = f"{_MODELS}/{module}.py"
    source = wheel.read(path).decode() if path in wheel.namelist() else ""
    return not re.search(r"Transcription|Embedding", class_name) and not re.search(
        r"supports_transcription_only\b.*= True", source
    )


def candidates(served_by_vllm: set[str]) -> dict[str, str]:
    """Each family's class, by its `model_type`. Where it has both, that is the multimodal one."""
    mappings = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
    found = {family: name for mapping in mappings for family, name in mapping.items() if name in served_by_vllm}
    # transformers loads some families by another's class, which vLLM would take for that family.
    return {
        family: name for family, name in found.items() if getattr(transformers, name).config_class.model_type == family
    }


class Verdict(NamedTuple):
    entry: Json | None
    note: str
    """Each profile's error, and why the family is left out, or is not quantized or measured."""


def judge(model_type: str, class_name: str) -> Verdict:
    try:
        config = tiny_config(model_type)
        survey = Survey(class_name, config)
        architecture = _install(model_type, entry := survey.entry())
        errors = try_profiles(class_name, config, [Profile.NONE])
    except Exception as error:
        return Verdict(None, _reason(error))
    why_not = ""
    try:
        if (share := survey.quantized_share(architecture)) < 0.5:
            raise ValueError(f"only {share:.0%} of its layers' weights could be")
        errors |= try_profiles(class_name, config, _QUANTIZED)
    except Exception as error:
        why_not = f". Not quantized: {_reason(error)}"
        entry["modules"] = {name: _unquantized(spec) for name, spec in entry["modules"].items()}
    try:
        _install(model_type, entry | {"runs_by_layer": True})
        try_by_layer(class_name, config, quantized=not why_not)
        entry["runs_by_layer"] = True
    except Exception as error:
        why_not += f". Not calibrated or measured: {_reason(error)}"
    if not architecture.text_type:
        with suppress(Exception):
            _install(model_type, entry | {"has_classifier": True})
            try_as_reward_model(config)
            entry["has_classifier"] = True
    return Verdict(entry, ", ".join(f"{profile} {error:.3f}" for profile, error in errors.items()) + why_not)


def _install(model_type: str, entry: Json) -> Architecture:
    ARCHITECTURES[model_type] = Architecture.from_json(entry)
    return ARCHITECTURES[model_type]


def _unquantized(spec: str) -> str:
    role, *sizes = spec.split()
    return " ".join([Role.UNQUANTIZED.value if Role(role).quantized else role, *sizes])


def _reason(error: Exception) -> str:
    return shorten(re.sub(r"/\S+/source", "the repo", " ".join(f"{type(error).__name__}: {error}".split())), 200)
