"""Decides what a sweep should do. It does no I/O, so a dry run can show the same decisions."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from slipway.cluster.api import Object
from slipway.cluster.labels import ROLE, SUBMISSION, attempt_of, created_at, is_going, label
from slipway.core.errors import MARKED_FAILED
from slipway.ledger.submissions.lifecycle import cleanup_after
from slipway.ledger.submissions.transitions import Actor, Event, events_for
from slipway.ledger.sweep_queries import Snapshot
from slipway.ledger.tables import BuildState, Closing, SubmissionRow
from slipway.settings import Settings
from slipway.submission.status import Status

_REASONS = {
    Event.RUN_DIED: f"its run died, was {MARKED_FAILED}, or was deleted",
    Event.CLEANUP_STALLED: "its teardown was left unfinished",
    Event.GRACE_ENDED: "the grace period of its builds is over",
    Event.LIFETIME_ENDED: "it is past its lifetime",
}


@dataclass(frozen=True)
class Inventory:
    """What is in the cluster and S3. It is listed first, so whatever the ledger then lacks is an orphan."""

    at: datetime
    pods: list[Object]
    services: list[Object]
    build_uris: set[str]
    uploads: list[tuple[str, datetime]]
    """The prefix of each unfinished upload, and when it began."""


@dataclass(frozen=True)
class SweepPlan:
    to_end: list[tuple[SubmissionRow, Closing, str]]
    """Each submission to end, the kind of cleanup, and the reason."""
    orphans: list[Object]
    """Pods. The reconciler sees to services."""
    to_empty: list[str]
    to_abort: list[str]

    def describe(self) -> list[str]:
        return [
            *(f"end {row.id}: {reason}" for row, _, reason in self.to_end),
            *(f"delete pods/{pod['metadata']['name']}" for pod in self.orphans),
            *(f"empty {uri}" for uri in self.to_empty),
            *(f"abort the uploads under {uri}" for uri in self.to_abort),
        ]


def newer_than_the_ledger(seen: Inventory, attempts: Mapping[str, int]) -> list[str]:
    """The services that the ledger cannot have asked for. It forgets no submission, unless a backup is restored.

    `attempts` has the latest of each submission and shared service that it knows.
    """
    return sorted(
        service["metadata"]["name"]
        for service in seen.services
        if not is_going(service) and attempt_of(service) > attempts.get(label(service, SUBMISSION) or "", -1)
    )


def decide(seen: Inventory, ledger: Snapshot, live_runs: Collection[int], settings: Settings) -> SweepPlan:
    cutoff = seen.at - timedelta(seconds=settings.sweep_min_age_s)
    rows = {row.id: row for row, _ in ledger.open}
    settled = [row for row in rows.values() if row.updated_at < cutoff]
    shared = {row.shared_service for row in rows.values()}
    building = {build.uri for build in ledger.builds if build.state is BuildState.BUILDING}
    may_end = [
        row
        for row in settled
        if row.current_run not in live_runs and not (row.should_serve and row.id in ledger.promoted)
    ]
    return SweepPlan(
        to_end=[ending for row in may_end for ending in _ending(row, seen.at, settings)],
        orphans=[
            pod
            for pod in seen.pods
            if created_at(pod) < cutoff
            and (holder := label(pod, SUBMISSION) or "") not in shared
            and _is_orphan(pod, rows.get(holder))
        ],
        to_empty=[
            build.uri
            for build in ledger.builds
            if build.state in (BuildState.DELETING, BuildState.DELETED) and build.updated_at < cutoff
        ],
        to_abort=sorted({uri for uri, began in seen.uploads if began < cutoff and uri not in building}),
    )


def _ending(row: SubmissionRow, now: datetime, settings: Settings) -> Iterator[tuple[SubmissionRow, Closing, str]]:
    """The first of the sweeper's events that applies to the submission, if any."""
    served_s = (now - (row.deployed_at or now)).total_seconds()
    applies = {
        Event.RUN_DIED: True,  # The caller has seen that its run has ended.
        Event.CLEANUP_STALLED: row.closing is not None,
        Event.GRACE_ENDED: row.builds_expire_at is not None and row.builds_expire_at < now,
        Event.LIFETIME_ENDED: settings.lifetime_s is not None and served_s > settings.lifetime_s,
    }
    if event := next(filter(applies.get, events_for(row.status, Actor.SWEEPER)), None):
        yield row, cleanup_after(row, event), _REASONS[event]


def _is_orphan(found: Object, row: SubmissionRow | None) -> bool:
    if row is None:
        return True
    if row.closing:
        return False  # Its teardown will delete it.
    if row.status is Status.FAILED or attempt_of(found) < row.attempt:
        return True
    return row.status is Status.DEPLOYED and label(found, ROLE) in ("quantizer", "inspector")
