"""Finds a repo's weight files, or says what it holds instead."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from slipway.checkpoint.weights.pickled import read_pickled
from slipway.checkpoint.weights.tensors import HeaderBudget, Tensor, read_header
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first, shorten
from slipway.hub.repo import Repo

_MAX_SHARDS = 1000
WHOLE_MODELS = ("model.safetensors", "pytorch_model.bin")  # In the order in which transformers looks.
_CONVERT = "Submit the original weights, as `save_pretrained` writes them."
_OTHER_FORMATS = {
    r".*\.(gguf|ggml)": "GGUF files for llama.cpp",
    r"consolidated.*\.(safetensors|pth|pt)": "weights in the vendor's own layout",
    r".*\.(onnx|h5|msgpack|ot|tflite|nemo|npz|engine)": "weights for another framework",
    r".*\.(safetensors|bin|pt|pth|ckpt)": "weights under a name that loaders do not look for",
}


@dataclass(frozen=True)
class WeightFile:
    name: str
    tensors: list[Tensor]

    @property
    def pickled(self) -> bool:
        return not self.name.endswith(".safetensors")


def has_weights(repo: Repo) -> bool:
    return any(name in repo.files or f"{name}.index.json" in repo.files for name in WHOLE_MODELS)


def find_weights(repo: Repo) -> list[str]:
    for single in WHOLE_MODELS:
        if single in repo.files:
            return [single]
        if (index := f"{single}.index.json") in repo.files:
            return _shards(repo, index)
    raise _no_weights(repo)


def read_weights(repo: Repo, names: list[str]) -> list[WeightFile]:
    budget = HeaderBudget(repo.name)

    def read(name: str) -> WeightFile:
        return WeightFile(name, (read_header if name.endswith(".safetensors") else read_pickled)(repo, name, budget))

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read, names))


def _shards(repo: Repo, index: str) -> list[str]:
    places = repo.read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise repo.damaged(index, "has no weight_map")
    shards = sorted(set(places.values()))
    if missing := [name for name in shards if name not in repo.files]:
        message = f"{repo.name} lacks {list_first(missing)}, which {index} lists."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, "Upload every shard, or wait for the upload to finish.")
    if len(shards) > _MAX_SHARDS:
        message = f"{repo.name} has {len(shards)} shards, and the limit is {_MAX_SHARDS}."
        raise SlipwayError(Code.TOO_LARGE, message, "Save it again with a larger max_shard_size.")
    return shards


def _no_weights(repo: Repo) -> SlipwayError:
    if any(name.startswith("adapter_") for name in repo.files):
        if "adapter_config.json" not in repo.files:
            message = f"{repo.name} holds an adapter's weights, but no adapter_config.json."
            return SlipwayError(Code.INCOMPLETE_REPO, message, "Upload all that peft's `save_pretrained` writes.")
        base = shorten(str(repo.read_json("adapter_config.json").get("base_model_name_or_path") or "another model"))
        message = f"{repo.name} holds a LoRA adapter for {base}, not a model."
        return SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, "Merge it into its base and submit the result.")
    if shards := [name for name in repo.files if re.fullmatch(r"(pytorch_)?model-\d+-of-\d+\.\w+", name)]:
        message = f"{repo.name} has {list_first(shards)}, but no index of its shards."
        return SlipwayError(Code.INCOMPLETE_REPO, message, "Upload the .index.json that was saved with them.")
    for pattern, what in _OTHER_FORMATS.items():
        if found := [name for name in repo.files if re.fullmatch(pattern, name) and name != "training_args.bin"]:
            return SlipwayError(
                Code.UNSUPPORTED_WEIGHTS, f"{repo.name} holds only {what}: {list_first(found)}.", _CONVERT
            )
    message = f"{repo.name} has no weights at its top level."
    # The newest checkpoint first.
    folders = sorted((name for name in repo.folders if name[0] != "."), key=lambda name: (len(name), name))[::-1]
    if folders := [f"{name}/" for name in folders if "checkpoint" in name] or [f"{name}/" for name in folders]:
        remedy = f"If the model is in {shorten(folders[0])}, submit that folder, or upload its files to the top level."
        return SlipwayError(Code.INCOMPLETE_REPO, f"{message} It has {list_first(folders)}.", remedy)
    return SlipwayError(Code.INCOMPLETE_REPO, message, "Upload model.safetensors, or its shards and their index.")
