"""Tells the world about a final status: an asset event, a metric and a webhook."""

import hashlib
import logging
from datetime import UTC, datetime
from typing import Any

import httpx
import tenacity
from airflow.providers.common.compat.sdk import Stats
from airflow.sdk import Asset, AssetAlias
from standardwebhooks import Webhook

from slipway.core.report import Report, Status
from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.provider.run import Run
from slipway.settings import Settings

log = logging.getLogger(__name__)

SUBMISSIONS = Asset(name="slipway_submissions", uri="slipway://submissions")
# Through an alias a task emits an event only when it has news, and can emit several.
OUTCOMES = AssetAlias("slipway_outcomes")


def announce(run: Run, ticket: Ticket) -> None:
    # The submission's own report names its deploy run, which is the one that a portal knows.
    about_submission = ticket.submission_id and reports.submission_report(run.ledger, ticket.submission_id)
    report = about_submission or reports.own_report(run.ledger, ticket)[0]
    if report.status is Status.PENDING:
        return  # It was retried a moment ago, and will have another end.
    failure = report.failure
    tags = {"status": report.status.value, "owner": "none", "code": "none"}
    if failure:
        tags |= {"owner": failure.owner.value, "code": failure.code.value}
    log.info("%s is %s", report.submission_id or "The run", report.status)
    extra: dict[str, Any] = {**tags, "submission_id": report.submission_id, "run_id": report.run_id}
    run.context["outlet_events"][OUTCOMES].add(SUBMISSIONS, extra=extra)
    # Plain StatsD has no tags, so the name says it too.
    Stats.incr("slipway.outcome.{status}.{owner}.{code}".format_map(tags), tags=tags)
    send_webhook(report, run.settings)


def send_webhook(report: Report, settings: Settings) -> None:
    """Signed by the Standard Webhooks scheme. A receiver that is down does not fail the run."""
    if not (settings.webhook_url and settings.webhook_secret):
        return
    body = report.model_dump_json()
    # The same for each delivery of one change of status, so that a receiver can drop repeats.
    message_id = (
        "msg_"
        + hashlib.sha256(
            report.history[-1].model_dump_json().encode() + str(report.submission_id).encode()
        ).hexdigest()[:32]
    )
    try:
        for attempt in tenacity.Retrying(
            stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential(0.5), reraise=True
        ):
            with attempt:
                now = datetime.now(UTC)
                headers = {
                    "content-type": "application/json",
                    "webhook-id": message_id,
                    "webhook-timestamp": str(int(now.timestamp())),
                    "webhook-signature": Webhook(settings.webhook_secret.get_secret_value()).sign(
                        message_id, now, body
                    ),
                }
                httpx.post(settings.webhook_url, content=body, headers=headers, timeout=5).raise_for_status()
    except Exception as error:
        # Only its type: the message would show the URL, which may hold a secret.
        log.warning("The webhook was not delivered (%s)", type(error).__name__)
        Stats.incr("slipway.webhook_failed")
