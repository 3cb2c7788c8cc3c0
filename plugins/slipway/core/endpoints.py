"""An endpoint: a name with an address that stays, pointing to one submission."""

from datetime import datetime
from enum import StrEnum

from slipway.core.frozen import Frozen


class EndpointAction(StrEnum):
    PROMOTE = "promote"
    ROLLBACK = "rollback"
    DELETE = "delete"


class EndpointChange(Frozen):
    action: EndpointAction
    submission_id: str | None
    at: datetime
    by: str
    user: str | None


class Endpoint(Frozen):
    name: str
    url: str | None
    """None until its Service exists and has an address."""
    submission_id: str
    previous: str | None
    """Where a rollback would go."""
    serving: bool
    """Its Service points to the submission, which is deployed and was ready when last seen."""


class EndpointDetail(Endpoint):
    history: tuple[EndpointChange, ...]
    """The latest changes, newest first."""
