"""Makes an endpoint's Service point where the ledger says."""

import logging

from slipway.cluster.api import Network, Object
from slipway.cluster.endpoints import endpoint_service, endpoint_url, is_ours, repair_patch, service_name
from slipway.cluster.status import Phase, State
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import endpoint_queries
from slipway.ledger.tables import EndpointRow
from slipway.provider.converging import converge
from slipway.provider.hooks import PlatformHook
from slipway.provider.operators.polling import watch_briefly
from slipway.settings import Settings

log = logging.getLogger(__name__)


def apply_endpoint(hook: PlatformHook, name: str) -> None:
    def is_done() -> bool:
        found = hook.cluster.get(Network.SERVICE, service_name(name))
        row = endpoint_queries.endpoint_row(hook.ledger, name)
        if is_applied(row, found, hook.settings):
            endpoint_queries.record_applied(hook.ledger, row, url_of(row, found))
            return True
        _write(hook, row, found)
        return False

    def look() -> State:
        converge(is_done, f"The endpoint {name}")
        row = endpoint_queries.endpoint_row(hook.ledger, name)
        return State(Phase.DONE if row.url or row.submission_id is None else Phase.STARTING)

    if not watch_briefly(look, hook.settings).known:
        log.info("The load balancer of %s has no address yet. A sweep will record it.", name)


def apply_endpoints_of(hook: PlatformHook, submission_id: str) -> None:
    """Call this after a submission is published, and before its service is deleted."""
    for name in endpoint_queries.unapplied(hook.ledger, submission_id):
        apply_endpoint(hook, name)


def has_drifted(hook: PlatformHook, row: EndpointRow) -> bool:
    found = hook.cluster.get(Network.SERVICE, service_name(row.name))
    is_recorded = (row.applied_generation, row.url) == (row.generation, url_of(row, found))
    return not (is_recorded and is_applied(row, found, hook.settings))


def is_applied(row: EndpointRow, found: Object | None, settings: Settings) -> bool:
    if row.submission_id is None:
        return found is None or not is_ours(found, settings) or _is_going(found)
    is_usable = found is not None and is_ours(found, settings) and not _is_going(found)
    return bool(is_usable and found and repair_patch(found, _wanted(row, settings)) is None)


def url_of(row: EndpointRow, found: Object | None) -> str | None:
    return endpoint_url(found) if found and row.submission_id else None


def _write(hook: PlatformHook, row: EndpointRow, found: Object | None) -> None:
    log.info("Pointing the endpoint %s to %s", row.name, row.submission_id or "nothing")
    if found is None:
        hook.cluster.create(Network.SERVICE, _wanted(row, hook.settings))
    elif not is_ours(found, hook.settings):
        message = f"The namespace has a Service {service_name(row.name)} that is not this endpoint's."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Remove it, or use another name.", permanent=True)
    elif _is_going(found):
        message = f"The old Service of the endpoint {row.name} is still being deleted."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Retry when it is gone.")
    elif row.submission_id is None:
        hook.cluster.delete(Network.SERVICE, found)
    else:
        hook.cluster.patch(Network.SERVICE, found, repair_patch(found, _wanted(row, hook.settings)) or {})


def _wanted(row: EndpointRow, settings: Settings) -> Object:
    return endpoint_service(row.name, str(row.submission_id), row.attempt, row.generation, settings)


def _is_going(service: Object) -> bool:
    return "deletionTimestamp" in service["metadata"]
