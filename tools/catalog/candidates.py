"""The families that both vLLM and transformers have a generating model for."""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

_DOCKERFILE = Path(__file__).parents[2] / "include/predictor/Dockerfile"
_MODELS = "vllm/model_executor/models"
_TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")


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
