"""Chooses how a chat model is built: its profile, whether it is calibrated, and whether its adapter is merged."""

import re
from contextlib import suppress
from dataclasses import replace

from slipway.checkpoint.adapter.merge_plan import LowRank
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.vocabulary import has_tokenizer, read_vocabulary
from slipway.core.errors import SlipwayError
from slipway.planning.builds.estimates import plan_build
from slipway.planning.builds.layout import lay_out
from slipway.planning.engine_support import check_profile
from slipway.planning.images import with_images
from slipway.planning.plan import BuildPlan, CalibrationSuite, Plan
from slipway.planning.sizing import can_run_by_layer, fewest_gpus
from slipway.settings import Settings
from slipway.storage.formats import ADAPTER_FORMAT
from slipway.submission.model import Profile, Submission

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""Those on which both engines have been shown to compute what peft does."""
_PROJECTION = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")
# By the KL divergences in docs/benchmarks.md.
MOST_ACCURATE_FIRST = (Profile.NONE, Profile.W8A16, Profile.FP8, Profile.W8A8, Profile.W4A16)
_UNMEASURED = {"measured": False, "disk_bytes": 0, "host_bytes": 0, "device_bytes": 0}


def with_room_for_adapters(build: BuildPlan, base: Checkpoint, settings: Settings) -> BuildPlan:
    """For the model of a shared service."""
    if base.config["model_type"] not in FAMILIES or base.compressed:
        return build
    widths = sum(sum(slot.shape) for slot in base.slots.values() if _PROJECTION.fullmatch(slot.name))
    rank = settings.shared_max_rank
    return build.model_copy(update={"adapter_rank": rank, "adapter_bytes": 2 * rank * widths})


def why_merged(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """None if the engines take the adapter as it is. vLLM refuses most of these, and drops an embedding's LoRA."""
    adapter = checkpoint.adapter
    assert adapter
    updates = [update for each in checkpoint.updates.values() for update in each]
    low_ranks = [update for update in updates if isinstance(update, LowRank)]
    rank, most = max((update.a.shape[0] for update in low_ranks), default=0), settings.shared_max_rank
    reasons = {
        f"its family is not one of {', '.join(FAMILIES)}": checkpoint.config["model_type"] not in FAMILIES,
        "it is a DoRA": any(update.magnitude for update in low_ranks),
        "it adds tokens": has_tokenizer(adapter.repo) and not _has_same_tokens(checkpoint),
        "it trains embeddings or the head": not all(map(_PROJECTION.fullmatch, checkpoint.updates)),
        "it saves whole modules": not low_ranks or 2 * len(low_ranks) != len(adapter.file.tensors),
        f"its rank is {rank}, which is over {most}": rank > most,
        "it is a pickle, not safetensors": adapter.file.pickled,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def as_adapter(merged: BuildPlan, checkpoint: Checkpoint) -> BuildPlan:
    """Its pod measures the unquantized merged model, and so needs as much as one that builds that."""
    adapter = checkpoint.adapter
    assert adapter
    stored = 4 * sum(tensor.elements for tensor in adapter.file.tensors)
    return merged.model_copy(update={"kind": "adapter", "adapter_format": ADAPTER_FORMAT, "stored_bytes": stored})


def _has_same_tokens(checkpoint: Checkpoint) -> bool:
    """vLLM constrains replies by the base's tokenizer."""
    if not has_tokenizer(checkpoint.repo):
        return False
    own, base = read_vocabulary(checkpoint.small_files), read_vocabulary(checkpoint.repo)
    return own.base | own.added == base.base | base.added


def wants_calibration(submission: Submission, settings: Settings) -> bool:
    return (
        bool(submission.calibration or settings.quantizer_gpus)
        if submission.calibrate is None
        else submission.calibrate
    )


def plan_chat_model(
    checkpoint: Checkpoint,
    profile: Profile,
    submission: Submission,
    settings: Settings,
    suite: CalibrationSuite | None = None,
) -> BuildPlan:
    """Where one layer is too large for the quantizer, it goes without calibrating, and then without measuring."""
    layout = lay_out(checkpoint, profile, calibrate=wants_calibration(submission, settings), suite=suite)
    check_profile(layout.profile, checkpoint, settings)
    build = plan_build(layout, "model", measure=True)
    if layout.calibrated and not can_run_by_layer(build, settings):
        build = plan_build(replace(layout, calibrated=False), "model", measure=True)
    build = build if can_run_by_layer(build, settings) else build.model_copy(update=_UNMEASURED)
    build = with_images(build, checkpoint, submission, settings)
    return with_room_for_adapters(build, checkpoint, settings) if submission.placement == "shared" else build


def choose_profile(
    plan: Plan, checkpoint: Checkpoint, settings: Settings, suite: CalibrationSuite | None = None
) -> Plan:
    """Of the profiles that need the fewest GPUs, the most accurate. If none fits, the smallest, to be refused."""
    fitting: dict[int, Plan] = {}
    for profile in MOST_ACCURATE_FIRST if checkpoint.quantizable else [Profile.NONE]:
        with suppress(SlipwayError):  # The platform cannot serve it, or it is too large.
            model = plan_chat_model(checkpoint, profile, plan.submission, settings, suite)
            chosen = plan.submission.model_copy(update={"profile": model.profile, "auto_profile": False})
            plan = Plan(
                submission=chosen, builds=tuple(model if each.kind == "model" else each for each in plan.builds)
            )
            fitting.setdefault(fewest_gpus(plan, settings), plan)
        if 1 in fitting:
            break
    return fitting[min(fitting)] if fitting else plan
