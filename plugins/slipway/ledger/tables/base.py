"""What all tables share: how each Python type is stored."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Enum,
    Index,
    Text,
    TypeDecorator,
)
from sqlalchemy.orm import DeclarativeBase

from slipway.arenas.arena import Rules
from slipway.core.errors import Code, Failure
from slipway.core.findings import Finding
from slipway.evaluation.stress import Stress
from slipway.evaluation.suites.results import Evaluation
from slipway.planning.plan import Plan
from slipway.planning.pool import Pool
from slipway.reports.applied import Scope
from slipway.reports.report import Report
from slipway.serving.canary import CanaryState, Traffic
from slipway.serving.endpoints import EndpointAction
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.service import Health, Replicas
from slipway.storage.formats import Manifest
from slipway.submission.model import EvalRule, Kind, Profile, Submission
from slipway.submission.status import Status

SEARCHED = ("id", "model_repo", "model_name", "developer_uid")


def now() -> datetime:
    return datetime.now(UTC)


class Closing(StrEnum):
    """The kind of cleanup that a submission has begun and not yet finished."""

    FAILURE = "failure"
    DEACTIVATION = "deactivation"
    TEARDOWN = "teardown"


class BuildState(StrEnum):
    BUILDING = "building"
    COMPLETE = "complete"
    DAMAGED = "damaged"
    """It was complete, but its objects have since been lost or changed. Nothing claims it anew."""
    DELETING = "deleting"
    DELETED = "deleted"


class Document(TypeDecorator[Any]):
    """A model as `json`, which unlike `jsonb` keeps every character of a submitter's text."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, model: Any, only_given: bool = False) -> None:
        super().__init__()
        self.model, self.only_given = model, only_given
        self._adapter: TypeAdapter[Any] = TypeAdapter(model)

    def process_bind_param(self, value: Any, dialect: object) -> Any:
        return None if value is None else self._adapter.dump_python(value, mode="json", exclude_unset=self.only_given)

    def process_result_value(self, value: Any, dialect: object) -> Any:
        return None if value is None else self._adapter.validate_python(value)


def _by_value(members: type[StrEnum]) -> Enum:
    return Enum(members, native_enum=False, length=32, values_callable=lambda each: list(map(str, each)))


def search_index(name: str, columns: tuple[str, ...]) -> Index:
    return Index(name, *columns, postgresql_using="gin", postgresql_ops=dict.fromkeys(columns, "gin_trgm_ops"))


class Base(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        Kind: Text,
        int: BigInteger,
        datetime: DateTime(timezone=True),
        **{
            members: _by_value(members)
            for members in (BuildState, CanaryState, Closing, Code, EndpointAction, Profile, Status)
        },
        **{
            model: Document(model)
            for model in (Failure, Health, Manifest, Plan, Pool, Replicas, Report, Rules, Scope, Stress, Submission)
        },
        GatewayConfig: Document(GatewayConfig),
        Traffic: Document(Traffic),
        Evaluation: Document(Evaluation),
        tuple[EvalRule, ...]: Document(tuple[EvalRule, ...]),
        tuple[Finding, ...]: Document(tuple[Finding, ...]),
        dict[str, str]: Document(dict[str, str]),
        tuple[str, ...]: Document(tuple[str, ...]),
    }
