"""The confs of the DAGs that act on a submission or an endpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import ValidationError, model_validator

from slipway.core.endpoints import EndpointAction
from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen
from slipway.core.generation import Integer
from slipway.core.replicas import Replicas
from slipway.core.submission import EndpointName, SubmissionId


class Conf(Frozen):
    # A misspelt keep_builds must not delete the builds.
    model_config = Frozen.model_config | {"extra": "forbid"}
    problem: ClassVar[str]
    remedy: ClassVar[str]

    @classmethod
    def read(cls, conf: Mapping[str, Any]) -> Self:
        """A form sends its empty fields too."""
        stripped = {key: value.strip() or None if isinstance(value, str) else value for key, value in conf.items()}
        given = {key: value for key, value in stripped.items() if value is not None or key not in cls.model_fields}
        try:
            return cls.model_validate(given)
        except ValidationError:
            raise SlipwayError(Code.INVALID_SUBMISSION, cls.problem, cls.remedy) from None


class TeardownRequest(Conf):
    problem = "The conf does not name a submission to end."
    remedy = (
        'Give {"submission_id": "…"}, with "keep_builds": true to deactivate it, '
        'and "force": true if an endpoint points to it. To cancel a run, give only its "run_id".'
    )

    submission_id: SubmissionId | None = None
    keep_builds: bool | None = False
    force: bool = False
    run_id: str | None = None

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.submission_id is None) == (self.run_id is None) or not (self.run_id or "").isprintable():
            raise ValueError(self.problem)
        return self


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


class ScaleRequest(Conf):
    problem = "The conf does not say how to scale which submission."
    remedy = 'Give {"submission_id": "…", "min_replicas": 2}, with "max_replicas" to let it scale further.'

    submission_id: SubmissionId
    min_replicas: Integer
    max_replicas: Integer | None = None

    @property
    def replicas(self) -> Replicas:
        return Replicas(
            min=self.min_replicas, max=self.min_replicas if self.max_replicas is None else self.max_replicas
        )
