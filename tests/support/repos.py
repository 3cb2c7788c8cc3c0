"""The kinds of repo that people submit, each as a change to a sound tiny Llama."""

import json
import shutil

import peft
import torch
from safetensors.torch import save_file

from slipway.core.errors import Code
from slipway.hub.repo import FolderRepo
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway_quantizer.build import build
from tests.support.models import edit_json, edit_weights, save_model, tiny_model, to_pickle
from tests.support.tokenizers import save_sentencepiece, save_tekken

_WEIGHTS = "model.safetensors"
_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def quantized(source, destination, profile="w8a16", base=None, **options):
    base = base and FolderRepo(str(base))
    build(FolderRepo(str(source)), FolderStore(destination), Profile(profile), base=base, **options)
    return destination


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _resaved(**options):
    return lambda repo: ((repo / _WEIGHTS).unlink(), save_model(repo, **options))


def _configured(**changes):
    return lambda repo: edit_json(repo / "config.json", **changes)


def _renamed(name):
    return lambda repo: (repo / _WEIGHTS).rename(repo / name)


def _without(pattern):
    return lambda repo: [path.unlink() for path in repo.glob(pattern)]


def _cut(name):
    return lambda repo: (repo / name).write_bytes((repo / name).read_bytes()[:-100])


def _then(*steps):
    return lambda repo: [step(repo) for step in steps]


def _extra_files(repo):
    for name in ("README.md", "model.gguf", "pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (repo / name).write_text("raise SystemExit")
    (repo / "checkpoint-100").mkdir()


def _compressed(repo):
    built = quantized(repo, repo.with_name(f"{repo.name}-built"))
    shutil.rmtree(repo)
    built.rename(repo)


def _adapter(repo):
    _renamed("adapter_model.safetensors")(repo)
    (repo / "adapter_config.json").write_text(
        json.dumps({"peft_type": "PREFIX_TUNING", "base_model_name_or_path": "acme/base-7b"})
    )


def _integer_head(repo):
    edit_weights(repo, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}))


def _unmerged(repo):
    model = peft.inject_adapter_in_model(peft.LoraConfig(), tiny_model())
    save_file(model.state_dict(), repo / _WEIGHTS)


def _sharded_pickles(repo):
    to_pickle(repo)
    tensors = list(torch.load(repo / "pytorch_model.bin").items())
    (repo / "pytorch_model.bin").unlink()
    places = {}
    for number in (1, 2):
        torch.save(part := dict(tensors[number - 1 :: 2]), repo / (name := f"pytorch_model-{number}-of-2.bin"))
        places |= dict.fromkeys(part, name)
    (repo / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


_SHARDED = _resaved(max_shard_size="300KB")

ORDINARY = {
    "sharded": _SHARDED,
    "pickled": to_pickle,
    "pickled in shards": _sharded_pickles,
    "pickled before PyTorch 1.6": lambda repo: to_pickle(repo, _use_new_zipfile_serialization=False),
    "with old buffers": lambda repo: to_pickle(repo, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
    "fp16": _resaved(dtype=torch.float16),
    "fp32": _resaved(dtype=torch.float32),
    "tied": _resaved(tie_word_embeddings=True),
    "sentencepiece": save_sentencepiece,
    "tekken": save_tekken,
    "extra files": _extra_files,
    "needless auto_map": _configured(auto_map={"AutoModelForCausalLM": "modeling.Llama"}),
    "compressed-tensors": _compressed,
}

# The damage, its code, and what the message must name.
DOOMED = {
    "prefix tuning": (_adapter, Code.UNSUPPORTED_WEIGHTS, "PREFIX_TUNING"),
    "gguf": (_renamed("chat.Q4_K_M.gguf"), Code.UNSUPPORTED_WEIGHTS, "GGUF"),
    "vendor-native": (_renamed("consolidated.safetensors"), Code.UNSUPPORTED_WEIGHTS, "vendor's own layout"),
    "bitsandbytes": (
        _then(_integer_head, _configured(quantization_config={"quant_method": "bitsandbytes"})),
        Code.UNSUPPORTED_WEIGHTS,
        "bitsandbytes",
    ),
    "integer weights": (_integer_head, Code.UNSUPPORTED_WEIGHTS, "I8"),
    "an adapter left inside": (_unmerged, Code.UNSUPPORTED_WEIGHTS, "LoRA adapter inside it, unmerged"),
    "unknown architecture": (_configured(model_type="xlnet"), Code.UNSUPPORTED_ARCHITECTURE, "xlnet"),
    "own code": (
        _configured(architectures=["MyLlama"], auto_map={"AutoModelForCausalLM": "my.MyLlama"}),
        Code.UNSUPPORTED_ARCHITECTURE,
        "own code",
    ),
    "no weights": (_without(_WEIGHTS), Code.INCOMPLETE_REPO, "no weights"),
    "no config": (_without("config.json"), Code.INCOMPLETE_REPO, "config.json"),
    "no tokenizer": (_without("tokenizer*"), Code.INCOMPLETE_REPO, "no tokenizer"),
    "no shard": (_then(_SHARDED, _without("model-00002*")), Code.INCOMPLETE_REPO, "model-00002"),
    "no index": (_then(_SHARDED, _without("*.index.json")), Code.INCOMPLETE_REPO, "no index"),
    "no tensor": (lambda repo: edit_weights(repo, lambda t: t.pop("lm_head.weight")), Code.INCOMPLETE_REPO, "lm_head"),
    "cut-off weights": (_cut(_WEIGHTS), Code.INCOMPLETE_REPO, "cut off"),
    "cut-off pickle": (_then(to_pickle, _cut("pytorch_model.bin")), Code.INCOMPLETE_REPO, "cut off"),
    "cut-off config": (_cut("config.json"), Code.INCOMPLETE_REPO, "not valid JSON"),
    "cut-off tokenizer": (_cut("tokenizer.json"), Code.INCOMPLETE_REPO, "tokenizer.json"),
    "LFS pointer": (lambda repo: (repo / _WEIGHTS).write_bytes(_POINTER), Code.INCOMPLETE_REPO, "LFS pointer"),
    "wrong width": (_configured(intermediate_size=512), Code.INCONSISTENT_REPO, "512"),
    "wrong depth": (_configured(num_hidden_layers=3), Code.INCONSISTENT_REPO, "2 layers"),
    "nonsense config": (_configured(hidden_size="wide"), Code.INCONSISTENT_REPO, "hidden_size"),
    "foreign tokenizer": (_resaved(vocab_size=300), Code.INCONSISTENT_REPO, "300"),
}
