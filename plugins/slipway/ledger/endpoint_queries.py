"""Reads endpoints, and records what their Services were seen to be."""

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session, load_only

from slipway.core.endpoints import Endpoint, EndpointChange, EndpointDetail
from slipway.ledger.database import Ledger
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow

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


def endpoint_row(ledger: Ledger, name: str) -> EndpointRow:
    with ledger.reading() as db:
        return db.get_one(EndpointRow, name)


def unapplied(ledger: Ledger, submission_id: str) -> list[str]:
    """Endpoints that point or have pointed to the submission, and whose Service may be behind the ledger."""
    ever = select(EndpointChangeRow.name).filter_by(submission_id=submission_id)
    is_behind = EndpointRow.applied_generation < EndpointRow.generation
    with ledger.reading() as db:
        return list(db.scalars(select(EndpointRow.name).where(is_behind, EndpointRow.name.in_(ever))))


def record_applied(ledger: Ledger, seen: EndpointRow, url: str | None) -> None:
    with ledger.writing() as db:
        unchanged = update(EndpointRow).filter_by(name=seen.name, generation=seen.generation)
        db.execute(unchanged.values(applied_generation=seen.generation, url=url))


def _with_submissions() -> Select[EndpointRow, SubmissionRow]:
    columns = load_only(SubmissionRow.status, SubmissionRow.closing, SubmissionRow.health)
    on = SubmissionRow.id == EndpointRow.submission_id
    return select(EndpointRow, SubmissionRow).join(SubmissionRow, on).options(columns)


def _describe(endpoint: EndpointRow, row: SubmissionRow) -> Endpoint:
    is_applied = endpoint.applied_generation == endpoint.generation
    return Endpoint(
        name=endpoint.name,
        url=endpoint.url,
        submission_id=str(endpoint.submission_id),
        previous=endpoint.previous,
        serving=is_applied and row.should_serve and (row.health is None or row.health.ready),
    )
