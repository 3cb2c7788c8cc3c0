"""Builds a model: validates, writes what is not written yet, and ends with the manifest."""

import hashlib
import logging
from contextlib import closing
from functools import partial

from slipway.checkpoint.reader import read_checkpoint
from slipway.core.text import format_size, printable
from slipway.hub.repo import Repo
from slipway.planning.builds.layout import Layout, lay_out
from slipway.planning.builds.small_files import as_json, copied_files
from slipway.planning.plan import CalibrationSuite
from slipway.storage.formats import MANIFEST_NAME, Manifest, StoredFile
from slipway.storage.store import Store
from slipway.submission.model import Profile
from slipway_quantizer.journal import Journal, finished_build
from slipway_quantizer.layerwise.build import build_by_layer
from slipway_quantizer.progress import Progress
from slipway_quantizer.shards import Shard, plan_shards
from slipway_quantizer.streaming.pipeline import Pipeline

log = logging.getLogger(__name__)

DEFAULT_SHARD_BYTES = 2_000_000_000


def build(
    repo: Repo,
    store: Store,
    profile: Profile,
    *,
    device: str = "auto",
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    base: Repo | None = None,
    skip_towers: bool = False,
    calibrate: bool = False,
    suite: CalibrationSuite | None = None,
    measure: bool = False,
) -> Manifest:
    """With a `base`, `repo` is an adapter to merge into it."""
    checkpoint = read_checkpoint(repo, base=base, skip_towers=skip_towers)
    layout = lay_out(checkpoint, profile, calibrate=calibrate, suite=suite)
    for repair in layout.checkpoint.repairs:
        log.warning("%s", printable(repair.message))
    if layout.profile is not profile:
        log.warning("%s cannot be quantized, or is already; storing it as it is", repo.name)
    by_layer = layout.calibrated or (measure and layout.checkpoint.runs_by_layer)
    if (calibrate and not layout.calibrated) or (measure and not by_layer):
        log.warning("%s cannot be calibrated or measured as %s; going on without that", repo.name, layout.profile)
    if manifest := finished_build(store, layout):
        log.info("%s holds this build already", store.uri)
        return manifest
    shards = plan_shards(layout, shard_bytes, by_layer=by_layer)
    small_files = _small_files(layout, shards)
    source_bytes = layout.checkpoint.source_bytes
    other_plan = partial(plan_shards, layout, shard_bytes, by_layer=not by_layer and layout.checkpoint.runs_by_layer)
    journal = Journal(store, layout, shards, other_plan)
    log.info("Building %s (%s) as %s", repo.name, format_size(source_bytes), layout.profile)
    measurements = None
    with closing(journal), Progress(source_bytes) as progress:
        if by_layer:
            measurements = build_by_layer(layout, shards, store, journal, progress, device=device, measure=measure)
        else:
            with Pipeline(layout, store, device) as pipeline:
                pipeline.convert(shards, journal, progress)
    files = [journal.receipts[shard.name].file for shard in shards]
    for name, data in small_files.items():
        store.write(name, data)
        files.append(StoredFile(name=name, size=len(data), sha256=hashlib.sha256(data).hexdigest()))
    manifest = Manifest(
        repo=repo.name,
        commit=repo.commit,
        profile=layout.profile,
        base_repo=base.name if base else None,
        base_commit=layout.recipe.base_commit,
        repairs=layout.recipe.repairs,
        calibration=layout.recipe.calibration,
        narrow_group=layout.recipe.narrow_group,
        measurements=measurements,
        source_bytes=source_bytes,
        files=tuple(files),
        layer_errors={name: error for shard in shards for name, error in journal.receipts[shard.name].errors.items()},
    )
    store.write(MANIFEST_NAME, manifest.model_dump_json(indent=1).encode())
    journal.discard()
    log.info("Stored %s in %s", format_size(manifest.stored_bytes), store.uri)
    return manifest


def _small_files(layout: Layout, shards: list[Shard]) -> dict[str, bytes]:
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for shard in shards for tensor in shard.tensors)},
        "weight_map": {tensor.name: shard.name for shard in shards for tensor in shard.tensors},
    }
    return {"config.json": as_json(layout.config()), "model.safetensors.index.json": as_json(index)} | copied_files(
        layout
    )
