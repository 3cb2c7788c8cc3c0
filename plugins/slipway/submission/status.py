"""A submission's statuses, and what a user can ask to have done with it."""

from enum import StrEnum


class Status(StrEnum):
    PENDING = "pending"
    DEPLOYED = "deployed"
    FAILED = "failed"
    INACTIVE = "inactive"
    TORNDOWN = "torndown"


# A submission in one of these counts against quotas, and its id cannot be submitted again.
LIVE = (Status.PENDING, Status.DEPLOYED)


class Action(StrEnum):
    RETRY = "retry"
    RESUBMIT = "resubmit"
    REDEPLOY = "redeploy"
    DEACTIVATE = "deactivate"
    TEARDOWN = "teardown"
