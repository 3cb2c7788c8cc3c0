"""Posts a report, signed by the Standard Webhooks scheme."""

import hashlib
import logging
from datetime import UTC, datetime

import httpx
import tenacity
from airflow.providers.common.compat.sdk import Stats
from standardwebhooks import Webhook

from slipway.core.report import Report
from slipway.settings import Settings

log = logging.getLogger(__name__)


def send_webhook(report: Report, settings: Settings) -> None:
    """A receiver that is down does not fail the run."""
    if not (settings.webhook_url and settings.webhook_secret):
        return
    # The same for each delivery of one change of status, so that a receiver can drop repeats.
    change = hashlib.sha256(f"{report.history[-1].model_dump_json()}{report.submission_id}".encode()).hexdigest()
    try:
        signer = Webhook(settings.webhook_secret.get_secret_value())
        _post(settings.webhook_url, signer, f"msg_{change[:32]}", report.model_dump_json())
    except Exception as error:
        # Only its type: the message would show the URL, which may hold a secret.
        log.warning("The webhook was not delivered (%s)", type(error).__name__)
        Stats.incr("slipway.webhook_failed")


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
