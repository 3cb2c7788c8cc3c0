"""Stores a LoRA by itself, for a service that has its base."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from slipway.checkpoint.adapter.merge_plan import LowRank
from slipway.checkpoint.reader import Checkpoint, read_checkpoint
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size
from slipway.hub.repo import Repo
from slipway.storage.formats import ADAPTER_CONFIG, ADAPTER_FORMAT, ADAPTER_WEIGHTS, MANIFEST_NAME, Manifest, StoredFile
from slipway.storage.store import Store, Write
from slipway.submission.model import Profile
from slipway_quantizer.build import build

log = logging.getLogger(__name__)


class _WithoutWeights:
    """A store that keeps a build's small files in memory, and throws its shards away."""

    uri = "memory"

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}

    def read(self, name: str) -> bytes | None:
        return self.files.get(name)

    def write(self, name: str, data: bytes) -> None:
        self.files[name] = data

    @contextmanager
    def create(self, name: str) -> Iterator[Write]:
        yield len

    def download(self, name: str, target: Path) -> None:
        target.write_bytes(self.files[name])

    def sizes(self) -> dict[str, int]:
        return {name: len(data) for name, data in self.files.items()}

    def walk(self) -> list[str]:
        return list(self.files)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.files.pop(name, None)

    def abort_unfinished(self) -> list[str]:
        return []


def build_adapter(repo: Repo, base: Repo, store: Store, *, device: str = "auto", measure: bool = False) -> Manifest:
    """It builds the merged model too, and keeps only its checks, its measurements and its small files."""
    merged = build(repo, scratch := _WithoutWeights(), Profile.NONE, base=base, device=device, measure=measure)
    scratch.delete([MANIFEST_NAME, "model.safetensors.index.json"])
    stored = []
    for name, data in (scratch.files | _adapter_files(read_checkpoint(repo, base=base))).items():
        store.write(name, data)
        stored.append(StoredFile(name=name, size=len(data), sha256=hashlib.sha256(data).hexdigest()))
    manifest = merged.model_copy(update={"files": tuple(stored), "adapter_format": ADAPTER_FORMAT})
    store.write(MANIFEST_NAME, manifest.model_dump_json(indent=1).encode())
    log.info("Stored the adapter alone, %s, in %s", format_size(manifest.stored_bytes), store.uri)
    return manifest


def _adapter_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """In peft's format, with one rank for all modules and each one's scale in its B. vLLM reads no `alpha_pattern`."""
    import safetensors.torch
    from torch.nn.functional import pad

    adapter = checkpoint.adapter
    assert adapter
    listed = adapter.repo.files[adapter.file.name]
    data = adapter.repo.read(adapter.file.name, 0, listed.size)
    if listed.sha256 not in (None, hashlib.sha256(data).hexdigest()):
        raise SlipwayError(Code.HUB_UNAVAILABLE, f"{adapter.file.name} was damaged on its way here.", "Retry.")
    saved, tensors = safetensors.torch.load(data), {}
    updates = {
        name.removesuffix(".weight"): update
        for name, (update, *_) in checkpoint.updates.items()
        if isinstance(update, LowRank)
    }
    rank = max(update.a.shape[0] for update in updates.values())
    for module, update in updates.items():
        a, b, spare = saved[update.a.name], saved[update.b.name].float() * update.scale, rank - update.a.shape[0]
        tensors[f"base_model.model.{module}.lora_A.weight"] = pad(a, (0, 0, 0, spare))
        tensors[f"base_model.model.{module}.lora_B.weight"] = pad(b, (0, spare))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "bias": "none"}
    targets = {"target_modules": sorted({module.rpartition(".")[2] for module in updates})}
    return {ADAPTER_CONFIG: json.dumps(config | targets).encode(), ADAPTER_WEIGHTS: safetensors.torch.save(tensors)}
