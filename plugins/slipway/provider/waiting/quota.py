"""Waits while the namespace's ResourceQuota has no room for a pod or a service."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk.exceptions import TaskDeferred

from slipway.cluster.api import ClusterError, Object, Resource
from slipway.provider.run import Run
from slipway.provider.triggers import QuotaTrigger

log = logging.getLogger(__name__)


@contextmanager
def waiting_for_quota(run: Run, resource: Resource, manifest: Object, until: float | None) -> Iterator[None]:
    """Wraps its creation. It defers to the operator's `execute`, which must pass `until` on."""
    try:
        yield
    except ClusterError as error:
        until = until or time.time() + run.settings.schedule_timeout_s
        if not error.is_over_quota or time.time() > until:
            raise
        log.info("Waiting for quota: %s", error.message)
        trigger = QuotaTrigger(run.ticket.model_dump(), resource=resource.name, manifest=manifest, until=until)
        raise TaskDeferred(trigger=trigger, method_name="execute", kwargs={"until": until}) from None
