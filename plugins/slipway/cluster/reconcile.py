"""Makes the cluster's services and endpoints agree with the ledger, and records what it saw.

Any number of runs and sweeps may do so at once. Each reads the cluster, then the ledger, and writes with the resource
version that it read. In that order, a write that is based on an older ledger conflicts with any newer one.
"""

import logging
from datetime import UTC, datetime, timedelta

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.changes import Change, Seen, endpoint_change, plan_changes
from slipway.cluster.labels import attempt_of, belongs_to, created_at, is_going, selector
from slipway.cluster.objects.endpoints import endpoint_url, service_name
from slipway.cluster.state.pods import by_service, is_ready
from slipway.cluster.state.status import judge_health, service_url
from slipway.cluster.usage import record_usage
from slipway.core.errors import SlipwayError
from slipway.ledger.database import Ledger
from slipway.ledger.serving import sightings
from slipway.ledger.serving.serving_queries import Wanted, read_wanted
from slipway.settings import Settings

log = logging.getLogger(__name__)

_ROUNDS = 20


class Reconciler:
    def __init__(self, cluster: Cluster, ledger: Ledger, settings: Settings, submission_id: str | None) -> None:
        """For one submission's service and endpoints, or for a shared service. With None, for all of them."""
        self._cluster, self._ledger, self._settings, self._id = cluster, ledger, settings, submission_id
        self._created: set[str] = set()

    def changes(self) -> list[Change]:
        """What `reconcile` would begin with."""
        return self._plan(*self._look())

    def reconcile(self) -> Seen:
        """Returns its last look. It waits for nothing to start or stop, and one failed change holds up no other."""
        errors: dict[str, SlipwayError] = {}
        for _ in range(_ROUNDS):
            wanted, seen = self._look()
            record_usage(self._cluster, self._ledger, self._settings, seen.pods, seen.at, self._id)
            changes = self._plan(wanted, seen)
            if not (untried := [change for change in changes if change.description not in errors]):
                self._record(wanted, seen)
                if changes:  # A write whose answer was lost may have been made all the same, and is then not here.
                    raise errors[changes[0].description]
                return seen
            for change in untried:
                if error := self._make(change):
                    log.warning("Could not %s: %s", change.description, error.message)
                    errors[change.description] = error
        raise ClusterError(None, f"Slipway tried {_ROUNDS} times to {changes[0].description}, which kept changing.")

    def _look(self) -> tuple[Wanted, Seen]:
        wanted, ours = read_wanted(self._ledger, self._id), selector(self._settings, self._id)
        while True:
            at, pods = datetime.now(UTC), self._cluster.find(Resource.POD, ours)
            services = self._by_name(Resource.INFERENCE_SERVICE, ours)
            others = {each.name for each in wanted.services} - services.keys()
            services |= {name: each for name in others if (each := self._cluster.get(Resource.INFERENCE_SERVICE, name))}
            endpoints = {
                row.name: self._cluster.get(Resource.SERVICE, service_name(row.name)) for row in wanted.endpoints
            }
            lists_budgets = wanted.endpoints or not self._id
            budgets = self._by_name(Resource.DISRUPTION_BUDGET, selector(self._settings)) if lists_budgets else None
            looked_for, wanted = wanted, read_wanted(self._ledger, self._id)
            # It looks again if the ledger now names what it did not look for, or no longer what it did.
            still_wanted = others <= {each.name for each in wanted.services}
            if still_wanted and _endpoints(wanted) <= _endpoints(looked_for):
                return wanted, Seen(at, services, pods, endpoints, budgets)

    def _by_name(self, resource: Resource, labels: dict[str, str]) -> dict[str, Object]:
        return {each["metadata"]["name"]: each for each in self._cluster.find(resource, labels)}

    def _plan(self, wanted: Wanted, seen: Seen) -> list[Change]:
        changes = plan_changes(wanted, seen, self._settings)
        if self._id:
            return changes
        # The sweeper leaves what is young, and a service that has yet to be created, to their runs.
        cutoff = seen.at - timedelta(seconds=self._settings.sweep_min_age_s)
        young = {name for name, found in seen.services.items() if created_at(found) > cutoff} - self._created
        pending = {each.name for each in wanted.services if not each.is_deployed}
        return [
            change
            for change in changes
            if change.resource is not Resource.INFERENCE_SERVICE
            or change.name not in (young if change.deletes else pending)
        ]

    def _make(self, change: Change) -> SlipwayError | None:
        if change.obstacle:
            return change.obstacle
        log.info("Will %s", change.description)
        try:
            if change.found is None:
                self._created.add(change.name)
                self._cluster.create(change.resource, change.body or {})
            elif change.body is None:
                self._cluster.delete(change.resource, change.found)
            else:
                self._cluster.patch(change.resource, change.found, change.body)
        except ClusterError as error:
            # Someone else got there first. The next round will see what they did.
            return None if error.status == 409 or (error.status == 404 and change.found) else error
        return None

    def _record(self, wanted: Wanted, seen: Seen) -> None:
        pods, services = by_service(seen.pods), []
        for hosting in wanted.services:
            found, ticket, health = seen.services.get(hosting.name), hosting.ticket, None
            if found and not (belongs_to(found, ticket, self._settings) and attempt_of(found) == ticket.attempt):
                found = None
            its_pods = pods[hosting.name, ticket.attempt] if found and not is_going(found) else []
            if hosting.is_deployed:
                health = judge_health(found, its_pods, seen.at, self._settings, may_sleep=hosting.may_sleep)
            url = service_url(found or {}, self._settings)
            services.append(sightings.Sighting(hosting.service, sum(map(is_ready, its_pods)), health, url))
        sightings.record_services(self._ledger, services, seen.at)
        for endpoint in wanted.endpoints:
            found = seen.endpoints[endpoint.name]
            if not endpoint_change(endpoint, seen, self._settings):
                url = endpoint_url(found) if found and endpoint.submission_id else None
                if (endpoint.applied_generation, endpoint.url) != (endpoint.generation, url):
                    sightings.record_endpoint(self._ledger, endpoint, url)


def _endpoints(wanted: Wanted) -> set[str]:
    return {row.name for row in wanted.endpoints}
