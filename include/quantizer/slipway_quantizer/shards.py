"""Divides a layout into output files."""

import struct
from dataclasses import dataclass

from slipway.checkpoint.weights.tensors import Tensor, write_header
from slipway.planning.builds.estimates import plan_stages
from slipway.planning.builds.layout import Conversion, Layout


@dataclass(frozen=True)
class Shard:
    """One output file. Its tensors all come from one source, so a retry needs to read only that."""

    name: str
    source: str
    """A file's name or, in a build that is made one layer at a time, a stage's number."""
    steps: list[Conversion]
    tensors: list[Tensor]
    header: bytes
    """All that precedes the first step's bytes."""


def plan_shards(layout: Layout, most_bytes: int, *, by_layer: bool = False) -> list[Shard]:
    """Only a tensor that is larger by itself makes a shard larger than `most_bytes`."""
    stages = enumerate(plan_stages(layout) if by_layer else ())
    sources = {str(number): stage.steps for number, stage in stages} or layout.conversions
    runs: list[tuple[str, list[Conversion]]] = []
    for source, steps in sources.items():
        if not any(step.stored for step in steps):
            continue
        runs.append((source, []))
        used = 0
        for step in steps:
            # With room for its entries in the header.
            cost = step.nbytes + 3 * (len(step.source.name) + 128) if step.stored else 0
            if used and cost and used + cost > most_bytes:
                runs.append((source, []))
                used = 0
            runs[-1][1].append(step)
            used += cost
    return [
        _shard(f"model-{number:05}-of-{len(runs):05}.safetensors", source, steps, layout)
        for number, (source, steps) in enumerate(runs, 1)
    ]


def _shard(name: str, source: str, steps: list[Conversion], layout: Layout) -> Shard:
    packed = [step for step in steps if step.scales and layout.scheme and layout.scheme.packed]
    # The shapes are known already, and at the front their 64-bit values are aligned.
    shapes = [Tensor(step.stored.name.replace("_packed", "_shape"), "I64", (2,)) for step in packed if step.stored]
    tensors = shapes + [tensor for step in steps for tensor in (step.stored, step.scales) if tensor]
    header = write_header(tensors) + b"".join(struct.pack("<2q", *step.source.shape) for step in packed)
    return Shard(name, source, steps, tensors, header)
