"""Who may end, change or promote a submission. Without `SLIPWAY_OWNERS_ONLY`, Airflow's rights alone decide."""

from slipway.core.refusals import NotAllowedError
from slipway.ledger.tables import SubmissionRow
from slipway.settings import Settings


def may_manage(user: str | None, submitter: str | None, settings: Settings) -> bool:
    return not settings.owners_only or (user is not None and user in (submitter, *settings.admins))


def require_may_manage(user: str | None, row: SubmissionRow, settings: Settings) -> None:
    if not may_manage(user, row.submitted_by, settings):
        raise NotAllowedError(row.id, row.submitted_by)
