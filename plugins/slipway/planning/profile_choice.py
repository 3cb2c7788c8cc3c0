"""Chooses how a chat model is built on this platform: its profile, and whether it is calibrated and measured."""

from contextlib import suppress
from dataclasses import replace

from slipway.checkpoint.reader import Checkpoint
from slipway.core.errors import SlipwayError
from slipway.planning.builds.estimates import plan_build
from slipway.planning.builds.layout import lay_out
from slipway.planning.engine_support import check_profile
from slipway.planning.plan import BuildPlan, Plan
from slipway.planning.sizing import can_run_by_layer, fewest_gpus
from slipway.planning.unmerged import with_room_for_adapters
from slipway.settings import Settings
from slipway.submission.model import Profile, Submission

# By the KL divergences in docs/benchmarks.md.
MOST_ACCURATE_FIRST = (Profile.NONE, Profile.W8A16, Profile.FP8, Profile.W8A8, Profile.W4A16)
_UNMEASURED = {"measured": False, "disk_bytes": 0, "host_bytes": 0, "device_bytes": 0}


def wants_calibration(submission: Submission, settings: Settings) -> bool:
    return bool(settings.quantizer_gpus) if submission.calibrate is None else submission.calibrate


def plan_chat_model(checkpoint: Checkpoint, profile: Profile, submission: Submission, settings: Settings) -> BuildPlan:
    """Where one layer is too large for the quantizer, it goes without calibrating, and then without measuring."""
    layout = lay_out(checkpoint, profile, calibrate=wants_calibration(submission, settings))
    check_profile(layout.profile, checkpoint, settings)
    build = plan_build(layout, "model", measure=True)
    if layout.calibrated and not can_run_by_layer(build, settings):
        build = plan_build(replace(layout, calibrated=False), "model", measure=True)
    build = build if can_run_by_layer(build, settings) else build.model_copy(update=_UNMEASURED)
    return with_room_for_adapters(build, checkpoint, settings) if submission.placement == "shared" else build


def choose_profile(plan: Plan, checkpoint: Checkpoint, settings: Settings) -> Plan:
    """Of the profiles that need the fewest GPUs, the most accurate. If none fits, the smallest, to be refused."""
    fitting: dict[int, Plan] = {}
    for profile in MOST_ACCURATE_FIRST if checkpoint.quantizable else [Profile.NONE]:
        with suppress(SlipwayError):  # The platform cannot serve it, or it is too large.
            model = plan_chat_model(checkpoint, profile, plan.submission, settings)
            chosen = plan.submission.model_copy(update={"profile": model.profile, "auto_profile": False})
            plan = Plan(
                submission=chosen, builds=tuple(model if each.kind == "model" else each for each in plan.builds)
            )
            fitting.setdefault(fewest_gpus(plan, settings), plan)
        if 1 in fitting:
            break
    return fitting[min(fitting)] if fitting else plan
