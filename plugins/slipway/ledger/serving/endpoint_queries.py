"""Reads endpoints: where each points, and its history."""

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session, load_only

from slipway.ledger.database import Ledger
from slipway.ledger.serving import canary_queries, thumbs
from slipway.ledger.tables import CanaryRow, EndpointChangeRow, EndpointRow, RunRow, SubmissionRow, TargetRow
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import Endpoint, EndpointChange, EndpointDetail

_HISTORY = 100


def pointing_to(db: Session, submission_id: str) -> list[EndpointRow]:
    query = select(EndpointRow).join(TargetRow).where(TargetRow.submission_id == submission_id)
    return list(db.scalars(query.order_by(EndpointRow.name)))


def weights_of(db: Session, name: str) -> dict[str, int]:
    """The heaviest first."""
    return all_weights(db, TargetRow.name == name).get(name, {})


def all_weights(db: Session, *chosen: ColumnElement[bool]) -> dict[str, dict[str, int]]:
    query = select(TargetRow.name, TargetRow.submission_id, TargetRow.weight).where(*chosen)
    weights: dict[str, dict[str, int]] = {}
    for name, target, weight in db.execute(query.order_by(TargetRow.weight.desc(), TargetRow.submission_id)):
        weights.setdefault(name, {})[target] = weight
    return weights


def running_canary(db: Session, name: str) -> CanaryRow | None:
    return db.scalar(select(CanaryRow).filter_by(name=name, state=CanaryState.RUNNING))


def list_endpoints(ledger: Ledger) -> list[Endpoint]:
    with ledger.reading() as db:
        weights, found = all_weights(db), db.execute(_with_submissions().order_by(EndpointRow.name))
        return [_describe(endpoint, row, weights[endpoint.name]) for endpoint, row in found]


def endpoint_detail(ledger: Ledger, name: str) -> EndpointDetail | None:
    changes = select(EndpointChangeRow, RunRow).join(RunRow).where(EndpointChangeRow.name == name)
    with ledger.reading() as db:
        if not (found := db.execute(_with_submissions().where(EndpointRow.name == name)).first()):
            return None
        history = tuple(
            EndpointChange(
                action=change.action,
                submission_id=change.submission_id,
                at=change.at,
                by=f"{run.dag_id}/{run.run_id}",
                user=run.user_name,
            )
            for change, run in db.execute(changes.order_by(EndpointChangeRow.id.desc()).limit(_HISTORY))
        )
        return EndpointDetail(
            **dict(_describe(found[0], found[1], weights_of(db, name))),
            history=history,
            canary=canary_queries.latest(db, name),
            thumbs=thumbs.of_endpoint(db, name),
        )


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow, weights: dict[str, int]) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.is_serving,
        weights=weights,
        open=endpoint.is_open,
    )
