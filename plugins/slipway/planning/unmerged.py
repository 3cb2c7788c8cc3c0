"""Decides whether an adapter can be served beside its base, and plans that build."""

import re

from slipway.checkpoint.adapter.merge_plan import LowRank
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.vocabulary import has_tokenizer, read_vocabulary
from slipway.planning.plan import BuildPlan
from slipway.settings import Settings
from slipway.storage.formats import ADAPTER_FORMAT

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""Those on which both engines have been shown to compute what peft does."""
_PROJECTION = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")


def with_room_for_adapters(build: BuildPlan, base: Checkpoint, settings: Settings) -> BuildPlan:
    """For the model of a shared service."""
    if base.config["model_type"] not in FAMILIES or base.compressed:
        return build
    widths = sum(sum(slot.shape) for slot in base.slots.values() if _PROJECTION.fullmatch(slot.name))
    rank = settings.shared_max_rank
    return build.model_copy(update={"adapter_rank": rank, "adapter_bytes": 2 * rank * widths})


def why_merged(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """None if the engines take the adapter as it is. vLLM refuses most of these, and drops an embedding's LoRA."""
    adapter = checkpoint.adapter
    assert adapter
    updates = [update for each in checkpoint.updates.values() for update in each]
    low_ranks = [update for update in updates if isinstance(update, LowRank)]
    rank, most = max((update.a.shape[0] for update in low_ranks), default=0), settings.shared_max_rank
    reasons = {
        f"its family is not one of {', '.join(FAMILIES)}": checkpoint.config["model_type"] not in FAMILIES,
        "it is a DoRA": any(update.magnitude for update in low_ranks),
        "it adds tokens": has_tokenizer(adapter.repo) and not _has_same_tokens(checkpoint),
        "it trains embeddings or the head": not all(map(_PROJECTION.fullmatch, checkpoint.updates)),
        "it saves whole modules": not low_ranks or 2 * len(low_ranks) != len(adapter.file.tensors),
        f"its rank is {rank}, which is over {most}": rank > most,
        "it is a pickle, not safetensors": adapter.file.pickled,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def as_adapter(merged: BuildPlan, checkpoint: Checkpoint) -> BuildPlan:
    """Its pod measures the unquantized merged model, and so needs as much as one that builds that."""
    adapter = checkpoint.adapter
    assert adapter
    stored = 4 * sum(tensor.elements for tensor in adapter.file.tensors)
    return merged.model_copy(update={"kind": "adapter", "adapter_format": ADAPTER_FORMAT, "stored_bytes": stored})


def _has_same_tokens(checkpoint: Checkpoint) -> bool:
    """vLLM constrains replies by the base's tokenizer."""
    if not has_tokenizer(checkpoint.repo):
        return False
    own, base = read_vocabulary(checkpoint.small_files), read_vocabulary(checkpoint.repo)
    return own.base | own.added == base.base | base.added
