"""Gives a service the replicas that the ledger says it has."""

import logging

from slipway.cluster.api import Resource
from slipway.cluster.labels import attempt_of
from slipway.cluster.scaling import scaling_fields, scaling_patch
from slipway.core.report import LIVE
from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.ledger.tables import SubmissionRow
from slipway.provider.converging import converge
from slipway.provider.hooks import PlatformHook

log = logging.getLogger(__name__)


def apply_replicas(hook: PlatformHook, submission: SubmissionRow) -> None:
    def is_done() -> bool:
        service = hook.cluster.get(Resource.SERVICE, submission.service_name)
        row = reports.submission_row(hook.ledger, submission.id)
        if not (service and row and row.replicas and attempt_of(service) == row.attempt == submission.attempt):
            return True
        fields = scaling_fields(row.id, row.replicas, row.stress.concurrency if row.stress else None, hook.settings)
        if patch := scaling_patch(service, fields):
            log.info("Scaling %s to %s replicas", row.service_name, row.replicas)
            hook.cluster.patch(Resource.SERVICE, service, patch)
        return patch is None

    converge(is_done, submission.service_name)


def missing_replicas(hook: PlatformHook, ticket: Ticket) -> int:
    """How many more must be ready. None are missing from a submission that is being ended."""
    row = reports.submission_row(hook.ledger, str(ticket.submission_id))
    if not (row and row.replicas and row.status in LIVE and row.closing is None):
        return 0
    workloads = hook.workloads_of(ticket.model_copy(update={"attempt": row.attempt}))
    if not (missing := max(0, row.replicas.min - workloads.ready_replicas(row.service_name))):
        workloads.record_usage()
    return missing
