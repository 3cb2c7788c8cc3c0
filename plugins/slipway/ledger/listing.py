"""The lists of submissions and of runs, newest first.

A page starts from a cursor, not an offset, so it costs the same at any depth.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import RowMapping, Select, func, or_, select
from sqlalchemy.orm import InstrumentedAttribute

from slipway.core.errors import Code
from slipway.core.report import Outcome, Page, RunPage, RunSummary, Status, Summary
from slipway.ledger.database import Ledger
from slipway.ledger.tables import SEARCHED, SEARCHED_IN_RUNS, EndpointRow, RunRow, SubmissionRow


def list_submissions(
    ledger: Ledger,
    *,
    status: Status | None = None,
    developer: str | None = None,
    code: Code | None = None,
    search: str | None = None,
    cursor: int | None = None,
    limit: int = 50,
    outcome: Outcome | None = None,
    before: datetime | None = None,
) -> Page:
    table = SubmissionRow
    names = select(EndpointRow.name).where(EndpointRow.submission_id == table.id).order_by(EndpointRow.name)
    computed: dict[str, Any] = {"submission_id": table.id, "endpoints": func.array(names.scalar_subquery())}
    columns = [
        (computed[name] if name in computed else getattr(table, name)).label(name) for name in Summary.model_fields
    ]
    query = _filtered(select(*columns), table, SEARCHED, status, developer, code, search, outcome, before)
    rows, next_cursor = _page(ledger, query, table.number, cursor, limit)
    return Page(submissions=tuple(Summary.model_validate(dict(row)) for row in rows), next_cursor=next_cursor)


def list_runs(
    ledger: Ledger,
    *,
    status: Status | None = None,
    developer: str | None = None,
    code: Code | None = None,
    search: str | None = None,
    cursor: int | None = None,
    limit: int = 50,
    outcome: Outcome | None = None,
    before: datetime | None = None,
) -> RunPage:
    """Deploy runs, refused ones included."""
    query = select(*(getattr(RunRow, name) for name in RunSummary.model_fields)).where(RunRow.status.is_not(None))
    query = _filtered(query, RunRow, SEARCHED_IN_RUNS, status, developer, code, search, outcome, before)
    rows, next_cursor = _page(ledger, query, RunRow.id, cursor, limit)
    return RunPage(runs=tuple(RunSummary.model_validate(dict(row)) for row in rows), next_cursor=next_cursor)


def _filtered(
    query: Select[Any],
    table: type[SubmissionRow | RunRow],
    searched: Sequence[str],
    status: Status | None,
    developer: str | None,
    code: Code | None,
    search: str | None,
    outcome: Outcome | None,
    before: datetime | None,
) -> Select[Any]:
    for column, wanted in ((table.status, status), (table.developer_uid, developer), (table.failure_code, code)):
        if wanted:
            query = query.where(column == wanted)
    if search:
        query = query.where(or_(*(getattr(table, name).icontains(search, autoescape=True) for name in searched)))
    if outcome == Outcome.FAILED:
        query = query.where(table.failure_code.is_not(None))
    elif outcome:
        query = query.where(table.failure_code.is_(None), table.status != Status.PENDING)
    return query.where(table.created_at < before) if before else query


def _page(
    ledger: Ledger, query: Select[Any], key: InstrumentedAttribute[int], cursor: int | None, limit: int
) -> tuple[Sequence[RowMapping], int | None]:
    query = query.add_columns(key.label("cursor")).order_by(key.desc()).limit(limit + 1)
    with ledger.reading() as db:
        rows = db.execute(query if cursor is None else query.where(key < cursor)).mappings().all()
    return rows[:limit], rows[limit - 1]["cursor"] if len(rows) > limit else None
