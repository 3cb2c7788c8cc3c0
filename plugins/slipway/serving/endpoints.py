"""An endpoint: a name with an address that stays, pointing to one submission."""

from datetime import datetime
from enum import StrEnum
from typing import Self

from pydantic import model_validator

from slipway.core.confs import Conf
from slipway.core.frozen import Frozen
from slipway.submission.model import EndpointName, SubmissionId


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


class EndpointRequest(Conf):
    problem = "The conf does not say how to change which endpoint."
    remedy = (
        'Give {"endpoint": "…"}, in small letters, digits and hyphens, '
        'with the "submission_id" to promote, or with "action": "rollback" or "delete".'
    )

    endpoint: EndpointName
    action: EndpointAction = EndpointAction.PROMOTE
    submission_id: SubmissionId | None = None

    @model_validator(mode="after")
    def _only_a_promotion_names_a_submission(self) -> Self:
        if (self.action is EndpointAction.PROMOTE) == (self.submission_id is None):
            raise ValueError(self.problem)
        return self
