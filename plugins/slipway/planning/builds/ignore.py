"""The Linear layers that a quantized build leaves as they are. Loaders take all others for quantized."""

import re
from collections.abc import Mapping

from slipway.checkpoint.family.architectures import Architecture, Role
from slipway.checkpoint.weights.slots import Slot


def ignore_list(architecture: Architecture, slots: Mapping[str, Slot]) -> list[str]:
    """It matches the ends of names, since transformers and vLLM each put their own prefixes before them."""
    roles = {slot.pattern.removesuffix(".weight"): slot.role for slot in slots.values()}
    in_memory = {stored: name for name, stored in architecture.renames.items()}

    def spellings(quantized: bool) -> set[str]:
        chosen = [name for name, role in roles.items() if role is not Role.KEPT and role.quantized == quantized]
        return {spelling for name in chosen for spelling in (name, in_memory.get(name, name))}

    quantized = spellings(quantized=True)
    endings = {
        _shortest_ending(name, quantized)
        for name in spellings(quantized=False) - {architecture.head, "lm_head"}
        if not architecture.in_tower(name)
    }
    return [
        *sorted({"lm_head", architecture.head}),  # vLLM calls every model's head lm_head.
        *(["re:.*\\.lm_head$"] if architecture.towers and "lm_head" not in endings else []),
        *(f"re:.*\\.{ending}$" for ending in sorted(endings)),
        *(f"re:(.*\\.)?{tower}(\\..*)?$" for tower in architecture.towers),
    ]


def _shortest_ending(name: str, quantized: set[str]) -> str:
    """A regular expression for as much of the name as tells it from every quantized one."""
    parts = name.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts) - 1, 0, -1))
    ending = next((each for each in endings if not any(other.endswith(f".{each}") for other in quantized)), name)
    return re.sub(r"\\{(layer|expert)\\}", r"\\d+", re.escape(ending))
