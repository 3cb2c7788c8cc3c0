"""Admits a run. Its id, service name and quota are settled in one transaction."""

from contextlib import suppress
from itertools import count

from pydantic import ValidationError
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from slipway.accounts.rights import developer_to_charge
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.ledger.accounts.quotas import check_live_quota
from slipway.ledger.accounts.teams import owner_for, rights_of
from slipway.ledger.arenas.arenas import find_or_make_arena, require_may_join
from slipway.ledger.database import Ledger
from slipway.ledger.evals import evaluations, suites
from slipway.ledger.runs.run_log import keep_last_try
from slipway.ledger.runs.tickets import (
    find,
    find_held,
    require_last,
    require_latest_apply,
    require_not_cancelled,
    taken_over_error,
    ticket_of,
)
from slipway.ledger.serving.targets import require_may_use
from slipway.ledger.submissions import lifecycle
from slipway.ledger.tables import EndpointRow, RunRow, ServiceRow, StageRow, SubmissionRow, now
from slipway.settings import Settings
from slipway.submission import naming
from slipway.submission.intake.limits import check_limits
from slipway.submission.intake.validate import Validation, unwrap_conf, validate
from slipway.submission.model import Submission
from slipway.submission.status import LIVE


def admit(
    ledger: Ledger, ticket: Ticket, submission: Submission, warnings: tuple[Finding, ...], settings: Settings
) -> Ticket:
    with ledger.writing() as db:
        run = db.get_one(RunRow, ticket.run)
        if run.submission_id:
            return _readmit(db, run, settings)
        require_not_cancelled(db, run, settings)
        require_latest_apply(db, run)
        row = find(db, submission.submission_id)
        if row and not _is_same(submission, row, settings):
            raise _taken(row)
        if row:
            rights_of(db, run.user_name, settings).require_may_manage(row.id, row.owner)
        if row is None or lifecycle.may_redeploy(row):
            if row:
                _redeploy(db, run, row, settings)
            else:
                _create(db, run, submission, warnings, settings)
            _restart_stages(db, run)
            return ticket_of(run)
        # It is refused, but what it asks for holds. So it still overtakes an older teardown that has yet to start.
        run.request_for = row.id
    raise _duplicate(row, f"is {row.status} already")


def _redeploy(db: Session, run: RunRow, row: SubmissionRow, settings: Settings) -> None:
    require_last(db, run, row.id, settings)
    check_live_quota(db, row.developer_uid, settings, besides=row.id)
    keep_last_try(db, row)
    row.stress = None
    lifecycle.reopen(db, row, run)


def validate_conf(ledger: Ledger, record: object, settings: Settings) -> Validation:
    """A conf that redeploys a submission keeps what was pinned, even where today's rules would refuse or repair it."""
    conf = unwrap_conf(record)
    if not isinstance(conf, dict) or check_limits(record):
        return validate(record, settings)
    with ledger.reading() as db:
        row = find(db, str(conf.get("submission_id") or "").strip())
    if row is None:
        return validate(record, settings)
    with suppress(ValidationError):
        if conf.keys() <= Submission.model_fields.keys() and _is_same(given := Submission(**conf), row, settings):
            return Validation(submission=given)
    latency_s = max(settings.max_latency_s, row.content.max_latency_s or 0)
    return validate(record, settings.model_copy(update={"max_latency_s": latency_s}))


def readmit(ledger: Ledger, ticket: Ticket, settings: Settings) -> Ticket:
    """Returns a retried or cleared run its submission back. Raises `cancelled` if the run may no longer have it."""
    with ledger.writing() as db:
        return _readmit(db, db.get_one(RunRow, ticket.run), settings)


def _readmit(db: Session, run: RunRow, settings: Settings) -> Ticket:
    row = find(db, run.submission_id)
    assert row
    if find_held(db, ticket_of(run)) and row.status in LIVE:
        row.updated_at = now()  # Stops a sweep that has just judged this run dead from ending it.
    elif row.deploy_run != run.id or not lifecycle.may_retry(row):
        raise taken_over_error(db, row)
    else:
        check_live_quota(db, row.developer_uid, settings)
        keep_last_try(db, row)
        # Keep a passed stress check: clearing `publish` does not rerun it.
        row.stress = row.stress if row.stress and row.stress.passed else None
        lifecycle.reopen(db, row, run)
        _restart_stages(db, run)
    return ticket_of(run)


def _restart_stages(db: Session, run: RunRow) -> None:
    db.execute(delete(StageRow).filter_by(run=run.id))
    db.add(StageRow(run=run.id, name="admit", map_index=-1, started_at=now()))


def check_rights(
    db: Session, submission: Submission, user: str | None, settings: Settings
) -> tuple[str | None, str | None]:
    """Raises unless the user may use each name that a new submission gives. Returns its owner and its payer."""
    rights = rights_of(db, user, settings)
    owner = owner_for(db, rights, submission.team)
    developer = developer_to_charge(user, owner, submission.developer_uid, settings)
    namesake = db.get(EndpointRow, submission.submission_id) if submission.submission_id else None
    if namesake and namesake.submission_id and namesake.owner != owner:
        message = f"{namesake.name} is the name of another owner's endpoint."
        raise SlipwayError(Code.DUPLICATE_SUBMISSION, message, "Choose another id.", field="submission_id")
    if submission.endpoint:
        require_may_use(db, submission.endpoint, rights, owner)
    suites.require_may_require(db, submission.evals, rights)
    if submission.calibration:
        suites.for_calibration(db, submission.calibration, rights)
    if submission.arena:
        require_may_join(db, submission.arena, rights)
    return owner, developer


def _create(
    db: Session, run: RunRow, submission: Submission, warnings: tuple[Finding, ...], settings: Settings
) -> None:
    owner, developer = check_rights(db, submission, run.user_name, settings)
    check_live_quota(db, developer, settings)
    if submission.arena:
        find_or_make_arena(db, submission.arena, str(owner))
    slug = naming.repo_slug(submission.model_repo)
    submission_id = submission.submission_id or _next_id(db, submission)
    if (namesake := db.get(ServiceRow, submission_id)) and namesake.pool:  # Its pods have that in place of an id.
        message = f"{submission_id} is the name of a shared service."
        raise SlipwayError(Code.DUPLICATE_SUBMISSION, message, "Choose another id.", field="submission_id")
    require_last(db, run, submission_id, settings)
    names = naming.service_names(submission_id, settings.namespace)
    content = submission.with_defaults(settings).named(submission_id).model_copy(update={"developer_uid": developer})
    row = SubmissionRow(
        id=submission_id,
        service=ServiceRow(name=next(name for name in names if not db.get(ServiceRow, name))),
        repo_slug=slug,
        version=naming.version_of(submission_id),
        model_repo=content.model_repo,
        model_name=content.model_name,
        developer_uid=content.developer_uid,
        labels=content.labels,
        submitted_by=run.user_name,
        owner=owner,
        asked=submission,
        content=content,
        warnings=warnings,
        deploy_run=run.id,
        attempt=0,
    )
    evaluations.jobs_of_deployment(db, row, settings)  # Raises if a judge is missing, before any GPU is used.
    lifecycle.start(db, row, run)


def _next_id(db: Session, submission: Submission) -> str:
    row, series, repo = SubmissionRow, submission.series, submission.model_repo
    earlier = row.id.startswith(f"{series}_v", autoescape=True) if series else row.repo_slug == naming.repo_slug(repo)
    versions = count((db.scalar(select(func.max(row.version)).where(earlier)) or 0) + 1)
    ids = (f"{series}_v{version}" if series else naming.submission_id(repo, version) for version in versions)
    return next(each for each in ids if not find(db, each))


def why_not_allowed(ledger: Ledger, submission: Submission, user: str, settings: Settings) -> SlipwayError | None:
    with ledger.reading() as db:
        try:
            if not find(db, submission.submission_id):
                check_rights(db, submission, user, settings)
        except SlipwayError as refusal:
            return refusal
    return None


def why_id_is_taken(ledger: Ledger, submission: Submission, settings: Settings) -> SlipwayError | None:
    """None if it is free, or if this would redeploy what has it."""
    if not submission.submission_id:
        return None
    with ledger.reading() as db:
        row = find(db, submission.submission_id)
    if row is None or (lifecycle.may_redeploy(row) and _is_same(submission, row, settings)):
        return None
    return _taken(row)


def _taken(row: SubmissionRow) -> SlipwayError:
    return _duplicate(row, f"is {row.status} already" if row.status in LIVE else "exists, with other content")


def _duplicate(row: SubmissionRow, problem: str) -> SlipwayError:
    remedy = "To make a new version, clear submission_id, or choose Edit and resubmit on this run's Slipway report."
    return SlipwayError(Code.DUPLICATE_SUBMISSION, f"{row.id} {problem}.", remedy, field="submission_id")


def _is_same(submission: Submission, row: SubmissionRow, settings: Settings) -> bool:
    """A redeploy may give what was asked, what was pinned or what the report shows."""
    # Dumps are compared, since only they tell a value that was left open from one that equals its default.
    stored = [each.named(row.id).model_dump() for each in (row.asked, row.content, row.served)]
    given = [
        each.named(row.id).model_dump() for each in (submission, submission.with_defaults(_defaults_of(row, settings)))
    ]
    charged = {"developer_uid": submission.developer_uid or row.developer_uid}
    return any(dump in stored or dump | charged in stored for dump in given)


def _defaults_of(row: SubmissionRow, settings: Settings) -> Settings:
    """The defaults that the submission got, whatever the platform's are now."""
    pinned = row.content
    defaults: dict[str, object] = {"max_latency_s": pinned.max_latency_s}
    if not row.asked.formatter:
        defaults["default_formatter"] = pinned.formatter
    if not row.asked.reward_repo:
        defaults |= {
            f"default_reward_{name}": getattr(pinned, f"reward_{name}") for name in ("repo", "revision", "formatter")
        }
    return settings.model_copy(update=defaults)
