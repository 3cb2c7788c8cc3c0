"""What `slipway apply` has made, and what one `apply` is about."""

import re
from datetime import datetime
from typing import Literal

from pydantic import Field

from slipway.core.errors import Failure
from slipway.core.frozen import Frozen
from slipway.serving.endpoints import Endpoint
from slipway.serving.service import Replicas
from slipway.submission.model import Name, Submission

APPLY_TAG = "-by-apply"
"""In the id of each run that it starts, followed by its number."""
_MAX_NAMES = 10_000
HoldCause = Literal["rollback", "failed canary", "arena's winner"]


def apply_tag(number: int) -> str:
    return f"{APPLY_TAG}-{number}"


def apply_number(run_id: str) -> int:
    """0 for a run that no `apply` started."""
    found = re.search(rf"{APPLY_TAG}-([0-9]{{1,15}})", run_id)
    return int(found[1]) if found else 0


class Scope(Frozen):
    owners: tuple[Name, ...] = Field(max_length=_MAX_NAMES)
    names: tuple[Name, ...] = Field(max_length=_MAX_NAMES)
    """Of its models and endpoints."""
    prunes: bool

    def overlaps(self, other: "Scope") -> bool:
        """One that prunes is about all that its owners have."""
        shares_a_name = self.prunes or other.prunes or not set(self.names).isdisjoint(other.names)
        return shares_a_name and not set(self.owners).isdisjoint(other.owners)


class Version(Frozen):
    name: str
    submission_id: str
    applied_from: str
    is_deployed: bool
    is_inactive: bool
    replicas: Replicas | None
    owner: str | None
    asked: Submission
    commits: dict[str, str]


class Hold(Frozen):
    """An endpoint has been taken from a version, by a decision that `apply` leaves standing."""

    endpoint: str
    applied_from: str
    cause: HoldCause


class Applied(Frozen):
    user: str
    at: datetime
    """The server's time."""
    versions: tuple[Version, ...]
    """Those of the user and of the user's teams that are not torn down, oldest first."""
    endpoints: tuple[Endpoint, ...]
    """Everyone's."""
    own_endpoints: tuple[str, ...]
    """Those of the same owners that an `apply` made."""
    holds: tuple[Hold, ...]
    overtaken: Failure | None = None
    """Why the `apply` that asks must stop."""
