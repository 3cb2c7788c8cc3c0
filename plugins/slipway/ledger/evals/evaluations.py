"""Which evaluations a request needs, whether they have passed, and what they store."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session

from slipway.core.errors import RefusalError
from slipway.core.frozen import Frozen
from slipway.core.text import list_first
from slipway.core.ticket import Ticket
from slipway.evaluation.suites.results import EvalRequest, Evaluation
from slipway.evaluation.suites.runner import GradedReply
from slipway.evaluation.suites.verdict import PASSED, stricter
from slipway.ledger.accounts.teams import rights_of
from slipway.ledger.database import Ledger
from slipway.ledger.evals import suites
from slipway.ledger.runs.tickets import require_deployed, require_found, ticket_of
from slipway.ledger.serving.endpoint_queries import incumbent_of, weights_of
from slipway.ledger.tables import EndpointRow, EvaluationRow, ReplyRow, RunRow, SubmissionRow
from slipway.serving.endpoints import shares
from slipway.settings import Settings
from slipway.submission.model import EvalRule


class EvalJob(Frozen):
    """One submission on one version of a suite."""

    submission_id: str
    against: str | None
    rule: EvalRule
    version: int


def merged(*rules: Iterable[EvalRule]) -> tuple[EvalRule, ...]:
    """Where several name a suite, the stricter limits hold."""
    by_suite: dict[str, EvalRule] = {}
    for rule in (rule for each in rules for rule in each):
        by_suite[rule.suite] = stricter(by_suite.get(rule.suite, rule), rule)
    return tuple(by_suite.values())


def arrivals(db: Session, name: str, weights: Mapping[str, int]) -> list[SubmissionRow]:
    """Those that would gain traffic at that endpoint, except its incumbent."""
    endpoint, before = db.get(EndpointRow, name), shares(weights_of(db, name))
    incumbent = endpoint.submission_id if endpoint else None
    gaining = (each for each, share in shares(dict(weights)).items() if share > before.get(each, 0))
    return [require_found(db, each) for each in gaining if each != incumbent]


def jobs_at(
    db: Session, name: str, rows: Sequence[SubmissionRow], settings: Settings, skipped: Collection[str] = ()
) -> list[EvalJob]:
    """What those submissions must pass to get there: the endpoint's suites, and their own."""
    required = endpoint.evals if (endpoint := db.get(EndpointRow, name)) else ()
    wanted = [(row, rule) for row in rows for rule in merged(required, row.content.evals)]
    if rows and (unknown := sorted(set(skipped) - {rule.suite for _, rule in wanted})):
        message = f"{list_first(unknown)} is not required at {name}, so it cannot be skipped."
        raise RefusalError(409, message, f"Check its name with `slipway endpoints {name}`.")
    return [
        _job(db, row, incumbent_of(db, name, row.id), rule, settings)
        for row, rule in wanted
        if rule.suite not in skipped
    ]


def jobs_of_deployment(db: Session, row: SubmissionRow, settings: Settings) -> list[EvalJob]:
    """Only its first deployment has any, so that no suite can keep a rollback from redeploying it."""
    return [] if row.deployed_at else jobs_at(db, row.content.endpoint or "", [row], settings)


def job_of_request(db: Session, request: EvalRequest, user: str | None, settings: Settings) -> EvalJob:
    """Against an endpoint, its limits for that suite hold unless others are given."""
    rights, rule, against = rights_of(db, user, settings), request.rule, request.against
    suites.require_own(db, rule.suite, rights)
    if against and (endpoint := db.get(EndpointRow, against)) and endpoint.submission_id:
        own = next((each for each in endpoint.evals if each.suite == rule.suite), rule)
        rule, against = own.model_copy(update=rule.model_dump()), endpoint.submission_id
    rows = [require_deployed(require_found(db, each)) for each in (request.submission_id, against) if each]
    for row in rows:
        if not rights.may_manage(row.owner):
            message = f"{row.id} is not yours, and a suite would use its GPUs."
            raise RefusalError(403, message, "Ask its owner, or one of Slipway's admins.")
    return _job(db, rows[0], against, rule, settings)


def open_request(ledger: Ledger, ticket: Ticket, request: EvalRequest, settings: Settings) -> tuple[Ticket, EvalJob]:
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        job = job_of_request(db, request, run.user_name, settings)
        run.submission_id, run.failure = job.submission_id, None
        return ticket_of(run), job


def _job(db: Session, row: SubmissionRow, against: str | None, rule: EvalRule, settings: Settings) -> EvalJob:
    version = suites.latest(db, rule.suite)
    suites.require_judge(db, version.judge, version.suite.owner, settings)
    return EvalJob(submission_id=row.id, against=against, rule=rule, version=version.id)


def require_passed(db: Session, jobs: Iterable[EvalJob]) -> None:
    for job in jobs:
        stored = select(EvaluationRow.result).filter_by(submission_id=job.submission_id, version=job.version)
        if not (found := next((each for each in db.scalars(stored) if _is_result_of(each, job)), None)):
            against = f" against {job.against}" if job.against else ""
            message = (
                f"{job.submission_id} has not been tested on {job.rule.suite}{against}. "
                "The endpoint or the suite has changed since its run began."
            )
            raise RefusalError(409, message, "Promote it again.")
        if found.failure:
            raise found.failure


def _is_result_of(result: Evaluation, job: EvalJob) -> bool:
    against = result.against.submission_id if result.against else None
    return (against, result.min_score, result.max_drop) == (job.against, job.rule.min_score, job.rule.max_drop)


def record(ledger: Ledger, ticket: Ticket, job: EvalJob, result: Evaluation) -> None:
    """It replaces what an earlier try of this run found."""
    key = {"run": ticket.run, "submission_id": job.submission_id, "suite": job.rule.suite}
    with ledger.writing() as db:
        db.execute(delete(EvaluationRow).filter_by(**key))
        db.add(EvaluationRow(**key, version=job.version, result=result))


class StoredReplies:
    """To one version of a suite."""

    def __init__(self, ledger: Ledger, version: int) -> None:
        self._ledger, self._version = ledger, version

    def marks(self, submission_id: str) -> dict[int, str]:
        query = select(ReplyRow.number, ReplyRow.marks).filter_by(version=self._version, submission_id=submission_id)
        with self._ledger.reading() as db:
            return dict(db.execute(query).all())

    def save(self, submission_id: str, replies: Sequence[GradedReply]) -> None:
        """They are of one round. If another run has stored that round of a case already, its mark stands."""
        rows = [
            {
                "version": self._version,
                "submission_id": submission_id,
                "number": each.case,
                "marks": each.mark,
                "question": each.question,
                "expected": each.expected,
                "right_reply": each.reply if each.mark == PASSED else None,
                "wrong_reply": None if each.mark == PASSED else each.reply,
            }
            for each in sorted(replies)  # In one order, so that two runs cannot deadlock.
        ]
        new = (adding := insert(ReplyRow)).excluded
        kept = {name: func.coalesce(getattr(ReplyRow, name), new[name]) for name in ("right_reply", "wrong_reply")}
        statement = adding.on_conflict_do_update(
            index_elements=["version", "submission_id", "number"],
            set_=kept | {"marks": ReplyRow.marks + new.marks},
            where=func.length(ReplyRow.marks) == replies[0].round - 1,
        )
        with self._ledger.writing_own_rows() as db:
            db.connection().execute(statement, rows)
