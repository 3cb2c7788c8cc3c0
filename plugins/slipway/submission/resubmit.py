"""Builds the conf of a submission's next version."""

from collections.abc import Mapping
from typing import Any

from slipway.submission.model import Policy, Submission
from slipway.submission.naming import series_of

_GROUPS = ("generation_params", "formatter", "reward_formatter")


def resubmission_conf(
    submission: Submission, changes: Mapping[str, Any], policy: Policy, *, keep_developer: bool
) -> dict[str, Any]:
    """The submission without its id, with `changes` applied. They may be written in any way that a conf may.

    It loses its endpoint and arena too, so that an experiment takes no traffic unless `changes` say so.
    """
    conf = submission.as_conf("submission_id", "endpoint", "arena", "applied_from")
    if submission.submission_id:
        conf["series"] = series_of(submission.submission_id)
    if not keep_developer:
        del conf["developer_uid"]
    if submission.model_name == submission.submission_id:
        del conf["model_name"]
    if (submission.max_latency_s or 0) > policy.max_latency_s:
        del conf["max_latency_s"]  # The platform has become stricter than was asked for, so its limit applies.
    if "profile" in changes:
        conf.pop("auto_profile", None)
        conf["calibrate"] = conf["calibrate"] and None  # True suits only the old profile.
        if str(changes["profile"]).strip().lower() not in ("w4a16", "auto"):
            conf.pop("calibration", None)
    if "model_repo" in changes:
        conf |= {"base_repo": None, "base_revision": None}
    if changes.keys() & {"model_repo", "model_revision"}:
        conf.pop("labels", None)  # They say where other weights came from.
    for kind in ("model", "base", "reward"):
        if f"{kind}_repo" in changes:
            del conf[f"{kind}_revision"]
    for group in _GROUPS:
        if conf.get(group) and group != "reward_formatter":
            conf[group] = {name: value for name, value in conf[group].items() if name not in changes}
        change = changes.get(group, {})
        conf[group] = (conf.get(group) or {}) | change if isinstance(change, dict) else change
    return conf | {name: value for name, value in changes.items() if name not in _GROUPS}
