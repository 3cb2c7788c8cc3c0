"""Promotions, rollbacks, scalings and teardowns of several submissions, in any order and overlap.

Another run may get in between any task's read and its write. Any write may fail, or be made and lose its answer.
"""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sqlalchemy import select

from slipway.cluster.api import ClusterError, Resource
from slipway.cluster.labels import ATTEMPT, SUBMISSION, label
from slipway.core.dags import ENDPOINT_DAG, SCALE_DAG
from slipway.ledger import reports
from slipway.ledger.serving import endpoint_queries
from slipway.ledger.serving.routing_queries import read_table
from slipway.ledger.tables import PodRow
from tests.support.scheduler import SETTINGS, World

NAMES = ("one", "two", "three")
WHICH = st.sampled_from(NAMES)
TROUBLES = st.sampled_from([None, "others", "outage", "lost answer"])


def outage():
    raise ClusterError(None, "The API server did not answer.")


class Fleet(RuleBasedStateMachine):
    """Two submissions are deployed, and the first is promoted. The third will promote itself."""

    def __init__(self):
        super().__init__()
        self.world, self.may_be_down = World(), set()
        self.cluster = self.world.cluster
        for name in NAMES[:2]:
            self.deploy(name).advance()

    @property
    def selected(self):
        """The weights by which the gateway would route."""
        return route.weights if (route := read_table(self.world.ledger).endpoints.get("chat")) else {}

    def deploy(self, name):
        return self.world.deploy(name, **({} if name == "two" else {"endpoint": "chat"}))

    def amid(self, trouble, work):
        def others():
            for run in self.world.running:
                run.advance()

        self.cluster.before_write = {"others": [others], "outage": [outage] * 99}.get(trouble, [])
        self.cluster.after_write = [outage] if trouble == "lost answer" else []
        work()
        self.cluster.before_write, self.cluster.after_write = [], []

    @rule(name=WHICH)
    def submit(self, name):
        self.deploy(name)

    @rule(name=WHICH)
    def promote(self, name):
        self.world.trigger(ENDPOINT_DAG, endpoint="chat", submission_id=name)

    @rule(weights=st.dictionaries(WHICH, st.integers(1, 9), min_size=2))
    def split(self, weights):
        self.world.trigger(ENDPOINT_DAG, endpoint="chat", action="split", weights=weights)

    @rule(action=st.sampled_from(["rollback", "rollback", "rollback", "delete"]))
    def roll_back_or_delete(self, action):
        self.world.trigger(ENDPOINT_DAG, endpoint="chat", action=action)

    @rule(name=WHICH, replicas=st.integers(1, 4), trouble=TROUBLES)
    def scale(self, name, replicas, trouble):
        self.amid(trouble, self.world.trigger(SCALE_DAG, submission_id=name, min_replicas=replicas).advance)

    @rule(name=WHICH, keep_builds=st.booleans(), force=st.sampled_from([False] * 5 + [True]))
    def end(self, name, keep_builds, force):
        self.may_be_down |= {name} if force else set()
        self.world.end(name, keep_builds=keep_builds, force=force)

    @precondition(lambda self: self.world.running)
    @rule(pick=st.integers(0, 9), tasks=st.sampled_from([1, 2, 7, 20]), trouble=TROUBLES)
    def schedule(self, pick, tasks, trouble):
        self.amid(trouble, lambda: self.world.running[pick % len(self.world.running)].advance(tasks))

    @rule(trouble=TROUBLES)
    def sweep(self, trouble):
        self.amid(trouble, self.world.sweep)

    @rule(name=WHICH, what=st.sampled_from(["service", "replicas", "endpoint"]))
    def someone_edits_the_cluster(self, name, what):
        services = self.cluster.objects[Resource.INFERENCE_SERVICE]
        if what == "endpoint":
            self.cluster.objects[Resource.SERVICE].clear()
        elif what == "service":
            self.may_be_down.add(name)
            services.pop(name, None)
        elif name in services:
            services[name]["spec"]["predictor"] |= {"minReplicas": 7, "maxReplicas": 7}

    @rule(pick=st.integers(0, 99))
    def clear(self, pick):
        if (run := self.world.runs[pick % len(self.world.runs)]).state != "running":
            run.clear()

    @invariant()
    def callers_reach_a_service_that_passed_the_gate_unless_someone_took_it_down(self):
        for name in self.selected.keys() - self.may_be_down:
            assert self.world.attempts_in_cluster(name) == {read_table(self.world.ledger).backends[name].attempt}

    def teardown(self):
        (world := self.world).finish()
        assert world.sweep().state == "success"
        self.check_services()
        self.check_endpoint()
        self.check_usage()
        for run in world.runs:
            assert (reports.run_report(world.ledger, run.run_id).tries[-1].failure is None) == (run.state == "success")

    def check_services(self):
        rows = [row for name in NAMES if (row := self.world.row(name))]
        assert [row.id for row in rows if row.closing or row.status == "pending"] == []
        running = {
            label(each, SUBMISSION): (int(label(each, ATTEMPT)), each["spec"]["predictor"]["maxReplicas"])
            for each in self.cluster.find(Resource.INFERENCE_SERVICE, {})
        }
        deployed = [row for row in rows if row.status == "deployed"]
        assert running == {row.id: (row.attempt, row.replicas.max) for row in deployed}
        assert running == {row.id: (row.attempt, row.reserved_gpus) for row in deployed}
        assert sum(replicas for _, replicas in running.values()) <= SETTINGS.max_gpus

    def check_endpoint(self):
        endpoint = endpoint_queries.endpoint_detail(self.world.ledger, "chat")
        assert bool(self.cluster.get(Resource.SERVICE, "chat-endpoint")) == bool(endpoint)
        self.callers_reach_a_service_that_passed_the_gate_unless_someone_took_it_down()
        asked = {f"{run.dag_id}/{run.run_id}": run.dag_run.run_after for run in self.world.runs}
        times = [asked[change.by] for change in endpoint.history] if endpoint else []
        assert times == sorted(times, reverse=True)

    def check_usage(self):
        """Pods come and go after their service has changed, so it takes the next sweep to see them all."""
        self.cluster.run_controller()
        assert self.world.sweep().results["sweep"] == []
        with self.world.ledger.reading() as db:
            counted = set(db.scalars(select(PodRow.uid).filter_by(ended_at=None)))
        assert counted == {pod["metadata"]["uid"] for pod in self.cluster.find(Resource.POD, {})}
        assert all(row.is_serving for name in NAMES if (row := self.world.row(name)) and row.should_serve)


@pytest.fixture
def fleet(world):
    return Fleet()


@pytest.mark.extended
def test_after_any_races_and_failed_writes_a_sweep_makes_cluster_ledger_quotas_and_usage_agree(world):
    run_state_machine_as_test(Fleet, settings=settings(max_examples=15, stateful_step_count=20))


def test_a_scale_that_failed_is_repaired_by_the_sweeper_and_its_run_stays_red(fleet):
    fleet.scale("one", 3, "outage")
    run = fleet.world.runs[-1]
    assert fleet.world.sweep().results["sweep"] == ["scale inferenceservices/one to 3"]
    assert fleet.cluster.get(Resource.INFERENCE_SERVICE, "one")["spec"]["predictor"]["minReplicas"] == 3
    assert (run.state, reports.run_report(fleet.world.ledger, run.run_id).failure.code) == (
        "failed",
        "cluster_not_ready",
    )


def test_a_write_whose_answer_was_lost_is_seen_to_have_been_made(fleet):
    fleet.scale("one", 3, "lost answer")
    assert fleet.world.runs[-1].state == "success"


def test_a_service_that_vanished_comes_back_with_its_replicas(fleet):
    fleet.scale("one", 2, None)
    fleet.someone_edits_the_cluster("one", "service")
    fleet.cluster.run_controller()
    assert fleet.world.sweep().results["sweep"] == ["create inferenceservices/one"]
    assert fleet.cluster.get(Resource.INFERENCE_SERVICE, "one")["spec"]["predictor"]["minReplicas"] == 2


def test_a_service_of_someone_elses_with_the_wanted_name_is_left_alone(fleet):
    theirs = {"kind": "InferenceService", "metadata": {"name": "three", "labels": {}}}
    fleet.cluster.create(Resource.INFERENCE_SERVICE, theirs | {"spec": {"predictor": {"minReplicas": 0}}})
    fleet.deploy("three").advance()
    fleet.world.sweep()
    assert "Slipway did not make it" in fleet.world.row("three").failure.message
    assert fleet.cluster.get(Resource.INFERENCE_SERVICE, "three")["metadata"]["labels"] == {}


def test_a_promotion_needs_no_write_to_the_cluster_for_its_callers_to_move(fleet):
    fleet.promote("two")
    fleet.schedule(0, 20, "outage")
    fleet.world.end("one").advance()
    assert (fleet.selected, fleet.world.status("one")) == ({"two": 100}, "torndown")


@pytest.mark.parametrize("then_torn_down", [False, True])
def test_a_rollback_redeploys_its_submission_unless_a_later_teardown_overtakes_it(fleet, then_torn_down):
    fleet.promote("two")
    fleet.world.finish()
    fleet.world.end("one", keep_builds=True).advance()
    rollback = fleet.world.trigger(ENDPOINT_DAG, endpoint="chat", action="rollback")
    if then_torn_down:
        fleet.world.end("one")
    fleet.teardown()
    expected = ("failed", "torndown", "two") if then_torn_down else ("success", "deployed", "one")
    assert (rollback.state, fleet.world.status("one"), *fleet.selected) == expected
