from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.ledger.sweep_queries import Snapshot
from slipway.ledger.tables import BuildRow, BuildState, Closing, ServiceRow, SubmissionRow
from slipway.provider.sweeper.rules import Inventory, decide
from slipway.settings import Settings
from slipway.submission.status import Status

NOW = datetime(2026, 1, 2, tzinfo=UTC)
OLD, YOUNG = NOW - timedelta(hours=2), NOW - timedelta(minutes=1)


def row(status, **fields):
    return SubmissionRow(
        service=ServiceRow(name="s"),
        **{"id": "s", "status": status, "current_run": 1, "attempt": 2, "updated_at": OLD, "deployed_at": OLD} | fields,
    )


def pod(attempt=2, created=OLD):
    labels = {"slipway/submission": "s", "slipway/attempt": str(attempt), "slipway/role": "predictor"}
    return {"metadata": {"name": "s", "labels": labels, "creationTimestamp": created.isoformat()}}


def chores(rows=(), pods=(), builds=(), uploads=(), live=(), **settings):
    snapshot = Snapshot([(each, None) for each in rows], list(builds), [])
    return decide(Inventory(NOW, list(pods), [], set(), list(uploads)), snapshot, live, Settings(**settings))


@pytest.mark.parametrize(
    ("found", "closing"),
    [
        (row(Status.PENDING), Closing.FAILURE),
        (row(Status.DEPLOYED, closing=Closing.TEARDOWN), Closing.TEARDOWN),
        (row(Status.FAILED, builds_expire_at=OLD), Closing.TEARDOWN),
        (row(Status.FAILED, builds_expire_at=NOW + timedelta(hours=1)), None),
        (row(Status.DEPLOYED), Closing.DEACTIVATION),
        (row(Status.DEPLOYED, deployed_at=YOUNG), None),
    ],
)
def test_what_is_abandoned_or_expired_is_ended(found, closing):
    assert [how for _, how, _ in chores([found], lifetime_s=3600).to_end] == ([closing] if closing else [])


def test_a_pod_is_an_orphan_without_a_submission_or_from_an_earlier_attempt():
    assert chores([], [pod()]).orphans
    assert chores([row(Status.DEPLOYED)], [pod(attempt=1)]).orphans
    assert chores([row(Status.DEPLOYED)], [pod()]).describe() == []


def test_the_uploads_of_a_build_under_way_are_left():
    builds = [BuildRow(uri=state.value, state=state, updated_at=OLD) for state in BuildState]
    found = chores(builds=builds, uploads=[("building", OLD), ("complete", OLD)])
    assert (found.to_abort, found.to_empty) == (["complete"], ["deleting", "deleted"])


STATES = st.builds(
    row, st.sampled_from(list(Status)), closing=st.sampled_from([None, *Closing]), builds_expire_at=st.just(OLD)
)


@given(STATES, st.integers(0, 3))
def test_nothing_young_is_touched(found, attempt):
    found.updated_at = YOUNG
    build = BuildRow(uri="b", state=BuildState.DELETING, updated_at=YOUNG)
    assert chores([found], [pod(attempt, YOUNG)], [build], [("u", YOUNG)], lifetime_s=1).describe() == []


@given(STATES)
def test_a_submission_whose_run_is_alive_is_not_taken_from_it(found):
    assert chores([found], [pod()], live={1}, lifetime_s=1).to_end == []
