"""Writes a stage's shards, and reads back those that an earlier try finished."""

import hashlib
from collections.abc import Iterator, Mapping

from slipway.planning.builds.layout import Conversion
from slipway.storage.formats import StoredFile
from slipway.storage.store import Store
from slipway_quantizer.journal import Journal, Receipt
from slipway_quantizer.layerwise.layer import Layer
from slipway_quantizer.layerwise.packing import Packed
from slipway_quantizer.shards import Shard


def module_of(step: Conversion) -> str:
    assert step.scales
    return step.scales.name.removesuffix(".weight_scale")


def write_shard(shard: Shard, source: Mapping[str, memoryview], layer: Layer | None, store: Store) -> Receipt:
    parts, errors = [memoryview(shard.header)], {}
    for step in shard.steps:
        if step.scales and layer:
            parts += layer.packed[name := module_of(step)]
            errors[name] = layer.errors[name]
        else:
            parts.append(source[step.source.name])
    digest = hashlib.sha256()
    with store.create(shard.name) as write:
        for part in parts:
            digest.update(part)
            write(part)
    file = StoredFile(name=shard.name, size=sum(map(len, parts)), sha256=digest.hexdigest())
    return Receipt(file=file, errors=errors, source_digest="")


def read_finished(shard: Shard, store: Store, journal: Journal) -> Iterator[tuple[str, Packed]]:
    """Its quantized matrices. A shard that has changed since is forgotten, and so is made again."""
    if not (receipt := journal.receipts.get(shard.name)):
        return
    data, start = memoryview(bytearray(store.read(shard.name) or b"")), len(shard.header)
    if hashlib.sha256(data).hexdigest() != receipt.file.sha256:
        journal.forget([shard])
        return
    for step in shard.steps:
        if step.stored and step.scales:
            middle = start + step.stored.nbytes
            # Copied, since a tensor's memory must be aligned.
            yield module_of(step), Packed(data[start:middle], memoryview(bytearray(data[middle : start + step.nbytes])))
        start += step.nbytes
