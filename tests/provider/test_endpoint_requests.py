"""Promotions, rollbacks, deletions and teardowns of several submissions, in any order and overlap.

Another run may get in between any task's read of a Service and its write, and any write may fail.
"""

import copy
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import TaskDeferred
from airflow.sdk.execution_time import task_runner
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from slipway.cluster.api import ClusterError
from slipway.cluster.labels import ATTEMPT, SUBMISSION
from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger.runs import run_queries
from slipway.ledger.serving import endpoint_queries
from slipway.provider import routing
from slipway.provider.hooks import PlatformHook
from slipway.provider.operators.endpoint import UpdateEndpointOperator
from slipway.provider.run import TaskFailedError
from tests.support.scheduler import AirflowRun, Subject, stand_in

WHICH = st.integers(0, 2)


def merged(found, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    both = (found or {}) | {key: merged((found or {}).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


class OneService:
    """The API server's rules for one object: a create, patch or delete from a stale read is refused."""

    def __init__(self):
        self.service, self.before_write = None, []

    def may(self, *_):
        return True

    def get(self, *_):
        return copy.deepcopy(self.service)

    def create(self, _, manifest):
        self._write(None, merged(manifest, {"metadata": {"uid": uuid.uuid4().hex, "namespace": "slipway"}}))

    def patch(self, _, found, changes):
        self._write(found, merged(found, changes))

    def delete(self, _, found):
        self._interrupt()
        if self.service and self.service["metadata"]["uid"] == found["metadata"]["uid"]:
            self.service = None

    def _interrupt(self):
        if self.before_write:
            self.before_write.pop()()

    def _write(self, found, new):
        self._interrupt()
        if found != self.service:
            raise ClusterError(409 if self.service else 404, "It has changed.")
        self.service = merged(new, {"metadata": {"resourceVersion": uuid.uuid4().hex}})


class EndpointRun(AirflowRun):
    def __init__(self, **conf):
        self.request, self.run_id, self.dag_id = conf["action"], uuid.uuid4().hex, ENDPOINT_DAG
        self.dag_run = SimpleNamespace(conf=conf, run_after=datetime.now(UTC), triggering_user_name=None)
        self.clear()

    def _end(self):
        operator, context = UpdateEndpointOperator(task_id="update_endpoint"), self.context("update_endpoint")
        context["ti"].try_number = uuid.uuid4().int % 10**6
        try:
            try:
                operator.execute(context)
            except TaskDeferred as deferred:
                while not deferred.trigger.is_due():
                    yield
                operator.execute_complete(context, None, **deferred.kwargs)
            self.state = "success"
        except TaskFailedError as error:
            if "Unexpected" in error.failure.message:
                raise
            self.state = "failed"


class Fleet(RuleBasedStateMachine):
    current = None

    def __init__(self):
        super().__init__()
        Fleet.current, self.cluster, self.name = self, OneService(), f"e{uuid.uuid4().hex[:8]}"
        self.subjects, self.runs, self.forced, self.busy = [Subject() for _ in range(3)], [], set(), []
        # Two are deployed, and one of those is promoted. The third will promote itself.
        for subject, conf in zip(self.subjects, ({"endpoint": self.name}, {}), strict=False):
            self.runs.append(AirflowRun(subject, "deploy", **conf))
        self.finish()

    @property
    def running(self):
        return [run for run in self.runs if run.state == "running" and run not in self.busy]

    def advance(self, run, tasks):
        self.busy.append(run)
        for _ in range(tasks):
            run.step()
        self.busy.remove(run)

    def finish(self):
        while self.running:
            for run in self.running[::-1]:  # The newest first, which is the worst order.
                self.advance(run, 12)

    def triggered(self, message):
        [subject] = [each for each in self.subjects if each.id == message.conf["submission_id"]]
        self.runs.append(run := AirflowRun(subject, "deploy", **message.conf))
        run.run_id, run.dag_run.run_after = message.run_id, message.run_after

    @rule(which=WHICH)
    def promote(self, which):
        self.runs.append(EndpointRun(action="promote", endpoint=self.name, submission_id=self.subjects[which].id))

    @rule(action=st.sampled_from(["rollback", "rollback", "rollback", "delete"]))
    def roll_back_or_delete(self, action):
        self.runs.append(EndpointRun(action=action, endpoint=self.name))

    @rule(which=WHICH)
    def deploy(self, which):
        self.runs.append(AirflowRun(self.subjects[which], "deploy", **({} if which == 1 else {"endpoint": self.name})))

    @rule(which=WHICH, request=st.sampled_from(["teardown", "deactivate"]), force=st.sampled_from([False] * 5 + [True]))
    def end(self, which, request, force):
        self.forced |= {self.subjects[which].id} if force else set()
        self.runs.append(AirflowRun(self.subjects[which], request, force=force))

    @precondition(lambda self: self.running)
    @rule(
        pick=st.integers(0, 9), tasks=st.sampled_from([1, 2, 12]), meanwhile=st.sampled_from([None, "others", "outage"])
    )
    def schedule(self, pick, tasks, meanwhile):
        def others():
            for run in self.running:
                self.advance(run, 12)

        def outage():
            raise ClusterError(None, "The API server is down.")

        self.cluster.before_write = {None: [], "others": [others], "outage": [outage]}[meanwhile]
        self.advance(self.running[pick % len(self.running)], tasks)
        self.cluster.before_write = []

    @rule()
    def all_runs_finish(self):
        self.finish()

    @rule(pick=st.integers(0, 99))
    def clear(self, pick):
        if (run := self.runs[pick % len(self.runs)]).state != "running":
            run.clear()

    @invariant()
    def callers_reach_a_service_that_passed_the_gate_unless_it_was_forced_to_end(self):
        if (
            self.cluster.service
            and (selector := self.cluster.service["spec"]["selector"])[SUBMISSION] not in self.forced
        ):
            [subject] = [each for each in self.subjects if each.id == selector[SUBMISSION]]
            assert subject.services == {int(selector[ATTEMPT])}

    def teardown(self):
        self.finish()
        row, hook = endpoint_queries.endpoint_row(Subject.ledger, self.name), PlatformHook()
        if routing.has_drifted(hook, row):
            # Only a run that is red, or has since been cleared, may have left this to the sweeper.
            assert row.applied_generation < row.generation
            routing.apply_endpoint(hook, self.name)
        assert (self.cluster.service and self.cluster.service["spec"]["selector"][SUBMISSION]) == row.submission_id
        self.callers_reach_a_service_that_passed_the_gate_unless_it_was_forced_to_end()
        asked = {f"{run.dag_id}/{run.run_id}": run.dag_run.run_after for run in self.runs}
        with suppress(AttributeError):  # A deleted one shows no history.
            times = [asked[change.by] for change in endpoint_queries.endpoint_detail(Subject.ledger, self.name).history]
            assert times == sorted(times, reverse=True)
        for run in self.runs:
            if isinstance(run, EndpointRun):
                own_failure = run_queries.run_row(Subject.ledger, run.run_id).failure
                assert (own_failure is None) == (run.state == "success")


@pytest.fixture
def fleet(ledger, monkeypatch):
    stand_in(ledger, monkeypatch)
    monkeypatch.setattr(PlatformHook, "ledger", ledger)
    monkeypatch.setattr(PlatformHook, "cluster", property(lambda _: Fleet.current.cluster))
    comms = SimpleNamespace(send=lambda message: Fleet.current.triggered(message))
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
    return Fleet


def test_requests_that_race_converge_lose_no_caller_and_leave_the_cluster_as_the_ledger_says(fleet):
    run_state_machine_as_test(fleet, settings=hypothesis_settings(max_examples=15, stateful_step_count=20))


def test_a_teardown_first_finishes_a_promotion_that_died_before_it_reached_the_cluster(fleet):
    machine = fleet()
    machine.promote(1)
    machine.schedule(0, 1, "outage")
    assert machine.cluster.service["spec"]["selector"][SUBMISSION] == machine.subjects[0].id
    machine.end(0, "teardown", force=False)
    machine.finish()
    assert (machine.subjects[0].status, machine.cluster.service["spec"]["selector"][SUBMISSION]) == (
        "torndown",
        machine.subjects[1].id,
    )


@pytest.mark.parametrize("then_torn_down", [False, True])
def test_a_rollback_redeploys_its_submission_unless_a_later_teardown_overtakes_it(fleet, then_torn_down):
    machine = fleet()
    for request in (lambda: machine.promote(1), lambda: machine.end(0, "deactivate", force=False)):
        request()
        machine.finish()
    machine.roll_back_or_delete("rollback")
    rollback = machine.runs[-1]
    if then_torn_down:
        machine.end(0, "teardown", force=False)
    machine.teardown()
    expected = ("failed", "torndown", 1) if then_torn_down else ("success", "deployed", 0)
    serving = [each.id for each in machine.subjects].index(machine.cluster.service["spec"]["selector"][SUBMISSION])
    assert (rollback.state, machine.subjects[0].status, serving) == expected
