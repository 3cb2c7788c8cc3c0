"""Tells others how things ended: asset events, metrics, signed webhooks, and alerts for the platform's faults.

Webhooks are signed by the Standard Webhooks scheme.
"""

import logging
import pkgutil
import time
from datetime import UTC, datetime
from functools import cache
from typing import Any

import httpx
import tenacity
from airflow.providers.common.compat.sdk import Stats
from airflow.sdk import Asset, AssetAlias, Context
from airflow.sdk.execution_time.context import InletEventsAccessors
from standardwebhooks import Webhook

from slipway.core.errors import Code, Owner
from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.ledger.database import Ledger
from slipway.ledger.runs import run_queries, webhooks
from slipway.provider.run import Run, TaskFailedError
from slipway.reports.report import Report
from slipway.settings import Settings
from slipway.submission.status import Status

log = logging.getLogger(__name__)
_MAX_DELIVERY_S = 60
SUBMISSIONS = Asset(name="slipway_submissions", uri="slipway://submissions")
# Through an alias, a task can emit no event, one, or several.
OUTCOMES = AssetAlias("slipway_outcomes")


def page_on_call(context: Context) -> None:
    """The failure callback of each DAG's last task. The notifier's templates can use `slipway_failure`."""
    error = context.get("exception")
    if isinstance(error, TaskFailedError):
        # A cancellation is deliberate, so it needs no alert.
        expected = error.failure.owner is Owner.SUBMITTER or error.failure.code is Code.CANCELLED
        if expected and not error.cleanup_failed:
            return
    alert(context, str(error))


def alert(context: Context, text: str) -> None:
    if path := Settings.load().notifier:
        notifier = pkgutil.resolve_name(path)
        notifier({**context, "slipway_failure": text})


def deliver_waiting(ledger: Ledger, settings: Settings, about: Report | None = None) -> None:
    """Sends what is in the outbox, for one report or for all. What is not delivered stays for the next sweep."""
    deadline = time.monotonic() + _MAX_DELIVERY_S
    for webhook in run_queries.waiting(ledger, about):
        delivered = _send(webhook.id, webhook.body, settings)
        webhooks.record_delivery(ledger, webhook, delivered=delivered)
        if time.monotonic() > deadline or (about and not delivered):
            return


def _send(message_id: str, body: str, settings: Settings) -> bool:
    """False if it should be sent again. Without a URL there is nobody to tell."""
    if not (settings.webhook_url and settings.webhook_secret):
        return True
    try:
        _post(settings.webhook_url, Webhook(settings.webhook_secret.get_secret_value()), message_id, body)
    except Exception as error:
        # Only its type: the message would show the URL, which may hold a secret.
        log.warning("The webhook %s was not delivered (%s)", message_id, type(error).__name__)
        Stats.incr("slipway.webhook_failed")
        return False
    return True


@tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential(0.5), reraise=True)
def _post(url: str, signer: Webhook, message_id: str, body: str) -> None:
    now = datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": signer.sign(message_id, now, body),
    }
    httpx.post(url, content=body, headers=headers, timeout=5).raise_for_status()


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
    extra |= {"model_name": None, "endpoint": None, "labels": {}}
    if submission := report.submission:
        extra |= {"model_name": submission.model_name, "endpoint": submission.endpoint, "labels": submission.labels}
    run.context["outlet_events"][OUTCOMES].add(SUBMISSIONS, extra=extra)
    if not InletEventsAccessors([OUTCOMES])[OUTCOMES].limit(1):
        _take_turn_for_first_event(run.ledger)


@cache
def _take_turn_for_first_event(ledger: Ledger) -> object:
    """Airflow creates the asset with its first event, and fails a task that loses the race to do so.

    That happens as the task reports its success, so the cache keeps the lock until the task's process ends.
    """
    return ledger.hold_lock(b"first asset event", timeout_s=60)
