"""Suites in the real DAGs, with a real gateway in front of stub replicas."""

import asyncio
import threading
from datetime import timedelta

import pytest
import tenacity
from sqlalchemy import update

from slipway.arenas.arena import Rules
from slipway.core.dags import ENDPOINT_DAG, EVAL_DAG, JUDGE_DAG
from slipway.core.errors import SlipwayError
from slipway.evaluation.suites import runner
from slipway.evaluation.suites.reader import read_suite
from slipway.ledger import reports
from slipway.ledger.accounts import transfers
from slipway.ledger.arenas import arenas
from slipway.ledger.evals import suites
from slipway.ledger.serving import canaries, canary_queries, endpoint_queries
from slipway.ledger.tables import SuiteVersionRow, now
from slipway.provider import evals
from slipway.provider.hooks import PlatformHook
from slipway.serving.canary import CanaryStep
from slipway.settings import Settings
from tests.support.arenas import win
from tests.support.evals import Pupils, sums
from tests.support.gateway import Door
from tests.support.ledger import PORTAL, SETTINGS, change_endpoint
from tests.support.refusals import refused_with
from tests.support.scheduler import SETTINGS as WORLD_SETTINGS
from tests.support.serving import eventually, serving


class School:
    """`old` is behind the endpoint `chat`, which requires the suite `sums`. It knows 18 of its 20 cases."""

    def __init__(self, world, door, pupils, url):
        self.world, self.door, self.pupils, self.url = world, door, pupils, url

    def add(self, name="sums", count=20, user=PORTAL, judge=None):
        return evals.add_suite(PlatformHook(), name, read_suite(sums(count), "", judge), user, None)

    def start(self, name, knows, **conf):
        self.pupils.knows[name] = knows
        return self.world.deploy(name, temperature=0, **conf)

    def deploy(self, name, knows, **conf):
        (run := self.start(name, knows, **conf)).advance(40)
        if self.world.status(name) == "deployed":
            self.door.replica(name, self.url)
        return run

    def run(self, dag_id=ENDPOINT_DAG, user=PORTAL, **conf):
        """Its failure's code, if it has one."""
        run = self.world.trigger(dag_id, **({"endpoint": "chat"} if dag_id == ENDPOINT_DAG else {}) | conf)
        run.dag_run.triggering_user_name = user
        run.advance()
        return (failure := reports.run_report(self.world.ledger, run.run_id).failure) and failure.code

    def report(self, name):
        return reports.submission_report(self.world.ledger, name)

    @property
    def endpoint(self):
        return endpoint_queries.endpoint_detail(self.world.ledger, "chat")


@pytest.fixture
def school(world, monkeypatch):
    pupils = Pupils()
    with Door(world.ledger) as door, serving(pupils) as url:
        settings = WORLD_SETTINGS.model_copy(update={"gateway_url": door.gateway().url})
        monkeypatch.setattr(Settings, "load", lambda: settings)
        world.cluster.url_of = lambda _: url
        (made := School(world, door, pupils, url)).add()
        made.deploy("old", 18, endpoint="chat", evals="sums")
        yield made


def test_without_a_suite_the_task_is_skipped(world):
    (run := world.deploy("plain", endpoint="chat")).advance()
    assert (run.state, run.states["evaluate"], world.status("plain")) == ("success", "skipped", "deployed")


def test_a_worse_submission_is_torn_down_even_if_it_names_no_suite_and_the_incumbent_is_asked_once(school):
    run = school.deploy("bad", 8, endpoint="chat")
    failure = (report := school.report("bad")).failure
    assert (run.state, report.status, failure.code, failure.stage) == ("failed", "torndown", "eval_worse", "evaluate")
    assert all(each in failure.message for each in ("40.0%", "90.0%", "10, beginning with 9, 10, 11"))
    assert ("+ 1" in report.model_dump_json(), school.world.attempts_in_cluster("bad")) == (False, set())

    school.deploy("good", 19, endpoint="chat")
    assert (school.endpoint.weights, school.report("good").evals[0].verdict) == ({"good": 100}, "no_worse")
    assert school.pupils.asked == {"old": 20, "bad": 20, "good": 20}


def test_every_way_onto_the_endpoint_is_held_to_its_suites(school):
    school.deploy("bad", 8, arena="ring")
    school.deploy("other", 8, arena="ring")
    ways = [{"submission_id": "bad"}, {"submission_id": "bad", "action": "canary"}]
    for way in (*ways, {"action": "split", "weights": {"old": 99, "bad": 1}}):
        assert school.run(**way) == "eval_worse"
    school.deploy("slow", 8, endpoint="chat", rollout="canary")
    assert school.report("slow").failure.code == "eval_worse"

    arenas.set_rules(school.world.ledger, "ring", Rules(min_battles=5, endpoint="chat"), PORTAL, SETTINGS, retire=False)
    win(school.world.ledger, "ring", "bad", "other", 12)
    school.world.trigger(JUDGE_DAG).advance()
    [canary] = school.world.running
    canary.dag_run.triggering_user_name = None
    canary.advance()
    assert reports.run_report(school.world.ledger, canary.run_id).failure.code == "eval_worse"
    assert (school.endpoint.weights, len(school.endpoint.history), school.pupils.asked["bad"]) == ({"old": 100}, 1, 20)


def test_the_ledger_itself_lets_nothing_untested_or_worse_in(school):
    school.deploy("bad", 8)
    with refused_with(409):
        change_endpoint(school.world.ledger, "promote", "chat", "bad")
    assert school.run(EVAL_DAG, submission_id="bad", suite="sums", against="chat") == "eval_worse"
    with pytest.raises(SlipwayError, match="0 points behind"):
        change_endpoint(school.world.ledger, "promote", "chat", "bad")


def test_a_submission_is_not_promoted_over_an_incumbent_that_it_was_not_compared_with(school):
    run = school.start("fair", 18, endpoint="chat")
    while run.states.get("evaluate") != "success":
        run.advance(1)
    school.add(count=19)
    run.advance()
    assert ([each.code for each in school.report("fair").warnings], school.endpoint.weights) == (
        ["not_promoted"],
        {"old": 100},
    )


def test_a_suite_is_skipped_once_or_dropped_only_by_saying_so_and_a_rollback_needs_neither(school):
    school.deploy("bad", 8)
    assert school.run(submission_id="bad", skip_evals="sumz") == "invalid_submission"
    assert school.run(action="split", weights={"old": 90, "bad": 10}, skip_evals="sums") is None
    assert school.run(action="split", weights={"old": 95, "bad": 5}) is None  # It gains nothing.
    assert school.run(submission_id="bad") == "eval_worse"
    assert school.run(submission_id="bad", skip_evals=["sums"]) is None
    assert (school.run(submission_id="old"), school.run(action="rollback"), school.endpoint.weights) == (
        None,
        None,
        {"bad": 100},
    )
    assert school.run(action="drop_evals", evals="sums", user="eve") == "invalid_submission"
    assert (school.run(action="drop_evals", evals="sums"), school.endpoint.evals) == (None, ())
    recorded = [(each.action, each.evals) for each in reversed(school.endpoint.history) if each.evals]
    assert recorded == [("split", ("sums",)), ("promote", ("sums",)), ("drop_evals", ("sums",))]


def test_a_later_submission_cannot_loosen_the_endpoints_limits(school):
    assert school.run(action="require_evals", evals=[{"suite": "sums", "min_score": 0.9}]) is None
    school.deploy("lax", 17, endpoint="chat", evals=[{"suite": "sums", "min_score": 0.1, "max_drop": 1}])
    assert "under its min_score of 0.9" in school.report("lax").failure.message


def test_a_canary_that_has_won_is_promoted_with_its_own_suites_even_if_one_has_changed(school):
    school.add("more", 5)
    school.deploy("new", 19, evals="more")
    school.run(action="canary", submission_id="new")
    school.add(count=19)
    [(canary, _)] = canary_queries.running(school.world.ledger)
    canaries.take_step(school.world.ledger, canary, CanaryStep(state="promoted", reason="It passed."), SETTINGS)
    assert (school.endpoint.weights, [rule.suite for rule in school.endpoint.evals]) == ({"new": 100}, ["sums", "more"])


def test_an_outage_is_the_platforms_fault_and_a_retry_resumes(school, monkeypatch):
    monkeypatch.setattr(runner._Caller._post.retry, "wait", tenacity.wait_none())
    school.pupils.fault = lambda exchange, number: number == 12 and (exchange.hang_up(), True)
    run = school.deploy("new", 20, endpoint="chat")
    assert (school.report("new").failure.owner, 0 < school.pupils.asked["new"] < 20) == ("platform", True)
    school.pupils.fault = lambda *_: False
    run.clear()
    run.advance(40)
    assert (school.endpoint.weights, school.report("new").evals[0].score, school.pupils.asked["new"]) == (
        {"new": 100},
        1,
        20,
    )


def test_a_live_incumbent_is_asked_one_case_at_a_time_and_a_trigger_that_is_cancelled_stops(school):
    def hold(exchange, number):
        if exchange.headers["Slipway-Submission"] == "old" and number > 1:
            waiting.append(number)
            released.wait(20)

    async def cancel_while_it_waits(trigger):
        waking = asyncio.ensure_future(anext(trigger.run()))
        await asyncio.to_thread(eventually, lambda: waiting and school.pupils.asked["new"] == 200, 20, 0.02)
        waking.cancel()
        await asyncio.wait([waking])
        released.set()
        await asyncio.to_thread(trigger.executor.shutdown)

    waiting, released, school.pupils.fault = [], threading.Event(), hold
    school.add(count=200)
    run = school.start("new", 200, endpoint="chat")
    while not (run.deferred and run.deferred[0] == "evaluate"):
        run.advance(1)
    asyncio.run(cancel_while_it_waits(run.deferred[1].trigger))
    assert waiting == [2]


def test_nobody_uses_replaces_or_removes_anothers_suite_or_model(school):
    school.add("eves", user="eve")
    with refused_with(403):
        school.add(user="eve")
    with refused_with(403):
        school.add("judged", user="eve", judge="old")
    with refused_with(403):
        suites.remove(school.world.ledger, "sums", "eve", SETTINGS)
    assert school.run(EVAL_DAG, user="eve", submission_id="old", suite="eves") == "invalid_submission"
    assert school.run(action="require_evals", evals="eves") == "invalid_submission"
    for named in ("eves", "missing"):
        (run := school.start(named, 20, evals=named)).advance()
        assert reports.run_report(school.world.ledger, run.run_id).failure.stage == "admit"
    admins = SETTINGS.model_copy(update={"admins": ("root",)})
    assert transfers.transfer(school.world.ledger, "eve", PORTAL, "root", admins).suites == ("eves",)
    assert school.run(action="require_evals", evals="eves") is None


def test_a_removed_suite_an_unnamed_one_and_a_broken_upload_leave_nothing_but_scores(school):
    def stored():
        return sum("/suites/" in uri for uri in school.world.objects), school.door.count("slipway_suite_replies")

    ledger = school.world.ledger
    assert school.run(EVAL_DAG, submission_id="old", suite=(unnamed := school.add(None, 5).name)) is None
    assert school.run(action="require_evals", evals=unnamed) == "invalid_submission"
    broken = suites.begin_adding(ledger, "sums", read_suite(sums(3), ""), PORTAL, None, SETTINGS)
    PlatformHook().store(broken.uri).write()
    assert [(each.name, each.cases) for each in suites.visible_to(ledger, PORTAL, SETTINGS)] == [("sums", 20)]
    assert (school.world.sweep().states["sweep"], stored()) == ("success", (3, 25))
    with ledger.writing() as db:
        db.execute(update(SuiteVersionRow).values(expires_at=SuiteVersionRow.expires_at - timedelta(days=8)))
        assert db.get(SuiteVersionRow, broken.id).expires_at < now()
    school.world.sweep()
    assert stored() == (1, 20)
    with refused_with(409):
        suites.remove(ledger, "sums", PORTAL, SETTINGS)
    school.run(action="drop_evals", evals="sums")
    suites.remove(ledger, "sums", PORTAL, SETTINGS)
    school.world.sweep()
    assert (stored(), [each.score for each in school.report("old").evals]) == ((0, 0), [1, 0.9])
    with refused_with(403):
        school.add(user="eve")


@pytest.mark.parametrize(("suite", "said"), [("theirs", "belongs to"), ("missing", "no suite")])
def test_a_submission_is_calibrated_only_on_a_suite_of_its_submitters(suite, said, school):
    school.add("theirs", user="someone")
    run = school.deploy("new", 20, profile="w4a16", calibration=suite)
    failure = reports.run_report(school.world.ledger, run.run_id).failure
    assert (said in failure.message, school.world.status("new")) == (True, None)
