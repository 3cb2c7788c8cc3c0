"""Finds the name that a tensor is stored under, whatever wrapped the model when it was saved."""

import re
from collections.abc import Iterable

from slipway.checkpoint.family.architectures import Architecture

# torch.compile, FSDP, activation checkpointing and peft insert these at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")


def split_suffix(name: str) -> tuple[str, str]:
    module, _, suffix = name.rpartition(".")
    return module, suffix


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name) if "._" in f".{name}" or "base_layer" in name else name


class Names:
    def __init__(self, architecture: Architecture, found: Iterable[str]) -> None:
        """`found` are the repo's names. What stands before its embedding's may stand before any other."""
        self._architecture = architecture
        self._body = architecture.embedding.partition(".")[0]
        ending = f".{architecture.embedding.rpartition('.')[2]}.weight"
        embedding = next((name for name in map(without_wrappers, found) if name.endswith(ending)), "")
        self._prefixes = [
            "",
            *(embedding[: dot.end()] for dot in re.finditer(r"\.", embedding.removesuffix(".weight"))),
        ]
        self._known = {*architecture.modules, *architecture.parameters, *architecture.fused_experts}
        self._roots = {name.partition(".")[0] for name in (*self._known, *architecture.renames)}
        self._roots |= set(architecture.towers)

    def stored(self, name: str) -> str | None:
        """None for a tensor outside the model, such as a value head."""
        name = without_wrappers(name)
        bare = [name.removeprefix(prefix) for prefix in self._prefixes if name.startswith(prefix)]
        # A model that was saved without its head has no prefix for its body.
        for candidate in (*bare, *(f"{self._body}.{each}" for each in bare)):
            if known := self._in_catalog(candidate):
                return known
        return next((each for each in bare if each.partition(".")[0] in self._roots), None)

    def is_plain(self, name: str, stored: str) -> bool:
        """Whether every loader takes `name` for `stored`. GPT-2's own checkpoints leave the prefix off."""
        return stored in (name, f"{self._body}.{name}")

    def _in_catalog(self, name: str) -> str | None:
        pattern, numbers = self._architecture.pattern(name)
        module, suffix = split_suffix(pattern)
        for key, rest in ((pattern, ""), (module, f".{suffix}")):
            if key in self._known or (key := self._architecture.renames.get(key, "")):
                return key.format_map(numbers) + rest
        return None
