"""The short wait that comes before a deferral."""

import time
from collections.abc import Callable

from slipway.cluster.state.status import Phase, State
from slipway.settings import Settings

_MAX_POLL_S = 0.5


def watch_briefly(look: Callable[[], State], settings: Settings) -> State:
    """Polls for a few seconds, since deferring costs as much. It returns at once if the pod is queued for a node."""
    deadline = time.monotonic() + settings.defer_after_s
    while (state := look()).phase is Phase.STARTING and time.monotonic() < deadline:
        time.sleep(min(settings.poll_s, _MAX_POLL_S))
    return state


def happens_soon(is_done: Callable[[], bool], settings: Settings) -> bool:
    return watch_briefly(lambda: State(Phase.DONE if is_done() else Phase.STARTING), settings).known
