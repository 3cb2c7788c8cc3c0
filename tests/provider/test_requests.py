"""Requests for one submission, in any order and overlap. Hypothesis plays the scheduler."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from slipway.core.dags import DEPLOY_DAG, SWEEP_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports, sweep_queries
from slipway.ledger.submissions import cleanup
from slipway.provider.sweeper.rules import Inventory, decide
from slipway.settings import Settings
from tests.support.ledger import SETTINGS, new_run
from tests.support.scheduler import AirflowRun, Subject, stand_in

ENDS = {"deploy": {"deployed"}, "deactivate": {"inactive", "torndown", None}, "teardown": {"torndown", None}}


class World(RuleBasedStateMachine, Subject):
    def __init__(self):
        RuleBasedStateMachine.__init__(self)
        Subject.__init__(self)
        self.runs = []
        self.objects.clear()

    @property
    def running(self):
        return [run for run in self.runs if run.state == "running"]

    @rule(request=st.sampled_from(["deploy", "deploy", "deactivate", "teardown"]))
    def request(self, request):
        """The first deploy is the submit, and the others are redeploys."""
        self.runs.append(AirflowRun(self, request))

    @precondition(lambda self: self.running)
    @rule(data=st.data(), tasks=st.sampled_from([1, 1, 2, 3, 12]))
    def schedule(self, data, tasks):
        run = self.running[data.draw(st.integers(0, len(self.running) - 1))]
        for _ in range(tasks):
            run.step()

    @precondition(lambda self: len(self.running) < len(self.runs))
    @rule(data=st.data())
    def clear(self, data):
        ended = [run for run in self.runs if run.state != "running"]
        ended[data.draw(st.integers(0, len(ended) - 1))].clear()

    @precondition(lambda self: any(run.request != "deploy" for run in self.running))
    @rule()
    def a_teardown_run_dies_after_its_first_task(self):
        (run := next(run for run in self.running if run.request != "deploy")).step()
        run.state = "dead" if run.state == "running" else run.state

    @rule()
    def sweep(self):
        snapshot = sweep_queries.take_snapshot(self.ledger, self.objects)
        alive = {
            owner.id
            for row, owner in snapshot.open
            if row.id != self.id or owner.run_id in [run.run_id for run in self.running]
        }
        plan = decide(
            Inventory(datetime.now(UTC) + timedelta(seconds=1), [], set(), []),
            snapshot,
            alive,
            [],
            Settings(sweep_min_age_s=0),
        )
        for row, closing, _ in plan.to_end:
            cause = SlipwayError(Code.CANCELLED, "Swept.", "Retry.")
            ticket = sweep_queries.take_over_if_unchanged(
                self.ledger, new_run(self.ledger, SWEEP_DAG), row, closing, cause
            )
            self.delete_service(ticket)
            self.objects.difference_update(uris := cleanup.release(self.ledger, ticket, SETTINGS))
            cleanup.finish(self.ledger, ticket, uris)
        for uri in plan.to_empty:
            self.objects.discard(uri)
            sweep_queries.mark_deleted(self.ledger, uri)

    def teardown(self):
        while self.running:
            self.running[-1].step()  # The newest first, which is the worst order.
        self.sweep()
        if not self.runs:
            return
        assert self.status in ENDS[self.runs[-1].request]
        report = reports.submission_report(self.ledger, self.id)
        assert len(self.services) == (self.status == "deployed")
        assert self.objects == {build.uri for build in (report.builds if report else ())}
        deployers = [change.by for change in report.history if change.status == "deployed"] if report else []
        for run in self.runs:
            if run.state == "failed":
                assert reports.run_report(self.ledger, run.run_id).failure
            elif run.state == "success" and run.request == "deploy":
                assert f"{DEPLOY_DAG}/{run.run_id}" in deployers
            elif run.state == "success":
                assert run.saw_it_ended


@pytest.fixture
def world(ledger, monkeypatch):
    stand_in(ledger, monkeypatch)
    return World


def test_the_last_request_wins_every_runs_colour_is_true_and_nothing_leaks(world):
    run_state_machine_as_test(world, settings=hypothesis_settings(max_examples=30, stateful_step_count=20))


@pytest.mark.parametrize("head_start", range(6))
@pytest.mark.parametrize("order", [("deploy", "teardown"), ("teardown", "deploy")], ids="-".join)
def test_of_two_requests_back_to_back_the_first_either_finishes_or_says_that_it_was_overtaken(world, order, head_start):
    machine = world()
    for request in ("deploy", "deactivate"):
        machine.request(request)
        machine.teardown()
    first, second = (AirflowRun(machine, request) for request in order)
    machine.runs += [first, second]
    for _ in range(head_start):
        first.step()
    machine.teardown()
    assert second.state == "success"
    if first.state == "failed":
        failure = reports.run_report(machine.ledger, first.run_id).failure
        assert (failure.code, second.run_id in failure.message) == (Code.CANCELLED, True)
    assert first.state == "failed" or head_start >= 5
