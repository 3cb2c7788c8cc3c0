"""Copies the end of a pod's log to its task's, where it outlives the pod."""

import logging

from slipway.core.secrets import redact
from slipway.core.text import printable

log = logging.getLogger(__name__)

POD_LOG_LINES = 200


def copy_pod_log(text: str) -> None:
    for line in text.splitlines():
        log.info("[pod] %s", printable(redact(line)))
