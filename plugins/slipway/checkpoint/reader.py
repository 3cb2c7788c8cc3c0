"""Reads a repo once into a `Checkpoint`: repairs what has one clear meaning, and refuses what does not fit."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from slipway.checkpoint.adapter.lora import MERGE_IT, Adapter, AdapterFiles, is_adapter, read_adapter
from slipway.checkpoint.adapter.merge_plan import MergePlan, Update
from slipway.checkpoint.family.architectures import CLASSIFIER, Architecture, chat_family, class_of, reward_family
from slipway.checkpoint.family.attention_cache import CacheSize, cache_size
from slipway.checkpoint.family.dimensions import Dimensions
from slipway.checkpoint.family.names import Names, without_wrappers
from slipway.checkpoint.repairs import Repair, Repairs
from slipway.checkpoint.weights import quantized
from slipway.checkpoint.weights.classifier import check_classifier
from slipway.checkpoint.weights.experts import split_experts
from slipway.checkpoint.weights.files import WeightFile, find_weights, has_weights, read_weights
from slipway.checkpoint.weights.slots import Slot, check_slots, fill_slots, is_old_buffer, place_tensors
from slipway.checkpoint.weights.tensors import Tensor
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.core.text import list_first, quote
from slipway.hub.repo import Repo
from slipway.submission.model import Kind

SKIPPED_TOWERS = "adapter_towers"
"""The code of a repair."""
_FLAT_TOWER = re.compile(r"\bvision_tower\.(?!vision_model\.)")


@dataclass(frozen=True)
class Checkpoint:
    """All that Slipway knows of a model. Sizing, layout and the quantizer ask this, and never reopen config.json."""

    repo: Repo
    """The repo with the weights. With an adapter, that is its base."""
    config: Mapping[str, Any]
    """As repaired."""
    files: Sequence[WeightFile]
    embeddings: int
    """How many tokens the model has a row for."""
    architecture: Architecture | None = None
    """None for a reward model, which also has no `dimensions` or `slots`."""
    dimensions: Dimensions | None = None
    slots: Mapping[str, Slot] = field(default_factory=dict)
    """By the tensor's name in `files`. One without a slot is not served."""
    unused: Sequence[str] = ()
    """The tensors without a slot that the submitter might expect to be served."""
    repairs: Sequence[Repair] = ()
    repaired_files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    adapter: Adapter | None = None
    updates: Mapping[str, Sequence[Update]] = field(default_factory=dict)
    """What the adapter adds, by the slot's name."""

    @property
    def submitted(self) -> Repo:
        return self.adapter.repo if self.adapter else self.repo

    @cached_property
    def small_files(self) -> Repo:
        """Where the tokenizer, the chat template and the generation config are read from."""
        return AdapterFiles(self.adapter.repo, self.repo) if self.adapter else self.repo

    def repo_with(self, file: WeightFile) -> Repo:
        return self.adapter.repo if self.adapter and file is self.adapter.file else self.repo

    @cached_property
    def compressed(self) -> bool:
        """True for a checkpoint that came quantized, which is stored as it is."""
        return bool(quantized.quantization_of(self.config))

    @property
    def quantizable(self) -> bool:
        if self.compressed or not any(slot.role.quantized for slot in self.slots.values()):
            return False
        # transformers loads quantized experts only where each is stored by itself.
        return not any(len(slot.shape) == 3 and re.search("expert|moe", slot.name) for slot in self.slots.values())

    @property
    def runs_by_layer(self) -> bool:
        return bool(self.architecture and self.architecture.runs_by_layer) and not self.compressed

    @property
    def has_flat_tower(self) -> bool:
        """transformers 5 saves a CLIP or SigLIP tower without a level of its names that vLLM needs."""
        kind = vision.get("model_type") if isinstance(vision := self.config.get("vision_config"), dict) else None
        is_flat = any(_FLAT_TOWER.search(slot.name) for slot in self.slots.values())
        return is_flat and kind in ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")

    @cached_property
    def has_experts(self) -> bool:
        return any(".experts." in slot.name for slot in self.slots.values())

    @property
    def source_bytes(self) -> int:
        return sum(self.repo_with(file).files[file.name].size for file in self.files)

    @property
    def largest_pickle_bytes(self) -> int:
        return max((self.repo_with(file).files[file.name].size for file in self.files if file.pickled), default=0)

    @cached_property
    def cache(self) -> CacheSize:
        if not (self.architecture and self.dimensions):
            return CacheSize()
        return cache_size(self.config, self.slots.values(), self.architecture, self.dimensions)


def read_checkpoint(
    repo: Repo, kind: Kind | None = None, base: Repo | None = None, *, skip_towers: bool = False
) -> Checkpoint:
    """Without a `kind`, the config decides between a chat and a reward model. An adapter needs its `base`.

    With `skip_towers`, those for images and sound stay as the repo, or the adapter's base, has them.
    """
    if base is None:
        if kind == "reward" and is_adapter(repo):
            message = f"{repo.name} holds a LoRA adapter, and a reward model must be a whole model."
            raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, MERGE_IT)
        return _read(repo, kind, None, skip_towers=skip_towers)
    adapter = replace(read_adapter(repo), skips_towers=skip_towers)
    if is_adapter(base) and not has_weights(base):
        message = f"{base.name}, the base of {repo.name}, is an adapter too."
        raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, "Name a whole model in base_repo.", field="base_repo")
    return _read(base, kind, adapter, skip_towers=skip_towers)


def _read(repo: Repo, kind: Kind | None, adapter: Adapter | None, *, skip_towers: bool) -> Checkpoint:
    with _as_base_of(adapter, repo):
        names = find_weights(repo)
        if "config.json" not in repo.files:
            message = f"{repo.name} has weights but no config.json."
            raise SlipwayError(Code.INCOMPLETE_REPO, message, "Upload the config.json that was saved with them.")
        config = repo.read_json("config.json")
        is_reward = kind == "reward" or (kind is None and not adapter and class_of(config).endswith(CLASSIFIER))
        architecture = (reward_family if is_reward else chat_family)(repo.name, config)
        files, repairs = read_weights(repo, names), Repairs(config)
        _check_tensors(repo.name, files, repairs)
        if adapter and quantized.quantization_of(repairs.config):
            raise SlipwayError(
                Code.UNSUPPORTED_WEIGHTS, f"{repo.name} is quantized, so nothing can be merged into it.", ""
            )
    if architecture:
        repairs.fix_number_types(architecture)
    if is_reward or not architecture:
        checkpoint = _reward_model(repo, files, architecture, repairs)
    else:
        checkpoint = _chat_model(repo, files, architecture, repairs, adapter)
        if checkpoint.has_flat_tower and not (skip_towers or checkpoint.compressed):
            checkpoint = _with_nested_tower(checkpoint, repairs)
    if isinstance(small_files := checkpoint.small_files, AdapterFiles) and small_files.loose:
        repairs.note("adapter_files", f"Took {list_first(small_files.loose)} from the adapter, and not from its base.")
    repairs.drop_foreign_token_ids(small_files, checkpoint.embeddings)
    repairs.drop_empty_special_tokens(small_files)
    return replace(checkpoint, repairs=tuple(repairs.made), repaired_files=MappingProxyType(repairs.files))


@contextmanager
def _as_base_of(adapter: Adapter | None, base: Repo) -> Iterator[None]:
    """The submitter may never have named the base, so a fault in it says where it came from, and how to change it."""
    try:
        yield
    except SlipwayError as error:
        if adapter is None or error.code.owner is Owner.PLATFORM:
            raise
        message = f"{adapter.repo.name} is a LoRA adapter for {base.name}. {error.message}"
        remedy = "In base_repo, name a repo with the base's original, unquantized weights."
        remedy += f" {error.remedy}" if error.code is Code.REPO_GATED else ""
        raise SlipwayError(error.code, message, remedy, field="base_repo") from None


def _tensors(files: Sequence[WeightFile]) -> list[Tensor]:
    return [tensor for file in files for tensor in file.tensors]


def _check_tensors(repo: str, files: Sequence[WeightFile], repairs: Repairs) -> None:
    tensors = _tensors(files)
    if twice := [name for name, count in Counter(tensor.name for tensor in tensors).items() if count > 1]:
        message = f"{list_first(twice)} in {repo} is in more than one shard."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, "Upload all shards from one `save_pretrained`.")
    if unmerged := [
        tensor.name for tensor in tensors if ".lora_A." in tensor.name or ".lora_embedding_A" in tensor.name
    ]:
        message = f"{repo} was saved with a LoRA adapter inside it, unmerged ({list_first(unmerged, 1)})."
        raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, f"{MERGE_IT} Or submit the adapter by itself.")
    if quantized.has_quantized_tensors(tensors, repairs.config):
        quantized.refuse_unknown_method(repo, repairs.config)
    else:
        repairs.drop_quantization()


def _reward_model(repo: Repo, files: Sequence[WeightFile], body: Architecture | None, repairs: Repairs) -> Checkpoint:
    config, tensors = repairs.config, _tensors(files)
    embeddings = check_classifier(repo.name, config, tensors)
    if body:
        headless = Dimensions.of(config, body, repo.name).model_copy(update={"tied": True})
        repairs.fit_layer_types(headless.layers)
        body = replace(body, optional=(*body.optional, body.head))
        fill_slots(repo.name, tensors, body, headless, compressed=bool(quantized.quantization_of(config)))
    _note_renames(
        [(each.name, bare) for each in tensors if (bare := without_wrappers(each.name)) != each.name], repairs
    )
    return Checkpoint(repo, MappingProxyType(config), tuple(files), embeddings)


def _chat_model(
    repo: Repo, saved: Sequence[WeightFile], architecture: Architecture, repairs: Repairs, adapter: Adapter | None
) -> Checkpoint:
    config, compressed = repairs.config, bool(quantized.quantization_of(repairs.config))
    if (named := class_of(config)).lower() not in ("", architecture.class_name.lower()):
        repairs.note("class_name", f"config.json names the class {quote(named)}. Made that {architecture.class_name}.")
    dimensions = Dimensions.of(config, architecture, repo.name)
    names = Names(architecture, (tensor.name for tensor in _tensors(saved)))
    files = [file if compressed else split_experts(file, names, architecture, dimensions) for file in saved]
    if files != saved:
        repairs.note("fused_experts", "The experts were saved as one tensor. Stored each by itself.")
    floats = {
        tensor.name: quantized.unpacked(tensor, config) if compressed else tensor
        for tensor in _tensors(files)
        if not (compressed and quantized.is_companion(tensor.name))
    }
    slots = place_tensors(repo.name, floats, architecture, dimensions)
    unused = [name for name in floats if name not in slots and not is_old_buffer(name)]
    moved = [(floats[key].name, slot.name) for key, slot in slots.items() if key != f"{architecture.head}.weight"]
    _note_renames(
        [(found, name) for found, name in moved if found != name and not names.is_plain(found, name)], repairs
    )
    updates: Mapping[str, Sequence[Update]] = {}
    if adapter:
        check_slots(repo.name, slots.values(), architecture, dimensions)
        merge = MergePlan(adapter, slots, architecture, tied=dimensions.tied)
        if merge.skips_towers:
            repairs.note(SKIPPED_TOWERS, "Left out the adapter's part for images or sound. Only text is served.")
        if has_weights(adapter.repo):
            repairs.note("adapter_beside", f"The repo has an adapter beside whole weights. Merged it into {repo.name}.")
        slots, updates, files = merge.slots, merge.updates, [*files, adapter.file]
        rows = next(slot.shape[0] for slot in slots.values() if slot.name == f"{architecture.embedding}.weight")
        repairs.text |= {"vocab_size": rows} if rows != dimensions.vocabulary else {}
    patterns = {slot.pattern for slot in slots.values()}
    if dimensions.tied and f"{architecture.head}.weight" in patterns:
        repairs.untie()
    repairs.match_bias_flags(architecture, patterns)
    repairs.fit_layer_types(dimensions.layers)
    dimensions = Dimensions.of(config, architecture, repo.name)
    check_slots(repo.name, slots.values(), architecture, dimensions, compressed=compressed)
    return Checkpoint(
        repo=repo,
        config=MappingProxyType(config),
        files=tuple(files),
        embeddings=dimensions.vocabulary,
        architecture=architecture,
        dimensions=dimensions,
        slots=MappingProxyType(slots),
        unused=tuple(unused),
        adapter=adapter,
        updates=MappingProxyType(dict(updates)),
    )


def _with_nested_tower(checkpoint: Checkpoint, repairs: Repairs) -> Checkpoint:
    def nested(name: str) -> str:
        return _FLAT_TOWER.sub(r"\g<0>vision_model.", name)

    repairs.note("tower_names", "Put vision_model into the names of the tower's tensors, as vLLM needs.")
    slots = {key: replace(slot, name=nested(slot.name)) for key, slot in checkpoint.slots.items()}
    updates = {nested(name): each for name, each in checkpoint.updates.items()}
    return replace(checkpoint, slots=MappingProxyType(slots), updates=MappingProxyType(updates))


def _note_renames(renames: Sequence[tuple[str, str]], repairs: Repairs) -> None:
    if renames:
        found, stored = renames[0]
        repairs.note(
            "tensor_names", f"Renamed {len(renames)} of the tensors, such as {quote(found)} to {quote(stored)}."
        )
