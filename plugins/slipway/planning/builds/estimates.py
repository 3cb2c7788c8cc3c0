"""Sums a layout up as the numbers that pods are sized by, and as the stages of a build that runs layer by layer."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from slipway.planning.builds.layout import Conversion, Layout
from slipway.planning.plan import BuildPlan
from slipway.submission.model import Kind

CALIBRATION_TOKENS = 6144
MEASURED_TOKENS = 192
MOST_LANES = 4
"""The most tensors that are read at once, and the most layers or files that are written."""
GPU_BLOCK_BYTES = 32 << 20
"""A lane rounds this much at a time, in buffers of seven times the size."""
EXPERT_BATCH_FLOATS = 1 << 27
"""The least working memory for calibrating experts together."""


class Stage(NamedTuple):
    steps: list[Conversion]
    files: set[str]
    """The source files that hold them."""


def plan_stages(layout: Layout) -> list[Stage]:
    """First everything outside the decoder's layers, and then each layer."""
    slots = layout.checkpoint.slots
    places = [
        (file, step, slots[step.source.name])
        for file, steps in layout.conversions.items()
        for step in steps
        if step.stored
    ]
    # A tower for images or sound has layers too.
    stacks = Counter(
        slot.pattern.partition("{layer}")[0] for _, step, slot in places if slot.layer >= 0 and step.is_run
    )
    decoder = f"{stacks.most_common(1)[0][0]}{{layer}}"
    stages: dict[int, Stage] = defaultdict(lambda: Stage([], set()))
    for file, step, slot in places:
        stage = stages[slot.layer if slot.pattern.startswith(decoder) else -1]
        stage.steps.append(step)
        stage.files.add(file)
    return [stages[number] for number in sorted(stages)]


def file_lifetimes(stages: list[Stage]) -> dict[str, range]:
    """The stages during which each source file must be on disk, in the order in which they are first needed."""
    lifetimes: dict[str, range] = {}
    for number, stage in enumerate(stages):
        for file in sorted(stage.files):
            lifetimes[file] = range(lifetimes[file].start if file in lifetimes else number, number + 1)
    return lifetimes | dict.fromkeys(sorted(stages[0].files), range(len(stages)))  # The head is needed last.


class Needs(NamedTuple):
    disk_bytes: int
    host_bytes: int
    device_bytes: int


def stage_needs(layout: Layout) -> Needs:
    checkpoint, stages = layout.checkpoint, plan_stages(layout)
    sizes = {file.name: checkpoint.repo_with(file).files[file.name].size for file in checkpoint.files}
    lifetimes = file_lifetimes(stages)
    in_use = max(sum(sizes[file] for file in lifetimes if number in lifetimes[file]) for number in range(len(stages)))
    outside, *layers = (sum(step.source.nbytes for step in stage.steps) for stage in stages)
    weights = max(sum(step.source.elements for step in stage.steps if step.is_run) for stage in stages)
    widest = max(max(step.source.shape, default=0) for stage in stages[1:] for step in stage.steps)
    calibrating = (4 * widest + 5 * CALIBRATION_TOKENS) * widest if layout.calibrated else 0
    # Loading holds experts three times: apart, stacked and joined. Comparing two models' logits holds the head twice.
    held = (3 if checkpoint.has_experts else 2) * weights
    if checkpoint.has_experts and layout.calibrated:
        held = max(held, weights + EXPERT_BATCH_FLOATS)
    largest = max(step.source.nbytes for stage in stages[1:] for step in stage.steps)
    stored = max(sum(step.nbytes for step in stage.steps) for stage in stages[1:])
    read_ahead = max(layers) + stored + MOST_LANES * 7 * min(largest, GPU_BLOCK_BYTES)
    floats = held + calibrating + 4 * MEASURED_TOKENS * max(checkpoint.embeddings, widest)
    return Needs(
        disk_bytes=in_use + max(sizes.values()),  # One more is downloaded ahead.
        # On a GPU, each lane has a pinned buffer, whose size torch rounds up to a power of two.
        host_bytes=2 * outside + max(2 * max(layers), 2 * MOST_LANES * largest) + (MOST_LANES + 2) * stored,
        device_bytes=4 * floats + read_ahead,
    )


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
        calibration_suite=layout.suite if layout.calibrated else None,
        narrow_group=recipe.narrow_group,
        skips_towers=False,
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
