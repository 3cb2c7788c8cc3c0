"""Looks again at deployed services, for whoever is about to show their health. It needs only the right to list pods."""

from datetime import UTC, datetime, timedelta

from slipway.cluster.api import Cluster, Resource
from slipway.cluster.labels import KSERVE_SERVICE, ROLE, selector
from slipway.cluster.state.pods import by_service, is_ready
from slipway.cluster.state.status import NO_POD_IS_READY, asleep, health_of_pods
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
    its_own = {KSERVE_SERVICE: services[0][0].name} if submission_id and services else {}
    pods = by_service(cluster.find(Resource.POD, selector(settings) | its_own | {ROLE: "predictor"}))
    sightings = []
    for service, may_sleep in services:
        its_pods, before = pods[service.name, service.attempt], service.health
        # Only a sweep can see why a service has no pod at all, so its reason stays.
        reason = before.reason if before else None
        podless = (
            asleep(at) if may_sleep and not reason else Health(ready=False, reason=reason or NO_POD_IS_READY, at=at)
        )
        health = health_of_pods(its_pods, at, settings, may_sleep=may_sleep) or podless
        ready = sum(map(is_ready, its_pods))
        is_known = before and (before.model_copy(update={"at": at}), service.ready_replicas) == (health, ready)
        if not (before and is_known and at - before.at < _REWRITE_AFTER):
            sightings.append(Sighting(service, ready, health))
    record_services(ledger, sightings, at)
