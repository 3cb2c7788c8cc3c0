"""The one table of what can happen to a submission.

`lifecycle.py` makes no change of status that this table lacks. The pages' actions, the sweeper and the state diagram
in the docs read it too.
"""

from enum import StrEnum
from typing import NamedTuple

from slipway.submission.status import Status


class Event(StrEnum):
    ADMIT = "admit"
    PUBLISH = "publish"
    FAIL = "fail"
    # Requests. Each has the name of its `Action`.
    RETRY = "retry"
    REDEPLOY = "redeploy"
    DEACTIVATE = "deactivate"
    TEARDOWN = "teardown"
    # What the sweeper finds.
    RUN_DIED = "run died"
    CLEANUP_STALLED = "cleanup stalled"
    GRACE_ENDED = "grace ended"
    LIFETIME_ENDED = "lifetime ended"
    # What an arena's votes show.
    RETIRED = "retired"
    # How a cleanup ends, once the pods and the service are gone.
    NOTHING_KEPT = "nothing kept"
    BUILDS_KEPT = "builds kept"
    BUILDS_IN_GRACE = "builds in grace"


class Actor(StrEnum):
    DEPLOY_RUN = "deploy run"
    TEARDOWN_RUN = "teardown run"
    SWEEPER = "sweeper"
    JUDGE = "judge of arenas"
    CURRENT_RUN = "current run"
    """Whichever of them holds the submission."""


class Transition(NamedTuple):
    source: Status | None
    event: Event
    target: Status
    actor: Actor
    offered: bool = False
    """Whether the submission's page has a button for it."""


_PENDING, _DEPLOYED, _FAILED = Status.PENDING, Status.DEPLOYED, Status.FAILED
_INACTIVE, _TORNDOWN = Status.INACTIVE, Status.TORNDOWN

TRANSITIONS = (
    Transition(None, Event.ADMIT, _PENDING, Actor.DEPLOY_RUN),
    Transition(_PENDING, Event.PUBLISH, _DEPLOYED, Actor.DEPLOY_RUN),
    Transition(_PENDING, Event.FAIL, _FAILED, Actor.DEPLOY_RUN),
    Transition(_FAILED, Event.RETRY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_INACTIVE, Event.RETRY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_TORNDOWN, Event.RETRY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_FAILED, Event.REDEPLOY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_INACTIVE, Event.REDEPLOY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_TORNDOWN, Event.REDEPLOY, _PENDING, Actor.DEPLOY_RUN, offered=True),
    Transition(_DEPLOYED, Event.REDEPLOY, _PENDING, Actor.DEPLOY_RUN, offered=True),  # Only during its cleanup.
    # These start a cleanup, and cancel a run that is still working. Otherwise the status stays until the cleanup ends.
    Transition(_PENDING, Event.DEACTIVATE, _FAILED, Actor.TEARDOWN_RUN),
    Transition(_DEPLOYED, Event.DEACTIVATE, _DEPLOYED, Actor.TEARDOWN_RUN, offered=True),
    Transition(_FAILED, Event.DEACTIVATE, _FAILED, Actor.TEARDOWN_RUN),
    Transition(_INACTIVE, Event.DEACTIVATE, _INACTIVE, Actor.TEARDOWN_RUN),
    Transition(_TORNDOWN, Event.DEACTIVATE, _TORNDOWN, Actor.TEARDOWN_RUN),
    Transition(_PENDING, Event.TEARDOWN, _FAILED, Actor.TEARDOWN_RUN, offered=True),
    Transition(_DEPLOYED, Event.TEARDOWN, _DEPLOYED, Actor.TEARDOWN_RUN, offered=True),
    Transition(_FAILED, Event.TEARDOWN, _FAILED, Actor.TEARDOWN_RUN, offered=True),
    Transition(_INACTIVE, Event.TEARDOWN, _INACTIVE, Actor.TEARDOWN_RUN, offered=True),
    Transition(_TORNDOWN, Event.TEARDOWN, _TORNDOWN, Actor.TEARDOWN_RUN),
    # So do these. For each status, the sweeper takes the first that applies.
    Transition(_PENDING, Event.RUN_DIED, _FAILED, Actor.SWEEPER),
    Transition(_DEPLOYED, Event.CLEANUP_STALLED, _DEPLOYED, Actor.SWEEPER),
    Transition(_FAILED, Event.CLEANUP_STALLED, _FAILED, Actor.SWEEPER),
    Transition(_INACTIVE, Event.CLEANUP_STALLED, _INACTIVE, Actor.SWEEPER),
    Transition(_TORNDOWN, Event.CLEANUP_STALLED, _TORNDOWN, Actor.SWEEPER),
    Transition(_FAILED, Event.GRACE_ENDED, _FAILED, Actor.SWEEPER),
    Transition(_DEPLOYED, Event.LIFETIME_ENDED, _DEPLOYED, Actor.SWEEPER),
    Transition(_DEPLOYED, Event.RETIRED, _DEPLOYED, Actor.JUDGE),
    # These end a cleanup.
    Transition(_DEPLOYED, Event.NOTHING_KEPT, _TORNDOWN, Actor.CURRENT_RUN),
    Transition(_FAILED, Event.NOTHING_KEPT, _TORNDOWN, Actor.CURRENT_RUN),
    Transition(_INACTIVE, Event.NOTHING_KEPT, _TORNDOWN, Actor.CURRENT_RUN),
    Transition(_TORNDOWN, Event.NOTHING_KEPT, _TORNDOWN, Actor.CURRENT_RUN),
    Transition(_DEPLOYED, Event.BUILDS_KEPT, _INACTIVE, Actor.CURRENT_RUN),
    Transition(_FAILED, Event.BUILDS_KEPT, _INACTIVE, Actor.CURRENT_RUN),
    Transition(_INACTIVE, Event.BUILDS_KEPT, _INACTIVE, Actor.CURRENT_RUN),
    Transition(_FAILED, Event.BUILDS_IN_GRACE, _FAILED, Actor.CURRENT_RUN),
)


def find_transition(source: Status | None, event: Event) -> Transition | None:
    return next((each for each in TRANSITIONS if (each.source, each.event) == (source, event)), None)


def events_for(source: Status, actor: Actor) -> list[Event]:
    return [each.event for each in TRANSITIONS if (each.source, each.actor) == (source, actor)]
