"""An endpoint: a name with an address that stays, and the submissions that share its traffic."""

import operator
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from slipway.core.dags import Conf
from slipway.core.frozen import Frozen
from slipway.core.text import listed_names
from slipway.serving.canary import Canary
from slipway.serving.feedback import Thumbs
from slipway.serving.kept_text import TextRule
from slipway.submission.generation import Integer
from slipway.submission.model import MAX_SUITES, EndpointName, EvalRule, EvalRules, SubmissionId, SuiteName

MAX_TARGETS = 16


def _some_traffic(weights: dict[str, int]) -> dict[str, int]:
    if not any(weights.values()):
        raise ValueError("Give at least one submission a weight over 0.")
    return weights


Weights = Annotated[
    dict[SubmissionId, Annotated[Integer, Field(ge=0, le=1_000_000)]],
    Field(max_length=MAX_TARGETS),
    AfterValidator(_some_traffic),
    BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given),
]
"""By submission. Only their ratios count."""


class EndpointAction(StrEnum):
    PROMOTE = "promote"
    CANARY = "canary"
    SPLIT = "split"
    ROLLBACK = "rollback"
    DELETE = "delete"
    OPEN = "open"
    CLOSE = "close"
    """These two change only whether callers need a key."""
    REQUIRE_EVALS = "require_evals"
    DROP_EVALS = "drop_evals"
    """And these only which suites a submission must pass to get there."""
    UNDO = "undo"
    """How a canary that did not pass ends. Nobody asks for it."""


ACCESS_ACTIONS = (EndpointAction.OPEN, EndpointAction.CLOSE)
EVAL_ACTIONS = (EndpointAction.REQUIRE_EVALS, EndpointAction.DROP_EVALS)
NOT_MOVES = (*ACCESS_ACTIONS, *EVAL_ACTIONS)
SuiteNames = Annotated[tuple[SuiteName, ...], Field(max_length=2 * MAX_SUITES), BeforeValidator(listed_names)]


class EndpointChange(Frozen):
    action: EndpointAction
    submission_id: str | None
    at: datetime
    by: str
    user: str | None
    """None if it was automatic."""
    automatic: bool = False
    """A canary or an arena decided it."""
    weights: dict[str, int] | None = None
    """Of a split."""
    evals: tuple[str, ...] = ()
    """The suites that were required or dropped, or that a move skipped."""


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
    owner: str | None = None
    evals: tuple[EvalRule, ...] = ()
    """What a submission must pass to get there."""
    keeps_text: TextRule | None = None
    ended: tuple[str, ...] = ()
    """Those in `weights` that are no longer deployed. The others take their share."""

    @property
    def shares(self) -> dict[str, float]:
        return shares({name: 0 if name in self.ended else weight for name, weight in self.weights.items()})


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
        '"rollback", "delete", "open", "close", or "require_evals" or "drop_evals" with "evals".'
    )

    endpoint: EndpointName
    action: EndpointAction = EndpointAction.PROMOTE
    submission_id: SubmissionId | None = None
    weights: Weights | None = None
    open: bool | None = None
    """None leaves it as it is. A new endpoint needs a key."""
    leaving: SubmissionId | None = None
    """The version that a rollback expects to leave."""
    evals: EvalRules = Field((), exclude_if=operator.not_)
    """To require or to drop."""
    skip_evals: SuiteNames = Field((), exclude_if=operator.not_)
    """Suites that this one move need not pass."""

    @model_validator(mode="after")
    def _fields_suit_the_action(self) -> Self:
        action = self.action
        if (
            (action in (EndpointAction.PROMOTE, EndpointAction.CANARY)) != bool(self.submission_id)
            or (action is EndpointAction.SPLIT) != any((self.weights or {}).values())
            or (self.leaving and action is not EndpointAction.ROLLBACK)
            or (self.open is not None and action in NOT_MOVES)
            or (action in EVAL_ACTIONS) != bool(self.evals)
            or (self.skip_evals and not self.targets)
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
    return {name: weight / (sum(weights.values()) or 1) for name, weight in weights.items()}
