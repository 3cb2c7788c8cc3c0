"""The order in which a build's tensors are needed when the model is run one layer at a time."""

from collections import Counter, defaultdict
from typing import NamedTuple

from slipway.planning.builds.layout import Conversion, Layout

CALIBRATION_TOKENS = 6144
MEASURED_TOKENS = 192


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
    return Needs(
        disk_bytes=in_use + max(sizes.values()),  # One more is downloaded ahead.
        host_bytes=2 * outside + 3 * max(layers),
        # In 32 bits. Loading holds experts twice, and so does comparing two models' logits.
        device_bytes=4 * (2 * weights + calibrating + 4 * MEASURED_TOKENS * max(checkpoint.embeddings, widest)),
    )
