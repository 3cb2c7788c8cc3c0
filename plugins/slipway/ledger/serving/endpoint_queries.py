"""Reads endpoints and their history."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session, load_only

from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow
from slipway.serving.endpoints import Endpoint, EndpointChange, EndpointDetail

_HISTORY = 100


def pointing_to(db: Session, submission_id: str) -> list[EndpointRow]:
    return list(db.scalars(select(EndpointRow).filter_by(submission_id=submission_id).order_by(EndpointRow.name)))


def list_endpoints(ledger: Ledger) -> list[Endpoint]:
    with ledger.reading() as db:
        return [_describe(*found) for found in db.execute(_with_submissions().order_by(EndpointRow.name))]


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
        return EndpointDetail(**dict(_describe(*found)), history=history)


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.is_serving,
    )
