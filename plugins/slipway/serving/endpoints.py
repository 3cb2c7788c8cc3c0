"""An endpoint: a name with an address that stays, and the submissions that share its traffic."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from slipway.core.confs import Conf
from slipway.core.frozen import Frozen
from slipway.serving.canary import Canary
from slipway.serving.feedback import Thumbs
from slipway.submission.generation import Integer
from slipway.submission.model import EndpointName, SubmissionId

MAX_TARGETS = 16
Weights = Annotated[
    dict[SubmissionId, Annotated[Integer, Field(ge=0, le=1_000_000)]],
    Field(min_length=1, max_length=MAX_TARGETS),
    BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given),
]
"""By submission. Only their ratios count."""


class EndpointAction(StrEnum):
    PROMOTE = "promote"
    CANARY = "canary"
    SPLIT = "split"
    ROLLBACK = "rollback"
    DELETE = "delete"
    UNDO = "undo"
    """How a canary that did not pass ends. Nobody asks for it."""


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
    """Of a split, the one with the most weight. Of a canary, the incumbent."""
    previous: str | None
    """Where a rollback would go."""
    serving: bool
    """Its Service leads to the gateway, and that submission is deployed and was ready when last seen."""
    weights: dict[str, int] = Field(default_factory=dict)
    open: bool = False
    """It needs no key."""


class EndpointDetail(Endpoint):
    history: tuple[EndpointChange, ...]
    """The latest changes, newest first."""
    canary: Canary | None = None
    """The latest."""
    thumbs: Thumbs | None = None
    """For its answers from the submissions that it points to now."""


class EndpointRequest(Conf):
    problem = "The conf does not say how to change which endpoint."
    remedy = (
        'Give {"endpoint": "…"}, in small letters, digits and hyphens, with the "submission_id" to promote. '
        'Or give an "action": "canary" with a "submission_id", "split" with "weights" of which one is over 0, '
        '"rollback" or "delete".'
    )

    endpoint: EndpointName
    action: EndpointAction = EndpointAction.PROMOTE
    submission_id: SubmissionId | None = None
    weights: Weights | None = None
    open: bool | None = None
    """None leaves it as it is. A new endpoint needs a key."""
    leaving: SubmissionId | None = None
    """The version that a rollback expects to leave."""

    @model_validator(mode="after")
    def _fields_suit_the_action(self) -> Self:
        action = self.action
        if (
            (action in (EndpointAction.PROMOTE, EndpointAction.CANARY)) != bool(self.submission_id)
            or (action is EndpointAction.SPLIT) != any((self.weights or {}).values())
            or (self.leaving and action is not EndpointAction.ROLLBACK)
            or action is EndpointAction.UNDO
        ):
            raise ValueError(self.problem)
        return self

    @property
    def targets(self) -> dict[str, int]:
        """Those that it names, the heaviest first."""
        weights = {self.submission_id: 100} if self.submission_id else self.weights or {}
        return {name: weight for name, weight in sorted(weights.items(), key=lambda each: -each[1]) if weight}


def shares(weights: dict[str, int]) -> dict[str, float]:
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}
