"""Checks a reward model's head and embedding against its config."""

from collections.abc import Mapping
from typing import Any

from slipway.checkpoint.family.names import without_wrappers
from slipway.checkpoint.weights.tensors import Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote

_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_EMBEDDINGS = (
    "word_embeddings.weight",
    "tok_embeddings.weight",
    "embed_tokens.weight",
    "embed_in.weight",
    "wte.weight",
)


def check_classifier(repo: str, config: Mapping[str, Any], tensors: list[Tensor]) -> int:
    """Returns how many tokens it has an embedding for."""
    head = next((tensor for tensor in tensors if without_wrappers(tensor.name) in _HEADS and tensor.shape), None)
    embedding = next((tensor for tensor in tensors if tensor.name.endswith(_EMBEDDINGS) and tensor.shape), None)
    remedy = "Upload the config and the weights from one `save_pretrained` of the classifier."
    if head is None or embedding is None:
        part = "classification head" if head is None else "embedding"
        raise SlipwayError(Code.INCOMPLETE_REPO, f"The weights of {repo} have no {part}.", remedy)
    names = config.get("id2label")
    labels = config.get("num_labels") or (len(names) if isinstance(names, dict) else 2)
    for tensor, rows in ((head, labels), (embedding, config.get("vocab_size", embedding.shape[0]))):
        if tensor.shape[0] != rows:
            message = f"{tensor.name} in {repo} has {tensor.shape[0]} rows, but config.json calls for {quote(rows)}."
            raise SlipwayError(Code.INCONSISTENT_REPO, message, remedy)
    return embedding.shape[0]
