"""Reads what `slipway apply` has made."""

from sqlalchemy import JSON, select, type_coerce

from slipway.ledger.database import Ledger
from slipway.ledger.serving.endpoint_queries import list_endpoints
from slipway.ledger.tables import EndpointChangeRow, EndpointRow, RunRow, SubmissionRow
from slipway.reports.applied import APPLY_TAG, Applied, Version
from slipway.submission.status import Status


def applied_by(ledger: Ledger, user: str) -> Applied:
    is_applied = type_coerce(SubmissionRow.asked, JSON)["applied_from"].as_string().is_not(None)
    rows = select(SubmissionRow).filter_by(submitted_by=user).where(SubmissionRow.status != Status.TORNDOWN, is_applied)
    since_made = (EndpointChangeRow.name == EndpointRow.name) & (EndpointChangeRow.at >= EndpointRow.created_at)
    makers = select(EndpointRow.name, RunRow.user_name, RunRow.run_id).join(EndpointChangeRow, since_made)
    makers = makers.join(RunRow, RunRow.id == EndpointChangeRow.run).where(EndpointRow.submission_id.is_not(None))
    with ledger.reading() as db:
        versions = tuple(map(_version, db.scalars(rows.order_by(SubmissionRow.number))))
        first = {name: (by, run_id) for name, by, run_id in db.execute(makers.order_by(EndpointChangeRow.id.desc()))}
        own = tuple(name for name, (by, run_id) in sorted(first.items()) if by == user and APPLY_TAG in run_id)
    return Applied(user=user, versions=versions, endpoints=tuple(list_endpoints(ledger)), own_endpoints=own)


def _version(row: SubmissionRow) -> Version:
    return Version(
        name=row.model_name,
        submission_id=row.id,
        applied_from=str(row.asked.applied_from),
        is_deployed=row.should_serve,
        is_inactive=row.status is Status.INACTIVE and not row.closing,
        replicas=row.replicas,
    )
