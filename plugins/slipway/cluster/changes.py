"""Works out how the cluster differs from the ledger. It does no I/O, so a dry run shows the same changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from slipway.cluster.api import Object, Resource
from slipway.cluster.labels import KSERVE_SERVICE, attempt_of, belongs_to, is_going, label
from slipway.cluster.objects import endpoints
from slipway.cluster.objects.endpoints import disruption_budget
from slipway.cluster.objects.manifests import inference_service, scaling_fields, scaling_patch
from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger.serving.serving_queries import Hosting, Wanted
from slipway.ledger.tables import EndpointRow
from slipway.serving.access import service_token
from slipway.settings import Settings
from slipway.storage.formats import SPEC_NAME
from slipway.storage.keys import spec_uri, specs_uri


@dataclass(frozen=True)
class Seen:
    at: datetime
    services: dict[str, Object]
    """InferenceServices, by name: ours, and any other that has a name that we want."""
    pods: list[Object]
    endpoints: dict[str, Object | None]
    """The Kubernetes Service of each endpoint, by the endpoint's name."""
    budgets: dict[str, Object] | None
    """All of the installation's, by name. None if no endpoint is concerned, and so they were not listed."""


@dataclass(frozen=True)
class Change:
    """It creates `body` if nothing was `found`, deletes what was if it has no `body`, and otherwise patches."""

    description: str
    resource: Resource
    name: str
    found: Object | None = None
    body: Object | None = None
    obstacle: SlipwayError | None = None
    """Why it cannot be made."""

    @property
    def deletes(self) -> bool:
        return self.body is None and self.obstacle is None


def plan_changes(wanted: Wanted, seen: Seen, settings: Settings) -> list[Change]:
    moves = (endpoint_change(row, seen, settings) for row in wanted.endpoints)
    asked = {each.name: each for each in wanted.services}
    unwanted = [
        Change(f"delete inferenceservices/{name}", Resource.INFERENCE_SERVICE, name, found)
        for name, found in seen.services.items()
        if not is_going(found) and (name not in asked or _is_earlier(found, asked[name].ticket, settings))
    ]
    # Until an old service's pods have gone, KServe would take their Deployment for the new one's.
    with_pods = {label(pod, KSERVE_SERVICE) for pod in seen.pods}
    needed = [
        change
        for name, hosting in asked.items()
        if name in seen.services or name not in with_pods
        for change in _service_changes(hosting, seen.services.get(name), wanted.secret, settings)
    ]
    return [*filter(None, moves), *unwanted, *needed, *_budget_changes(wanted, seen, settings)]


def service_manifest(hosting: Hosting, secret: str, settings: Settings) -> Object:
    name, ticket, place = hosting.name, hosting.ticket, (settings.model_bucket, settings.installation)
    pool = hosting.service.pool
    specs = specs_uri(*place, name) if pool else spec_uri(*place, hosting.members[0].id, ticket.attempt) + SPEC_NAME
    return inference_service(name, hosting.plan, specs, service_token(secret, name), ticket, settings, pool)


def endpoint_change(row: EndpointRow, seen: Seen, settings: Settings) -> Change | None:
    found = seen.endpoints[row.name]
    about = f"repair the endpoint {row.name}", Resource.SERVICE, endpoints.service_name(row.name), found
    is_ours = found is not None and endpoints.is_ours(found, settings)
    if row.submission_id is None:
        return Change(*about) if found and is_ours and not is_going(found) else None
    manifest = endpoints.endpoint_service(row.name, row.generation, settings)
    if found is None:
        return Change(*about, manifest)
    if not is_ours:
        return Change(*about, obstacle=_name_is_taken(found, "use another name for the endpoint"))
    if is_going(found):
        message = f"The old Service of the endpoint {row.name} is still being deleted."
        return Change(*about, obstacle=SlipwayError(Code.CLUSTER_NOT_READY, message, "Retry when it is gone."))
    patch = endpoints.repair_patch(found, manifest)
    return Change(*about, patch) if patch else None


def _service_changes(hosting: Hosting, found: Object | None, secret: str, settings: Settings) -> Iterator[Change]:
    kind, name, ticket = Resource.INFERENCE_SERVICE, hosting.name, hosting.ticket
    if found is None:
        manifest = service_manifest(hosting, secret, settings)
        yield Change(f"create inferenceservices/{name}", kind, name, None, manifest)
    elif not belongs_to(found, ticket, settings):
        obstacle = _name_is_taken(found, "submit under another id")
        yield Change(f"create inferenceservices/{name}", kind, name, obstacle=obstacle)
    elif attempt_of(found) == ticket.attempt and not is_going(found) and (replicas := hosting.replicas):
        fields = scaling_fields(str(ticket.submission_id), replicas, hosting.concurrency, settings)
        if patch := scaling_patch(found, fields):
            yield Change(f"scale inferenceservices/{name} to {replicas}", kind, name, found, patch)


def _budget_changes(wanted: Wanted, seen: Seen, settings: Settings) -> Iterator[Change]:
    if seen.budgets is None:
        return
    kind = Resource.DISRUPTION_BUDGET
    for name in sorted(wanted.promoted.keys() - seen.budgets.keys()):
        budget = disruption_budget(name, wanted.promoted[name], settings)
        yield Change(f"create poddisruptionbudgets/{name}", kind, name, None, budget)
    for name in sorted(seen.budgets.keys() - wanted.promoted.keys()):
        yield Change(f"delete poddisruptionbudgets/{name}", kind, name, seen.budgets[name])


def _is_earlier(found: Object, ticket: Ticket, settings: Settings) -> bool:
    """One from a later attempt is left alone. Only a ledger that was restored from a backup does not know of it."""
    return belongs_to(found, ticket, settings) and attempt_of(found) < ticket.attempt


def _name_is_taken(found: Object, alternative: str) -> SlipwayError:
    message = f"The {found['kind']} {found['metadata']['name']} exists already, and Slipway did not make it for this."
    return SlipwayError(Code.CLUSTER_NOT_READY, message, f"Remove it, or {alternative}.", permanent=True)
