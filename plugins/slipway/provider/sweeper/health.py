"""What the sweeper tells on-call of deployed services: metrics, and one alert for each outage."""

import logging

from airflow.providers.common.compat.sdk import Stats

from slipway.ledger.serving import endpoint_queries, sightings
from slipway.ledger.serving.serving_queries import read_wanted
from slipway.provider.notifying.alerts import alert
from slipway.provider.run import Run

log = logging.getLogger(__name__)


def report_health(run: Run) -> None:
    """As the reconciler last recorded it."""
    deployed = [row for each in read_wanted(run.ledger, None).services for row in each.members if row.should_serve]
    down = {
        row: f"{row.id} is deployed, but not ready: {row.service.health.reason}"
        for row in deployed
        if row.service.health and not row.is_serving
    }
    Stats.gauge("slipway.services.ready", len(deployed) - len(down))
    Stats.gauge("slipway.services.not_ready", len(down))
    endpoints = endpoint_queries.list_endpoints(run.ledger)
    Stats.gauge("slipway.endpoints.not_serving", sum(not endpoint.serving for endpoint in endpoints))
    for line in down.values():
        log.warning("%s", line)
    if not (new := {row: line for row, line in down.items() if not row.service.health_alerted}):
        return
    try:
        alert(run.context, "\n".join(new.values()))  # One for all, since a lost node takes many services with it.
    except Exception:
        log.exception("Could not alert on-call. The next sweep will try again.")
    else:
        sightings.record_alerted(run.ledger, {row.service_name for row in new})
