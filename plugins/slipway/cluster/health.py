"""Looks again at deployed services, for whoever is about to show their health. It needs only the right to list pods."""

from datetime import UTC, datetime, timedelta

from slipway.cluster.api import Cluster, Resource
from slipway.cluster.labels import ROLE, selector
from slipway.cluster.state.replicas import by_service
from slipway.cluster.state.status import NO_POD_IS_READY, health_of_pods, is_ready
from slipway.ledger.database import Ledger
from slipway.ledger.serving import serving_queries
from slipway.ledger.serving.sightings import Sighting, record_services
from slipway.serving.service import Health
from slipway.settings import Settings

# Pages ask every two seconds, so a sighting that changes nothing is written only this often.
_REWRITE_AFTER = timedelta(minutes=1)


def look_again(cluster: Cluster, ledger: Ledger, settings: Settings, submission_id: str | None) -> None:
    """At one submission's service, or with None at all."""
    services, at = serving_queries.deployed_services(ledger, submission_id), datetime.now(UTC)
    pods = by_service(cluster.find(Resource.POD, selector(settings, submission_id) | {ROLE: "predictor"}))
    news = []
    for service in services:
        its_pods, before = pods[service.name, service.attempt], service.health
        # Only a sweep can see why a service has no pod at all, so its reason stays.
        podless = Health(ready=False, reason=(before and before.reason) or NO_POD_IS_READY, at=at)
        health, ready = health_of_pods(its_pods, at, settings) or podless, sum(map(is_ready, its_pods))
        is_known = before and (before.reason, service.ready_replicas) == (health.reason, ready)
        if not (before and is_known and at - before.at < _REWRITE_AFTER):
            news.append(Sighting(service, ready, health))
    record_services(ledger, news, at)
