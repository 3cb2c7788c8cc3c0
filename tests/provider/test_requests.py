"""Requests for one submission, in any order and overlap. Hypothesis chooses which run goes next."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from slipway.core.errors import Code
from slipway.ledger import reports
from tests.support.scheduler import World

ENDS = {"deploy": {"deployed"}, "deactivate": {"inactive", "torndown", None}, "teardown": {"torndown", None}}


def send(world, request):
    """The first deploy is the submit, and the others are redeploys."""
    return world.deploy("chat") if request == "deploy" else world.end("chat", keep_builds=request == "deactivate")


class Requests(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.last = World(), None

    @rule(request=st.sampled_from(["deploy", "deploy", "deactivate", "teardown"]))
    def request(self, request):
        self.last = request
        send(self.world, request)

    @precondition(lambda self: self.world.running)
    @rule(pick=st.integers(0, 9), tasks=st.sampled_from([1, 1, 2, 3, 7, 20]))
    def schedule(self, pick, tasks):
        self.world.running[pick % len(self.world.running)].advance(tasks)

    @precondition(lambda self: len(self.world.running) < len(self.world.runs))
    @rule(pick=st.integers(0, 9))
    def clear(self, pick):
        ended = [run for run in self.world.runs if run.state != "running"]
        ended[pick % len(ended)].clear()

    @precondition(lambda self: any(run.dag_id == TEARDOWN_DAG for run in self.world.running))
    @rule()
    def a_teardown_run_dies_after_its_next_task(self):
        (run := next(run for run in self.world.running if run.dag_id == TEARDOWN_DAG)).advance(1)
        run.state = "dead" if run.state == "running" else run.state

    @rule()
    def sweep(self):
        assert self.world.sweep().state == "success"

    def teardown(self):
        (world := self.world).finish()
        self.sweep()
        if not self.last:
            return
        assert world.status("chat") in ENDS[self.last]
        assert len(world.attempts_in_cluster("chat")) == (world.status("chat") == "deployed")
        report = reports.submission_report(world.ledger, "chat")
        kept = {*(build.uri for build in report.builds), *world.row("chat").spec_uris} if report else set()
        assert world.objects == kept
        deployers = [change.by for change in report.history if change.status == "deployed"] if report else []
        for run in [run for run in world.runs if run.state != "dead"]:
            own = reports.run_report(world.ledger, run.run_id)
            assert (own.tries[-1].failure is None) == (run.state == "success")
            if run.state == "failed":
                assert own.failure
            elif run.dag_id == DEPLOY_DAG:
                assert f"{DEPLOY_DAG}/{run.run_id}" in deployers
            else:
                assert run.states["record_teardown"] == "success"


@pytest.mark.extended
def test_the_last_request_wins_every_runs_colour_is_true_and_nothing_leaks(world):
    run_state_machine_as_test(Requests, settings=settings(max_examples=20, stateful_step_count=20))


@pytest.mark.parametrize("order", [("deploy", "teardown"), ("teardown", "deploy")], ids="-".join)
@pytest.mark.extended
def test_of_two_requests_back_to_back_the_first_either_finishes_or_says_that_it_was_overtaken(world, order):
    colours = []
    while "success" not in colours:
        world = World()
        for request in ("deploy", "deactivate"):
            send(world, request).advance()
        first, second = (send(world, request) for request in order)
        first.advance(head_start := len(colours))
        world.finish()
        assert (second.state, world.status("chat") in ENDS[order[1]]) == ("success", True), head_start
        if first.state == "failed":
            failure = reports.run_report(world.ledger, first.run_id).failure
            named = f"portal's request of {second.dag_run.run_after:%Y-%m-%d %H:%M:%S} UTC"
            assert (failure.code, named in failure.message) == (Code.CANCELLED, True), head_start
        colours.append(first.state)
    assert len(colours) > 4
