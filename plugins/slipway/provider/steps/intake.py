"""The two steps that refuse a doomed submission before it costs a pod."""

import logging

from slipway.accounts.rights import developer_to_charge, may_charge_others
from slipway.core.collection import without_garbage_collection
from slipway.core.findings import Finding
from slipway.core.text import printable
from slipway.ledger.runs import run_log
from slipway.ledger.serving import services
from slipway.ledger.serving.routing_queries import publish_config
from slipway.ledger.submissions import admission, progress, submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.planning.plan import Plan
from slipway.provider.platform.readiness import check_platform, check_secrets_backends
from slipway.provider.repos import UsersRepos
from slipway.provider.run import Run
from slipway.provider.steps.stored_builds import claim_sound_builds
from slipway.submission.intake.validate import readable_names, unwrap_conf
from slipway.submission.model import Kind

log = logging.getLogger(__name__)


def admit(run: Run) -> str | None:
    """Validates the conf, and assigns an id, a service name and quota. When cleared, it takes its submission back."""
    publish_config(run.ledger, run.settings)
    if run.ticket.submission_id:
        run.ticket = admission.readmit(run.ledger, run.ticket, run.settings)
    else:
        validation = admission.validate_conf(run.ledger, run.conf, run.settings)
        _log(validation.warnings)
        run_log.record_warnings(run.ledger, run.ticket, validation.warnings, _names(run))
        run.ticket = admission.admit(run.ledger, run.ticket, validation.accepted(), validation.warnings, run.settings)
    log.info("This is %s, attempt %d", run.ticket.submission_id, run.ticket.attempt)
    return run.ticket.submission_id


def _names(run: Run) -> dict[str, str]:
    """A refused run is listed under the developer whom it would have charged."""
    names, user = readable_names(unwrap_conf(run.conf)), run.context["dag_run"].triggering_user_name
    named = names.pop("developer_uid", None)
    developer = developer_to_charge(user, user, named if may_charge_others(user, run.settings) else None, run.settings)
    return names | ({"developer_uid": developer} if developer else {})


def preflight(run: Run) -> list[Kind]:
    """Checks the repos' listings and headers, pins commits and pod sizes, and checks quotas and the platform."""
    if not run.is_deployed():
        row = run.submission()
        if row.plan:
            UsersRepos(run, row.submitted_by).require_still_readable(row.plan)
        plan = row.plan or _plan(run, row)
        if plan.submission.placement == "dedicated":  # First, so that a refusal leaves no claim to release.
            services.reserve(run.ledger, run.ticket, run.settings)
        check_platform(run, plan, row.service_name, run.ticket)
        claim_sound_builds(run)
        if plan.submission.placement == "shared":
            services.reserve(run.ledger, run.ticket, run.settings)
    return list(submission_queries.builds_of(run.ledger, run.ticket))


def _plan(run: Run, row: SubmissionRow) -> Plan:
    with without_garbage_collection():
        found = UsersRepos(run, row.submitted_by).preflight(row.content, row.asked)
    _log(found.warnings)
    check_secrets_backends(run, found.errors)
    plan = progress.pin_plan(run.ledger, run.ticket, found.plan, found.warnings) or found.accepted()
    for build in plan.builds:
        log.info("Pinned %s at %s, as %s", build.repo, build.commit, build.profile)
    return plan


def _log(warnings: tuple[Finding, ...]) -> None:
    for warning in warnings:
        log.warning("%s", printable(str(warning)))
