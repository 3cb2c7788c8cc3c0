"""Announces a final status with an asset event, a metric and a webhook."""

import logging
from functools import cache
from typing import Any

from airflow.providers.common.compat.sdk import Stats
from airflow.sdk import Asset, AssetAlias
from airflow.sdk.execution_time.context import InletEventsAccessors

from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.ledger.database import Ledger
from slipway.provider.notifying.webhook import deliver_waiting
from slipway.provider.run import Run
from slipway.submission.status import Status

log = logging.getLogger(__name__)

SUBMISSIONS = Asset(name="slipway_submissions", uri="slipway://submissions")
# Through an alias, a task can emit no event, one, or several.
OUTCOMES = AssetAlias("slipway_outcomes")


def announce(run: Run, ticket: Ticket) -> None:
    """The status is in the ledger already, so nothing that goes wrong here may fail the task."""
    try:
        _announce(run, ticket)
    except Exception:
        log.exception("Could not announce the status of %s", ticket.submission_id or "the run")


def _announce(run: Run, ticket: Ticket) -> None:
    # The submission's own report names its deploy run, which is the one that a portal knows.
    about_submission = ticket.submission_id and reports.submission_report(run.ledger, ticket.submission_id)
    report = about_submission or reports.own_report(run.ledger, ticket)
    if report.status is Status.PENDING:
        return  # It has just been retried, so this status is no longer final.
    failure = report.failure
    tags = {"status": report.status.value, "owner": "none", "code": "none"}
    if failure:
        tags |= {"owner": failure.owner.value, "code": failure.code.value}
    log.info("%s is %s", report.submission_id or "The run", report.status)
    # Plain StatsD has no tags, so the name says it too.
    Stats.incr("slipway.outcome.{status}.{owner}.{code}".format_map(tags), tags=tags)
    deliver_waiting(run.ledger, run.settings, about=report)
    extra: dict[str, Any] = {**tags, "submission_id": report.submission_id, "run_id": report.run_id}
    run.context["outlet_events"][OUTCOMES].add(SUBMISSIONS, extra=extra)
    if not InletEventsAccessors([OUTCOMES])[OUTCOMES].limit(1):
        _take_turn_for_first_event(run.ledger)


@cache
def _take_turn_for_first_event(ledger: Ledger) -> object:
    """Airflow creates the asset with its first event, and fails a task that loses the race to do so.

    That happens as the task reports its success, so the cache keeps the lock until the task's process ends.
    """
    return ledger.hold_lock(b"first asset event", timeout_s=60)
