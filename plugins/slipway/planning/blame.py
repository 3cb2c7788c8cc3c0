"""Which repo an error is about, and whose fault a broken reward model is."""

from slipway.core.errors import Code, Owner, SlipwayError
from slipway.hub.repo import name_field
from slipway.submission.model import Kind, Submission


def blame_build(error: SlipwayError, kind: Kind, asked: Submission) -> SlipwayError:
    """For an error from the inspector or the quantizer."""
    return blame_default_reward(name_field(error, "reward" if kind == "reward" else "model"), asked)


def blame_default_reward(error: SlipwayError, asked: Submission) -> SlipwayError:
    """It is the platform's only if the submitter chose neither the repo nor its revision."""
    is_default = asked.reward_repo is None and asked.reward_revision is None
    if not (is_default and error.field in ("reward_repo", "reward_revision") and error.code.owner is Owner.SUBMITTER):
        return error
    message = f"The platform's default reward model is broken ({error.code}): {error.message}"
    remedy = "Fix SLIPWAY_DEFAULT_REWARD_REPO or its model, then resubmit."
    return SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)
