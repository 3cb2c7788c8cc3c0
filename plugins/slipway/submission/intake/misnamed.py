"""What someone means by a field that other tools have."""

from collections.abc import Collection

from slipway.core.text import did_you_mean

_MEANT = {
    "max_output_tokens": ("max_tokens", "max_new_tokens", "max_completion_tokens"),
    "stopping_words": ("stop", "stop_words", "stop_sequences", "stop_strings"),
    "model_repo": ("model", "repo", "model_id", "repo_id"),
    "model_revision": ("revision",),
    "base_repo": ("base_model",),
    "profile": ("quantization",),
    "min_replicas": ("replicas",),
}
_ELSEWHERE = {
    "A system message is a part of each request. Remove it.": ("system_prompt", "system", "system_message"),
    "Give an adapter as model_repo, in a submission of its own.": ("adapter", "adapters", "lora", "loras"),
    "Remove it, and set your token with `slipway hub-token set`.": ("hf_token_secret", "token_secret"),
}


def advice_on(name: str, fields: Collection[str]) -> str:
    meant = (f"Did you mean {field}?" for field, names in _MEANT.items() if name in names and field in fields)
    elsewhere = (advice for advice, names in _ELSEWHERE.items() if name in names)
    return next(meant, None) or next(elsewhere, None) or did_you_mean(name, fields) or "Remove it."
