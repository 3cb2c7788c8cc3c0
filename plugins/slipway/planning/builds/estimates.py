"""Sums a layout up as the numbers that pods are sized by."""

import math
from collections import Counter

from slipway.planning.builds.layout import Conversion, Layout
from slipway.planning.builds.stages import stage_needs
from slipway.planning.plan import BuildPlan
from slipway.submission.model import Kind


def plan_build(layout: Layout, kind: Kind, *, measure: bool = False) -> BuildPlan:
    checkpoint, recipe = layout.checkpoint, layout.recipe
    steps = [step for steps in layout.conversions.values() for step in steps if step.stored]
    stored: Counter[str] = Counter()  # Bytes, by type.
    for tensor in (tensor for step in steps for tensor in (step.stored, step.scales) if tensor):
        stored[tensor.dtype] += tensor.nbytes
    measured = layout.calibrated or (measure and checkpoint.runs_by_layer)
    if checkpoint.slots:
        parameters = sum(math.prod(slot.shape) for slot in checkpoint.slots.values())
    else:  # In a reward model that is packed already, one I32 holds up to eight weights.
        parameters = sum(step.source.elements * (8 if step.source.dtype == "I32" else 1) for step in steps)
    return BuildPlan(
        kind=kind,
        repo=checkpoint.submitted.name,
        commit=recipe.commit,
        profile=recipe.profile,
        base_repo=checkpoint.repo.name if checkpoint.adapter else None,
        base_commit=recipe.base_commit,
        repairs=recipe.repairs,
        calibration=recipe.calibration,
        measured=measured,
        **(stage_needs(layout)._asdict() if measured else {}),
        source_bytes=checkpoint.source_bytes,
        stored_bytes=stored.total(),
        parameters=parameters,
        gpu_bytes=stored.total() - stored["F32"] // 2,
        scratch_bytes=checkpoint.largest_pickle_bytes + _merging_bytes(layout, steps),
        cache_bytes_per_token=checkpoint.cache.per_token,
        sliding_cache_bytes_per_token=checkpoint.cache.sliding_per_token,
        sliding_window=checkpoint.dimensions.sliding_window if checkpoint.dimensions else 0,
        state_bytes=checkpoint.cache.state,
        cache_parallel=checkpoint.cache.max_parallel,
        max_parallel=layout.max_parallel(),
    )


def _merging_bytes(layout: Layout, steps: list[Conversion]) -> int:
    """The adapter's file waits on disk. A tensor that cannot be merged row by row is held whole, and in 32 bits."""
    if not (adapter := layout.checkpoint.adapter):
        return 0
    whole = [step.source.elements for step in steps if any(update.needs_all_rows for update in step.updates)]
    return adapter.repo.files[adapter.file.name].size + 16 * max(whole, default=0)
