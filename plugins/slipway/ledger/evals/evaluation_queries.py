"""Reads evaluations. Their cases and replies are added only for whoever owns the suite and both submissions."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from slipway.accounts.rights import Rights
from slipway.core.errors import not_found
from slipway.evaluation.suites.results import CaseResult, Evaluation, SuiteScore
from slipway.evaluation.suites.verdict import Marks, case_results
from slipway.ledger.database import Ledger, is_any
from slipway.ledger.evals.evaluations import StoredReplies
from slipway.ledger.runs.tickets import find_run, require_found
from slipway.ledger.tables import (
    EndpointChangeRow,
    EndpointRow,
    EvaluationRow,
    ReplyRow,
    SuiteRow,
    SuiteVersionRow,
)

_RECENT = 50
_VERSIONS = 12


def of_submission(db: Session, submission_id: str, reader: Rights | None = None) -> tuple[Evaluation, ...]:
    """The latest on each suite, newest first."""
    query = select(EvaluationRow).filter_by(submission_id=submission_id).order_by(EvaluationRow.id.desc())
    latest: dict[str, EvaluationRow] = {}
    for row in db.scalars(query.limit(_RECENT)):
        latest.setdefault(row.suite, row)
    return tuple(_shown(db, row, reader) for row in latest.values())


def of_run(db: Session, run_id: str, reader: Rights) -> tuple[Evaluation, ...]:
    if not (run := find_run(db, run_id)):
        return ()
    rows = db.scalars(select(EvaluationRow).filter_by(run=run.id).order_by(EvaluationRow.id))
    return tuple(_shown(db, row, reader) for row in rows)


def with_cases(
    ledger: Ledger, submission_id: str, number: int, reader: Rights, *, after: int, limit: int, only_flipped: bool
) -> tuple[Evaluation, list[CaseResult]]:
    """One evaluation, and the cases after that one. There are none once its suite has been removed."""
    with ledger.reading() as db:
        if not (row := db.scalar(select(EvaluationRow).filter_by(id=number, submission_id=submission_id))):
            raise not_found(f"evaluation {number} of {submission_id}", "Look at its report for those that it has.")
    stored, found = StoredReplies(ledger, row.version), row.result

    def marks(side: SuiteScore) -> Marks:
        by_case = sorted(stored.marks(side.submission_id).items())
        return Marks(side.submission_id, [each[: side.rounds] for _, each in by_case])

    results = case_results(marks(found), marks(found.against) if found.against else None)[after:]
    chosen = [each for each in results if each.has_flipped or not only_flipped][:limit]
    with ledger.reading() as db:
        return _shown(db, row, None), list(_with_texts(db, row, chosen, reader))


def of_endpoint(ledger: Ledger, name: str) -> dict[str, list[SuiteScore]]:
    """For each suite that it requires, its latest submissions' scores, oldest first.

    Scores on different cases cannot be compared, so all are on the version of the suite that was run last.
    """
    change = EndpointChangeRow
    with ledger.reading() as db:
        endpoint = db.get_one(EndpointRow, name)
        moves = select(change.submission_id).filter_by(name=name).where(change.at >= endpoint.created_at)
        newest = list(dict.fromkeys(filter(None, db.scalars(moves.order_by(change.id.desc()).limit(100)))))[:_VERSIONS]
        tested = select(EvaluationRow).where(is_any(EvaluationRow.submission_id, newest)).order_by(EvaluationRow.id)
        plots = {}
        for rule in endpoint.evals:
            rows = db.scalars(tested.filter_by(suite=rule.suite)).all()
            results = [row.result for row in rows if row.version == rows[-1].version]
            scores = {side.submission_id: side for each in results for side in (each.against, each) if side}
            plots[rule.suite] = [scores[each] for each in reversed(newest) if each in scores]
    return plots


def _shown(db: Session, row: EvaluationRow, reader: Rights | None) -> Evaluation:
    flipped = _with_texts(db, row, row.result.flipped, reader) if reader else row.result.flipped
    return row.result.model_copy(update={"id": row.id, "flipped": flipped})


def _with_texts(db: Session, row: EvaluationRow, cases: Sequence[CaseResult], reader: Rights) -> tuple[CaseResult, ...]:
    ours, theirs = row.submission_id, row.result.against.submission_id if row.result.against else row.submission_id
    owners = db.get_one(SuiteRow, row.suite).owner, *(require_found(db, each).owner for each in (ours, theirs))
    if not all(map(reader.owns, owners)) or db.get(SuiteVersionRow, row.version) is None:
        return tuple(cases)
    query = select(ReplyRow).filter_by(version=row.version).where(ReplyRow.submission_id.in_([ours, theirs]))
    found = db.scalars(query.where(ReplyRow.number.in_([each.case for each in cases])))
    replies = {(each.submission_id, each.number): each for each in found}

    def with_texts(case: CaseResult) -> CaseResult:
        """Of several rounds, the replies that show the change."""
        own, other = replies[ours, case.case], replies[theirs, case.case]
        texts = {
            "question": own.question,
            "expected": own.expected,
            "reply": _reply(own, right=case.score == 1 or case.change > 0),
            "against_reply": None if case.against_score is None else _reply(other, right=case.change <= 0),
        }
        return case.model_copy(update=texts)

    return tuple(map(with_texts, cases))


def _reply(row: ReplyRow, *, right: bool) -> str | None:
    wanted, other = (row.right_reply, row.wrong_reply) if right else (row.wrong_reply, row.right_reply)
    return other if wanted is None else wanted
