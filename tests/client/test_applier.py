"""`apply` against the real DAGs and ledger, cut off at any moment."""

import uuid
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.arenas.arena import Rules
from slipway.client import Action
from slipway.client.applier import Applier
from slipway.client.client import Ended
from slipway.client.declared import Entry
from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, JUDGE_DAG, SCALE_DAG
from slipway.ledger import applies, reports
from slipway.ledger.accounts import teams
from slipway.ledger.arenas import arenas
from slipway.ledger.serving import canaries, canary_queries
from slipway.serving.canary import CanaryStep
from slipway.serving.service import Replicas
from slipway.settings import Settings
from slipway.submission.model import Submission
from tests.support.arenas import win
from tests.support.ledger import PORTAL
from tests.support.scheduler import SETTINGS, World


class CutOffError(Exception):
    pass


class WorldClient:
    """The client's calls, as runs in a world. The process dies after so many."""

    def __init__(self, world, lives=-1):
        self.world, self.lives, self.tag = world, lives, ""

    def tagging(self, tag):
        self.tag = tag
        return self

    def unfinished_runs(self, _user, tag):
        return [run for run in self.world.running if tag in run.run_id]

    def applied(self, number=0, teams=()):
        return applies.applied_by(self.world.ledger, PORTAL, SETTINGS, number, teams)

    def begin_apply(self, scope, requested_at):
        return applies.begin(self.world.ledger, PORTAL, scope, requested_at, SETTINGS)

    def wait(self, run):
        run.advance(2)
        self._spend()
        self.world.finish()
        return Ended(run.state == "success", reports.run_report(self.world.ledger, run.run_id))

    def submit(self, conf):
        return self._start(self.world.trigger(DEPLOY_DAG, **conf))

    def act(self, name, action):
        if action is Action.TEARDOWN:
            return self._start(self.world.end(name))
        return self.submit(self.world.row(name).content.model_dump(mode="json"))

    def scale(self, name, least, most):
        return self._start(self.world.trigger(SCALE_DAG, submission_id=name, min_replicas=least, max_replicas=most))

    def promote(self, name, endpoint, canary):
        return self._start(
            self.world.trigger(
                ENDPOINT_DAG, endpoint=endpoint, submission_id=name, action="canary" if canary else "promote"
            )
        )

    def delete_endpoint(self, name):
        return self._start(self.world.trigger(ENDPOINT_DAG, endpoint=name, action="delete"))

    def _start(self, run):
        run.run_id = uuid.uuid4().hex + self.tag
        self._spend()
        return run

    def _spend(self):
        self.lives -= 1
        if self.lives == 0:
            raise CutOffError


def entries(file, **more):
    return [
        Entry.of(
            Submission(
                model_repo=f"acme/{name}",
                model_name=name,
                endpoint=f"to-{name}" if is_promoted else None,
                min_replicas=replicas,
                **more,
            ),
            {"acme": commit},
            Replicas(min=replicas, max=replicas),
        )
        for name, (commit, replicas, is_promoted) in file.items()
    ]


def applying(world, declared, lives=-1, **options):
    return Applier(client := WorldClient(world, lives), declared, client.applied(), **options)


def carry_out(command):
    command.begin()
    return command.carry_out(command.plan())


def apply(world, file, lives=-1):
    changes = carry_out(applying(world, entries(file), lives, prune=True))
    assert [each.failure for each in changes if each.failure] == []
    return changes


def serving(world, name="to-a"):
    return next((each.submission_id for each in WorldClient(world).applied().endpoints if each.name == name), None)


FILES = st.dictionaries(st.sampled_from("ab"), st.tuples(st.sampled_from("123"), st.integers(1, 2), st.booleans()))


@pytest.mark.extended
def test_after_any_edits_and_cuts_the_fleet_is_as_the_last_file_says(world, monkeypatch):
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS.model_copy(update={"max_gpus": None}))

    @settings(max_examples=8)
    @given(st.lists(st.tuples(FILES, st.integers(1, 9)), min_size=1, max_size=3), FILES)
    def check(earlier, last):
        world = World()
        world.deploy("by-hand", endpoint="by-hand").advance()
        for file, lives in earlier:
            with suppress(CutOffError):
                apply(world, file, lives)
        ids = {each.name: each.submission_id for each in apply(world, last)}
        fleet, wanted = WorldClient(world).applied(), {each.name: each for each in entries(last)}
        promoted = {entry.asked.endpoint: ids[name] for name, entry in wanted.items() if entry.asked.endpoint}
        assert {each.name: each.submission_id for each in fleet.endpoints} == promoted | {"by-hand": "by-hand"}
        for_rollbacks = {each.previous for each in fleet.endpoints}
        assert {
            each.submission_id: (each.applied_from, each.replicas, each.is_deployed)
            for each in fleet.versions
            if each.submission_id in ids.values() or each.submission_id not in for_rollbacks
        } == {ids[name]: (entry.digest, entry.replicas, True) for name, entry in wanted.items()}
        runs = len(world.runs)
        assert ({each.action for each in apply(world, last)} <= {"unchanged"}, len(world.runs)) == (True, runs)

    check()


def test_scaling_makes_no_version_and_one_that_fails_leaves_the_old_one_serving(world):
    [made] = apply(world, {"a": ("1", 1, True)})
    [scaled] = apply(world, {"a": ("1", 2, True)})
    assert (made.action, scaled.action, made.submission_id, scaled.submission_id) == (
        "create",
        "update",
        "a_v1",
        "a_v1",
    )
    world.latency_s = 99
    [failed] = carry_out(applying(world, entries({"a": ("2", 1, True)})))
    assert (failed.action, failed.failure.code, world.status("a_v1")) == ("failed", "too_slow", "deployed")


FIRST, SECOND, THIRD = ({"a": (commit, 1, True)} for commit in "123")


def test_a_rollback_stands_until_the_entry_changes_even_if_the_bad_version_is_torn_down(world):
    for file in (FIRST, SECOND):
        apply(world, file)
    world.trigger(ENDPOINT_DAG, endpoint="to-a", action="rollback").advance()
    for _ in range(2):
        [change] = apply(world, SECOND)
        assert (change.action, change.held_by, serving(world)) == ("held", "rollback", "a_v1")
        world.end("a_v2").advance()
    assert ([each.action for each in apply(world, THIRD)], serving(world)) == (["update"], "a_v3")
    world.trigger(ENDPOINT_DAG, endpoint="to-a", action="rollback").advance()
    carry_out(applying(world, entries(THIRD), force=True))
    assert (serving(world), apply(world, THIRD)[0].action) == ("a_v3", "unchanged")


def test_a_failed_canary_gets_no_second_one(world, monkeypatch):
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS.model_copy(update={"canary_deadline_s": 0.01}))
    apply(world, FIRST)
    changes = [carry_out(applying(world, entries(SECOND, rollout="canary")))[0] for _ in range(2)]
    assert ([each.action for each in changes], serving(world)) == (["failed", "held"], "a_v1")
    assert (changes[0].failure.code, changes[1].held_by) == ("canary_inconclusive", "failed canary")
    assert (apply(world, SECOND)[0].action, serving(world)) == ("update", "a_v2")  # Without a canary, as it now says.


def test_an_arenas_winner_is_left_on_its_endpoint(world):
    carry_out(applying(world, declared := entries(FIRST, arena="ring")))
    world.deploy("best", arena="ring").advance()
    arenas.set_rules(world.ledger, "ring", Rules(endpoint="to-a"), PORTAL, SETTINGS)
    win(world.ledger, "ring", "best", "a_v1", 100)
    world.trigger(JUDGE_DAG).advance()
    world.running[0].advance()
    [(canary, _)] = canary_queries.running(world.ledger)
    canaries.take_step(world.ledger, canary, CanaryStep(state="promoted", reason="It passed."), SETTINGS)
    world.finish()
    world.trigger(JUDGE_DAG).advance()
    [change] = carry_out(applying(world, declared))
    assert (change.held_by, serving(world), world.status("a_v1")) == ("arena's winner", "best", "inactive")


@pytest.mark.parametrize("steps_before", range(5))
@pytest.mark.extended
def test_of_two_that_overlap_the_later_wins_and_the_earlier_says_so(world, steps_before):
    def on_step(_step):
        taken.append(_step)
        if len(taken) == steps_before:
            run_newer()

    def run_newer():
        newer.extend(carry_out(applying(world, entries(THIRD), prune=True)))

    for file in ({"a": ("0", 1, True)}, FIRST):
        apply(world, file)
    taken, newer = [], []
    older = applying(world, entries({"a": ("2", 1, True), "b": ("2", 1, False)}), prune=True, on_step=on_step)
    if not steps_before:
        run_newer()  # While the older one still checks its repos.
    changes = carry_out(older)
    assert {(each.action, each.failure.code) for each in changes} == {("failed", "cancelled")}
    assert (serving(world), world.status(serving(world))) == (newer[0].submission_id, "deployed")
    assert [each.action for each in apply(world, THIRD)] == ["unchanged"]


def test_it_does_not_undo_a_promotion_that_was_asked_for_after_it_began(world):
    apply(world, FIRST)
    world.deploy("fix").advance()
    command = applying(world, entries(SECOND))
    world.trigger(ENDPOINT_DAG, endpoint="to-a", submission_id="fix").advance()
    assert (carry_out(command)[0].failure.code, serving(world)) == ("cancelled", "fix")


def test_nothing_is_pruned_unless_all_the_rest_succeeded(world):
    apply(world, FIRST)
    world.latency_s = 99
    changes = carry_out(applying(world, entries({"wrong": ("1", 1, False)}), prune=True))
    assert {each.name: each.action for each in changes} == dict.fromkeys(("wrong", "a", "to-a"), "failed")
    assert (serving(world), world.status("a_v1")) == ("a_v1", "deployed")


def test_the_plan_names_the_fields_that_changed(world):
    carry_out(applying(world, [Entry.of(Submission(model_repo="acme/a", model_name="a"), {}, Replicas())]))
    asked = Submission(
        model_repo="acme/a", model_name="a", endpoint="new", profile="fp8", generation_params={"top_k": 5}
    )
    [change] = applying(world, [Entry.of(asked, {"acme/a": "moved"}, Replicas(max=2))]).plan()
    assert (change.action, change.changed) == ("update", ("profile", "top_k", "commit", "max_replicas", "endpoint"))


def test_files_without_a_team_leave_the_teams_models_alone(world):
    teams.set_members(world.ledger, "search", [PORTAL], "root", SETTINGS.model_copy(update={"admins": ["root"]}))
    carry_out(applying(world, entries(FIRST, team="search")))
    assert [each.name for each in apply(world, {"b": ("1", 1, True)})] == ["b"]
    assert (serving(world), world.row("a_v1").owner) == ("a_v1", "team:search")
