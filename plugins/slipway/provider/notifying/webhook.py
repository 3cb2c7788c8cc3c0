"""Delivers webhooks, signed by the Standard Webhooks scheme."""

import logging
import time
from datetime import UTC, datetime

import httpx
import tenacity
from airflow.providers.common.compat.sdk import Stats
from standardwebhooks import Webhook

from slipway.ledger.database import Ledger
from slipway.ledger.runs import run_queries, webhooks
from slipway.reports.report import Report
from slipway.settings import Settings

log = logging.getLogger(__name__)

_MAX_DELIVERY_S = 60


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
