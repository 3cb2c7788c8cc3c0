"""The lists of submissions and of runs, newest first.

A page starts from a cursor, not an offset, so it costs the same at any depth.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import RowMapping, Select, func, or_, select
from sqlalchemy.orm import InstrumentedAttribute

from slipway.ledger.database import Ledger
from slipway.ledger.tables import SEARCHED, SEARCHED_IN_RUNS, EndpointRow, RunRow, ServiceRow, SubmissionRow, TargetRow
from slipway.reports.lists import Filters, Outcome, Page, RunPage, RunSummary, Summary
from slipway.submission.status import Status


def list_submissions(ledger: Ledger, filters: Filters) -> Page:
    table = SubmissionRow
    names = select(TargetRow.name).where(TargetRow.submission_id == table.id).order_by(TargetRow.name)
    health = select(ServiceRow.health).where(ServiceRow.name == table.service_name)
    computed: dict[str, Any] = {
        "submission_id": table.id,
        "endpoints": func.array(names.scalar_subquery()),
        "keeping_text": func.array(names.join(EndpointRow).where(EndpointRow.text.is_not(None)).scalar_subquery()),
        "health": health.where(table.status == Status.DEPLOYED).scalar_subquery(),
    }
    columns = [
        (computed[name] if name in computed else getattr(table, name)).label(name) for name in Summary.model_fields
    ]
    rows, next_cursor = _page(ledger, _filtered(select(*columns), table, SEARCHED, filters), table.number, filters)
    return Page(submissions=tuple(Summary.model_validate(dict(row)) for row in rows), next_cursor=next_cursor)


def list_runs(ledger: Ledger, filters: Filters) -> RunPage:
    """Deploy runs, refused ones included."""
    query = select(*(getattr(RunRow, name) for name in RunSummary.model_fields)).where(RunRow.status.is_not(None))
    rows, next_cursor = _page(ledger, _filtered(query, RunRow, SEARCHED_IN_RUNS, filters), RunRow.id, filters)
    return RunPage(runs=tuple(RunSummary.model_validate(dict(row)) for row in rows), next_cursor=next_cursor)


def _filtered(
    query: Select[Any], table: type[SubmissionRow | RunRow], searched: Sequence[str], by: Filters
) -> Select[Any]:
    if table is RunRow and by.status is Status.FAILED:  # Most have been torn down since.
        by = by.model_copy(update={"status": None, "outcome": Outcome.FAILED})
    for column, wanted in (
        (table.status, by.status),
        (table.developer_uid, by.developer),
        (table.failure_code, by.code),
    ):
        if wanted:
            query = query.where(column == wanted)
    if by.label:
        name, has_value, value = by.label.partition("=")
        has_it = SubmissionRow.labels.contains({name: value}) if has_value else SubmissionRow.labels.has_key(name)
        query = query.where(
            RunRow.submission_id.in_(select(SubmissionRow.id).where(has_it)) if table is RunRow else has_it
        )
    if by.search:
        query = query.where(or_(*(getattr(table, name).icontains(by.search, autoescape=True) for name in searched)))
    if by.outcome is Outcome.FAILED:
        query = query.where(table.failure_code.is_not(None))
    elif by.outcome:
        query = query.where(table.failure_code.is_(None), table.status != Status.PENDING)
    return query.where(table.created_at < by.before) if by.before else query


def _page(
    ledger: Ledger, query: Select[Any], key: InstrumentedAttribute[int], filters: Filters
) -> tuple[Sequence[RowMapping], int | None]:
    cursor, limit = filters.cursor, filters.limit
    query = query.add_columns(key.label("cursor")).order_by(key.desc()).limit(limit + 1)
    with ledger.reading() as db:
        rows = db.execute(query if cursor is None else query.where(key < cursor)).mappings().all()
    return rows[:limit], rows[limit - 1]["cursor"] if len(rows) > limit else None
