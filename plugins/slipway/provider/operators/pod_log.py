"""Copies the end of a pod's log to its task's, where it outlives the pod."""

import logging

from slipway.core.secrets import redact
from slipway.core.text import printable
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.tables import SubmissionRow
from slipway.provider.run import Run

log = logging.getLogger(__name__)

POD_LOG_LINES = 200


def copy_pod_log(text: str) -> None:
    if len(lines := text.splitlines()) >= POD_LOG_LINES:
        log.info("[pod] (Only its last %d lines are copied here.)", POD_LOG_LINES)
    for line in lines:
        log.info("[pod] %s", printable(redact(line)))


def copy_predictor_log(run: Run, row: SubmissionRow) -> None:
    """Not one that is about other people's submissions too."""
    if not has_deployed_neighbours(run.ledger, row):
        copy_pod_log(run.workloads.predictor_log(row.service_name, POD_LOG_LINES))
