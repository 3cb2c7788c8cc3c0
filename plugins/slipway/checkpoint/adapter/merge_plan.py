"""Plans the merge of an adapter into its base, from their headers. The result computes what peft's model does."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from slipway.checkpoint.adapter.lora import MERGE_IT, Adapter
from slipway.checkpoint.family.architectures import Architecture, Role
from slipway.checkpoint.family.names import Names, without_wrappers
from slipway.checkpoint.weights.slots import Slot
from slipway.checkpoint.weights.tensors import FLOATS, Tensor
from slipway.core.errors import Code, SlipwayError

_PART = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.default)?(?:\.weight)?"
)
_PEFT_PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)?")  # DistributedDataParallel adds the first.
_COPY = re.compile(r"\.(modules_to_save(\.default)?|token_adapter)(?=\.)")
_NEW_ROWS = "trainable_tokens_delta"


@dataclass(frozen=True)
class LowRank:
    """Adds `scale` times B A to a weight. With a `magnitude` (DoRA), each output's weights then get that norm."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool
    """The weight is [inputs, outputs], as an embedding's is."""
    magnitude: Tensor | None = None

    @property
    def needs_all_rows(self) -> bool:
        return self.transposed and self.magnitude is not None


@dataclass(frozen=True)
class NewRows:
    """Replaces the embeddings of some tokens."""

    values: Tensor
    rows: tuple[int, ...]
    needs_all_rows = False


Update = LowRank | NewRows


class MergePlan:
    """Holds the merged model's `slots`, by their tensors' names in either repo, and the `updates` to each slot."""

    def __init__(self, adapter: Adapter, base: dict[str, Slot], architecture: Architecture, *, tied: bool) -> None:
        self._adapter, self._architecture = adapter, architecture
        self._names = Names(architecture, [slot.name for slot in base.values()])
        self._embedding, self._head = f"{architecture.embedding}.weight", f"{architecture.head}.weight"
        self._by_name = {slot.name: (key, slot) for key, slot in base.items()}
        self._shared = tied and self._head not in self._by_name
        """Whether peft's model holds one tensor for the embedding and the head."""
        self._in_towers = {self._path_in_tower(name): name for name in self._by_name if architecture.in_tower(name)}
        for_towers = [tensor for tensor in adapter.file.tensors if architecture.in_tower(tensor.name)]
        self.skips_towers = bool(for_towers) and (adapter.skips_towers or not all(map(self._can_merge, for_towers)))
        """What the adapter changes in a tower for images or sound is left out, and the model then takes only text."""
        saved, parts = self._sort_tensors()
        if self._shared:
            self._share_or_untie(saved, parts)
        for name, tensor in saved.items():
            self._replace(name, tensor)
        self.slots = dict(self._by_name.values())
        self.updates: dict[str, list[Update]] = defaultdict(list)
        # New rows come first, since peft adds a LoRA's product to what they give.
        for module, its_parts in sorted(parts.items(), key=lambda item: _NEW_ROWS not in item[1]):
            for name in self._changed_by(module, its_parts):
                self.updates[name].append(self._update(module, its_parts, self._slot(name)))

    def _sort_tensors(self) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        """Those that replace one of the base's, by its name. And the parts of each update, by its module."""
        saved, parts = {}, defaultdict[str, dict[str, Tensor]](dict)
        for tensor in self._adapter.file.tensors:
            name = _bare(tensor)
            if self.skips_towers and self._architecture.in_tower(name):
                continue
            if tensor.dtype not in FLOATS:
                raise self._unsupported(f"{tensor.name}, which is {tensor.dtype}")
            if found := _PART.fullmatch(name):
                parts[found["module"]][found["part"].replace("embedding_", "")] = tensor
            elif ".lora_" in name:
                raise self._unsupported(tensor.name)
            elif ".original_module." not in name:
                saved[self._stored(_COPY.sub("", name))] = tensor
        if not self._adapter.file.tensors:
            raise self._damaged("holds no tensors")
        return saved, parts

    def _share_or_untie(self, saved: dict[str, Tensor], parts: dict[str, dict[str, Tensor]]) -> None:
        """The base's embedding and head are one tensor. Training a copy or a LoRA of either makes them two."""
        config, ends = self._adapter.config, (self._architecture.embedding, self._architecture.head)
        copied = any(module.endswith(tuple(config.modules_to_save or ())) for module in ends)
        self._shared = not copied or bool(config.ensure_weight_tying)
        with_lora = {self._stored(f"{module}.weight") for module, its_parts in parts.items() if "lora_A" in its_parts}
        if self._shared and with_lora.isdisjoint((self._embedding, self._head)):
            if head := saved.pop(self._head, None):
                saved.setdefault(self._embedding, head)
            return
        key, shared = self._by_name[self._embedding]
        copies = [saved[name] for name in (self._embedding, self._head) if name in saved]
        # The base's tensor can stand for only one of the two, and only if no tokens were added.
        if not copies or (len(copies) == 1 and copies[0].shape != shared.shape):
            message = (
                f"The adapter {self._adapter.repo.name} trains its base's embedding or head, which are tied. "
                "They must become two tensors, and it lacks a copy for that."
            )
            save_again = "Save it again with peft's `save_pretrained(..., save_embedding_layers=True)`."
            remedy = "With added tokens, train both the embedding and the head." if copies else save_again
            raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, remedy)
        self._by_name[self._head] = key, Slot(self._head, Role.UNQUANTIZED, shared.shape, pattern=self._head)

    def _changed_by(self, module: str, parts: dict[str, Tensor]) -> list[str]:
        """A LoRA changes only its own module. peft gives new rows to all that share a tensor."""
        name = self._stored(f"{module}.weight")
        if self._shared and _NEW_ROWS in parts and name in (self._embedding, self._head):
            return [each for each in (self._embedding, self._head) if each in self._by_name]
        return [name]

    def _replace(self, name: str, tensor: Tensor) -> None:
        slot = self._slot(name)
        if self._by_name[name][0] == tensor.name:
            raise self._unsupported(f"{tensor.name}, under the very name that its base has")
        # Added tokens add rows.
        resizable = name.startswith((self._architecture.embedding, self._architecture.head))
        if len(tensor.shape) != len(slot.shape) or not tensor.elements:
            raise self._damaged(f"has {tensor.name} as {list(tensor.shape)}, where the base's is {list(slot.shape)}")
        if tensor.shape[resizable:] != slot.shape[resizable:]:
            raise self._misfit(f"{tensor.name} is {list(tensor.shape)}, and the base's is {list(slot.shape)}")
        self._by_name[name] = tensor.name, replace(slot, shape=tensor.shape)

    def _update(self, module: str, parts: dict[str, Tensor], slot: Slot) -> Update:
        if len(slot.shape) != 2:
            raise self._unsupported(f"an update of {module}, which is not a matrix")
        if values := parts.get(_NEW_ROWS):
            return self._new_rows(module, values, slot)
        config = self._adapter.config
        if missing := {"lora_A", "lora_B", *(["lora_magnitude_vector"] if config.use_dora else [])} - parts.keys():
            raise self._damaged(f"lacks {module}.{min(missing)}")
        a, b, magnitude = parts["lora_A"], parts["lora_B"], parts.get("lora_magnitude_vector")
        # GPT-2's layers are the only matrices, besides embeddings, that are kept and are not Linear.
        transposed = ".lora_embedding_" in a.name or self._architecture.class_name == "GPT2LMHeadModel"
        transposed &= self._stored(f"{module}.weight") != self._head
        outputs, inputs = reversed(slot.shape) if transposed else slot.shape
        rank = a.shape[0] if a.shape else 0
        found = (a.shape, b.shape, magnitude.shape if magnitude else (outputs,))
        if not rank or len(a.shape) != 2 or b.shape[1:] != (rank,) or found[2] not in (b.shape[:1], (outputs,)):
            raise self._damaged(f"has parts of {module} that do not fit each other: {list(b.shape)} by {list(a.shape)}")
        if found != ((rank, inputs), (outputs, rank), (outputs,)):
            raise self._misfit(f"{module} gets {list(b.shape)} by {list(a.shape)}, and is {list(slot.shape)}")
        return LowRank(a, b, config.scale(module, rank), transposed, magnitude if config.use_dora else None)

    def _new_rows(self, module: str, values: Tensor, slot: Slot) -> NewRows:
        listed = self._adapter.config.trainable_token_indices or []
        if isinstance(listed, dict):
            listed = next((rows for name, rows in listed.items() if module.endswith(name)), next(iter(listed.values())))
        if values.shape[:1] != (len(listed),):
            raise self._damaged(f"has {list(values.shape)} for {module}, and its config lists {len(listed)} tokens")
        if values.shape[1:] != slot.shape[1:] or not all(0 <= row < slot.shape[0] for row in listed):
            raise self._misfit(f"its trainable_token_indices do not fit {module}, which is {list(slot.shape)}")
        return NewRows(values, tuple(listed))

    def _can_merge(self, tensor: Tensor) -> bool:
        """Of one for a tower. A LoRA on a convolution cannot be."""
        part = _PART.fullmatch(name := _bare(tensor))
        stored = self._stored(f"{part['module']}.weight" if part else _COPY.sub("", name))
        return ".original_module." in name or (
            stored in self._by_name and (not part or len(self._slot(stored).shape) == 2)
        )

    def _path_in_tower(self, name: str) -> tuple[str, ...]:
        """Versions of transformers differ in what wraps a tower, in memory and in files."""
        words = name.split(".")
        first = next(place for place, word in enumerate(words) if word in self._architecture.towers)
        return (words[first], *(word for word in words[first + 1 :] if word != "vision_model"))

    def _stored(self, name: str) -> str:
        if self._architecture.in_tower(name):
            return self._in_towers.get(self._path_in_tower(name), name)
        return self._names.stored(name) or name

    def _slot(self, name: str) -> Slot:
        if name not in self._by_name:
            if not self._names.stored(name):
                raise self._damaged(f"has a tensor for {name}, which is no part of a language model")
            raise self._misfit(f"the base has no {name}")
        return self._by_name[name][1]

    def _damaged(self, problem: str) -> SlipwayError:
        """No other base would mend it."""
        return self._adapter.repo.damaged(self._adapter.file.name, problem)

    def _misfit(self, problem: str) -> SlipwayError:
        message = f"The adapter {self._adapter.repo.name} does not fit its base: {problem}."
        return SlipwayError(Code.INCONSISTENT_REPO, message, "Name the model that it was trained on in base_repo.")

    def _unsupported(self, what: str) -> SlipwayError:
        message = f"The adapter {self._adapter.repo.name} holds {what}. That cannot be merged here."
        return SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, MERGE_IT)


def _bare(tensor: Tensor) -> str:
    return _PEFT_PREFIX.sub("", without_wrappers(tensor.name))
