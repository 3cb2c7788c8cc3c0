"""The sweeper's look at deployed services: records their health, and tells on-call of each outage once."""

import logging
from collections import defaultdict

from airflow.providers.common.compat.sdk import Stats

from slipway.cluster.api import Object, Resource
from slipway.cluster.labels import KSERVE_SERVICE, SUBMISSION, attempt_of, label
from slipway.cluster.status import judge_health
from slipway.core.report import Health
from slipway.ledger import sweep_queries
from slipway.ledger.sweep_queries import Snapshot
from slipway.ledger.tables import SubmissionRow
from slipway.provider.alerts import alert
from slipway.provider.run import Run
from slipway.provider.sweep_rules import Inventory

log = logging.getLogger(__name__)


def check_health(run: Run, seen: Inventory, snapshot: Snapshot) -> None:
    services: dict[tuple[str | None, int], Object] = {}
    pods: dict[tuple[str | None, int], list[Object]] = defaultdict(list)
    for resource, found in seen.workloads:
        key = label(found, SUBMISSION), attempt_of(found)
        if resource is Resource.SERVICE:
            services[key] = found
        elif label(found, KSERVE_SERVICE):
            pods[key].append(found)
    # One that was deployed after the listing may be missing from it.
    rows = [row for row, _ in snapshot.open if row.should_serve and (row.deployed_at or seen.at) <= seen.at]
    healths = [
        (row, judge_health(services.get((row.id, row.attempt)), pods[row.id, row.attempt], seen.at, run.settings))
        for row in rows
    ]
    sweep_queries.record_health(run.ledger, healths)
    down = [(row, health) for row, health in healths if not health.ready]
    Stats.gauge("slipway.services.ready", len(healths) - len(down))
    Stats.gauge("slipway.services.not_ready", len(down))
    serving = {row.id for row, _ in snapshot.open if row.should_serve} - {row.id for row, _ in down}
    dark = [each.name for each in snapshot.endpoints if each.submission_id and each.submission_id not in serving]
    Stats.gauge("slipway.endpoints.not_serving", len(dark))
    for row, health in down:
        log.warning("%s is deployed, but not ready: %s", row.id, health.reason)
    if new := [(row, health) for row, health in down if not row.health_alerted]:
        _alert(run, new)


def _alert(run: Run, down: list[tuple[SubmissionRow, Health]]) -> None:
    """One alert for all, since a lost node takes many services with it."""
    try:
        alert(run.context, "\n".join(f"{row.id} is deployed, but not ready: {health.reason}" for row, health in down))
    except Exception:
        log.exception("Could not alert on-call. The next sweep will try again.")
    else:
        sweep_queries.record_alerted(run.ledger, [row.id for row, _ in down])
