"""Submissions that attach to shared services and leave them, while those sleep and wake, in any order."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sqlalchemy import extract, func, select

from slipway.cluster.api import Resource
from slipway.cluster.labels import STOP_ANNOTATION, is_stopped
from slipway.core.dags import SCALE_DAG
from slipway.ledger import reports
from slipway.ledger.accounts import billing
from slipway.ledger.serving.fleet_queries import running_services
from slipway.ledger.serving.routing_queries import read_table
from slipway.ledger.tables import PodRow
from slipway.serving.sleep import ServiceState, next_moves
from slipway.settings import Settings
from tests.support import scheduler
from tests.support.scheduler import World

NAMES = ("a1", "a2", "a3", "b1")
WHICH = st.sampled_from(NAMES)
SETTINGS = scheduler.SETTINGS.model_copy(update={"shared_room": 2, "max_gpus_per_developer": 4})


@pytest.fixture(autouse=True)
def small_services(world, monkeypatch):
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS)


def share(world, name, **conf):
    return world.deploy(name, model_repo=f"acme/{name[0]}", placement="shared", **conf)


def services(world):
    return world.cluster.objects[Resource.INFERENCE_SERVICE]


class Sharing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.submit("a1").advance()

    def submit(self, name):
        return share(self.world, name, min_replicas=int(name == "a3"))

    @property
    def rows(self):
        return [row for name in NAMES if (row := self.world.row(name))]

    @rule(name=WHICH, tasks=st.sampled_from([0, 2, 7, 20]), latency_s=st.sampled_from([1, 1, 1, 99]))
    def attach(self, name, tasks, latency_s):
        self.world.latency_s = latency_s
        self.submit(name).advance(tasks)

    @rule(name=WHICH, keep_builds=st.booleans(), tasks=st.sampled_from([0, 1, 20]))
    def leave(self, name, keep_builds, tasks):
        self.world.end(name, keep_builds=keep_builds).advance(tasks)

    @rule(name=WHICH, replicas=st.integers(0, 2))
    def scale(self, name, replicas):
        self.world.trigger(SCALE_DAG, submission_id=name, min_replicas=replicas).advance()

    @precondition(lambda self: self.world.running)
    @rule(pick=st.integers(0, 9), tasks=st.sampled_from([1, 2, 7, 20]))
    def schedule(self, pick, tasks):
        self.world.running[pick % len(self.world.running)].advance(tasks)

    @rule()
    def sweep(self):
        assert self.world.sweep().state == "success"

    @rule(idle_s=st.sampled_from([0, 9999]), is_wanted=st.booleans())
    def the_gateway_looks(self, idle_s, is_wanted):
        found = services(self.world)
        service_states = [
            ServiceState(name, tenancy, stopped := is_stopped(found[name]), not stopped, False, idle_s, is_wanted)
            for name, tenancy in read_table(self.world.ledger).tenancies.items()
            if name in found
        ]
        sleep, wake = next_moves(service_states, SETTINGS, room_is_coming=False)
        for name in (*sleep, *wake):
            changes = {"metadata": {"annotations": {STOP_ANNOTATION: "true" if name in sleep else None}}}
            self.world.cluster.patch(Resource.INFERENCE_SERVICE, found[name], changes)

    @invariant()
    def no_service_ends_before_its_last_submission_or_takes_more_than_its_room(self):
        assert {row.service_name for row in self.rows if row.should_serve} <= services(self.world).keys()
        attached = [row.service_name for row in self.rows if row.attached]
        assert all(attached.count(name) <= 2 for name in attached)

    def teardown(self):
        world = self.world
        for _ in range(20):
            self.the_gateway_looks(0, False)
            for run in world.running:
                run.advance()
        world.finish()
        self.sweep()
        deployed = [row for row in self.rows if row.status == "deployed"]
        assert services(world).keys() == {row.service_name for row in deployed}
        assert all(row.failure.code in ("too_slow", "cancelled", "quota_exceeded") for row in self.rows if row.failure)
        for row in self.rows:
            world.end(row.id).advance()
        world.finish()
        assert (services(world), world.objects, world.cluster.find(Resource.POD, {})) == ({}, set(), [])
        self.check_that_the_bills_add_up()

    def check_that_the_bills_add_up(self):
        held = func.sum(PodRow.gpus * extract("epoch", PodRow.ended_at - PodRow.started_at))
        paid = sum(reports.submission_report(self.world.ledger, row.id).gpu_seconds.serve for row in self.rows)
        with self.world.ledger.reading() as db:
            charges = billing.daily_totals(billing.recent_charges(db, SETTINGS))
            held = float(db.scalar(select(held).where(PodRow.ended_at > PodRow.started_at)) or 0)
        assert sum(seconds for seconds, _ in charges.values()) == pytest.approx(held, abs=1e-3)
        assert paid == pytest.approx(held, abs=0.2)


@pytest.mark.extended
def test_nothing_leaks_and_a_service_lives_exactly_as_long_as_its_submissions(world):
    run_state_machine_as_test(Sharing, settings=settings(max_examples=12, stateful_step_count=15))


def test_a_service_takes_what_fits_up_to_its_room_and_counts_once_in_a_quota(world):
    for name, conf in {"a1": {}, "a2": {"max_input_tokens": 2000}, "a3": {}, "a4": {}, "a5": {}, "b1": {}}.items():
        share(world, name, **conf).advance()
    fleet = running_services(world.ledger)
    assert sorted([each.submission_id for each in service.members] for service in fleet) == [
        ["a1", "a3"],
        ["a2", "a4"],
        ["a5"],
        ["b1"],
    ]
    share(world, "c1").advance()
    share(world, "b2").advance()
    assert (world.row("c1").failure.code, world.status("b2")) == ("quota_exceeded", "deployed")
    report = reports.submission_report(world.ledger, "a3")
    assert (report.service.shared, report.service.name) == (True, world.row("a1").service_name)
    assert report.service.url.endswith("/submissions/a3")
    (taken := world.deploy(report.service.name)).advance()
    assert reports.run_report(world.ledger, taken.run_id).failure.code == "duplicate_submission"


def test_a_failure_takes_away_only_its_own(world):
    share(world, "a1").advance()
    before, world.latency_s = (dict(services(world)), set(world.objects)), 99
    share(world, "a2").advance()
    report = reports.submission_report(world.ledger, "a2")
    assert (report.status, report.failure.code, report.service, report.health) == ("torndown", "too_slow", None, None)
    assert (services(world), world.objects, world.row("a1").is_serving) == (*before, True)
