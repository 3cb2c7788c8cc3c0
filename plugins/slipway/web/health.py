"""Before a route shows health, it looks again. A sweep's sighting may be minutes old."""

import logging
import time
from collections.abc import Callable
from functools import lru_cache

from slipway.cluster.health import look_again
from slipway.core.errors import SlipwayError
from slipway.provider.hooks import PlatformHook
from slipway.reports.report import Report
from slipway.submission.status import Status
from slipway.web.threads import within

log = logging.getLogger(__name__)

_TIMEOUT_S = 1
_PAUSE_S = 10
_paused_until = 0.0


def refresh_health(submission_id: str | None = None) -> None:
    """Of one submission, or of all. If the cluster does not answer in time, the last sighting stands, with its time."""
    if time.monotonic() > _paused_until:
        _look(submission_id, int(time.monotonic()))


def with_fresh_health(read: Callable[[], Report]) -> Report:
    if (report := read()).status is not Status.DEPLOYED:
        return report
    refresh_health(report.submission_id)
    return read()


@lru_cache(256)
def _look(submission_id: str | None, _second: int) -> None:
    """Callers within the same second share one look."""
    global _paused_until
    hook = PlatformHook()
    try:
        within(_TIMEOUT_S, lambda: look_again(hook.cluster, hook.ledger, hook.settings, submission_id))
    except (SlipwayError, TimeoutError) as error:
        log.warning("Could not look at the services' pods: %r", error)
        _paused_until = time.monotonic() + _PAUSE_S
