"""Joining, and the DAG that judges. Its runs have no user, as on a schedule."""

import pytest
from sqlalchemy import text

from slipway.arenas.arena import Rules
from slipway.core.dags import ENDPOINT_DAG, JUDGE_DAG
from slipway.ledger import reports
from slipway.ledger.accounts import keys
from slipway.ledger.arenas import arena_queries, arenas, verdicts
from slipway.ledger.serving import canaries, canary_queries, endpoint_queries
from slipway.provider.run import TaskFailedError
from slipway.serving.canary import CanaryStep
from tests.support.arenas import win
from tests.support.gateway import Door, chat
from tests.support.ledger import PORTAL, admit, deploy
from tests.support.refusals import refused_with
from tests.support.scheduler import SETTINGS


def set_rules(world, user=PORTAL, retire=False, **rules):
    arenas.set_rules(world.ledger, "ring", Rules(**{"min_battles": 5} | rules), user, SETTINGS, retire=retire)


def judge(world):
    """The canary that it starts, if any."""
    (run := world.trigger(JUDGE_DAG)).advance()
    assert run.state == "success"
    for started in (canary := world.running):
        started.dag_run.triggering_user_name = None
        started.advance()
    return canary


def test_losers_are_retired_and_the_winner_goes_to_the_endpoint_as_one_canary(world):
    world.deploy("old", arena="ring", endpoint="chat").advance()
    for name in ("best", "worst"):
        world.deploy(name, arena="ring").advance()
    set_rules(world, endpoint="chat")
    win(world.ledger, "ring", "best", "worst", 12)
    win(world.ledger, "ring", "best", "old", 3)
    assert judge(world) == []
    report = reports.submission_report(world.ledger, "worst")
    assert (report.status, report.failure, world.attempts_in_cluster("worst")) == ("inactive", None, set())
    assert "worse than best, which won 12 of their battles to 0" in report.arena.retired

    win(world.ledger, "ring", "best", "old", 9)
    [run] = judge(world)
    assert (run.state, world.status("old")) == ("running", "deployed")  # An endpoint points to it.
    [(canary, holder)] = canary_queries.running(world.ledger)
    assert (canary.candidate, holder.user_name) == ("best", PORTAL)
    canaries.take_step(world.ledger, canary, CanaryStep(state="promoted", reason="It passed."), SETTINGS)
    world.finish()
    assert (judge(world), world.status("old")) == ([], "inactive")
    assert endpoint_queries.endpoint_detail(world.ledger, "chat").weights == {"best": 100}

    world.deploy("worst", arena="ring").advance()  # Whoever redeploys it wants it.
    assert (judge(world), world.status("worst")) == ([], "deployed")
    board = arena_queries.describe(world.ledger, "ring").leaderboard
    assert [(each.retired, each.battling) for each in board] == [(False, True), (True, False), (True, False)]


def test_a_winner_that_was_rolled_back_is_not_sent_again(world):
    world.deploy("old", arena="ring", endpoint="chat").advance()
    world.deploy("best", arena="ring").advance()
    set_rules(world, endpoint="chat")
    win(world.ledger, "ring", "best", "old", 12)
    assert judge(world)
    canaries.take_step(
        world.ledger, canary_queries.running(world.ledger)[0][0], CanaryStep(state="worse", reason="Slow."), SETTINGS
    )
    world.finish()
    assert (judge(world), world.status("old")) == ([], "deployed")


def test_at_the_cap_the_lower_is_retired_but_an_incumbent_keeps_its_endpoint(world):
    world.deploy("old", arena="ring", endpoint="chat").advance()
    world.deploy("new", arena="ring").advance()
    set_rules(world, endpoint="chat", max_battles=9)
    win(world.ledger, "ring", "new", "old", 5)
    win(world.ledger, "ring", "old", "new", 4)
    assert judge(world) == []
    arena = arena_queries.describe(world.ledger, "ring")
    assert ("cap" in arena.leaderboard[1].why_retired, "not shown to be better" in arena.promotion) == (True, True)


def test_only_the_owner_decides_who_joins_and_a_guest_cannot_take_the_endpoint(world):
    world.deploy("old", arena="ring", endpoint="chat").advance()
    with refused_with(403, match="belongs to portal"):
        admit(world.ledger, user="eve", arena="ring")
    with refused_with(403, match="belongs to portal"):
        set_rules(world, "eve", guests=["eve"])
    set_rules(world, guests=["eve"])
    with refused_with(403) as refused:
        admit(world.ledger, user="a guest", arena="ring")
    assert "`slipway arena ring --guest eve --guest 'a guest'`" in refused.value.remedy
    set_rules(world, endpoint="chat")
    deploy(world.ledger, admit(world.ledger, user="eve", arena="ring", submission_id="hers"))
    too_late = admit(world.ledger, user="eve", arena="ring", submission_id="late")
    set_rules(world, guests=[])
    deploy(world.ledger, too_late)
    assert [each.code for each in reports.submission_report(world.ledger, "late").warnings] == ["not_joined"]
    win(world.ledger, "ring", "hers", "old", 12)
    assert judge(world) == []
    assert "portal cannot promote it" in arena_queries.describe(world.ledger, "ring").promotion


def test_a_canarys_id_lends_the_owners_rights_to_no_other_request(world):
    for name in ("old", "best"):
        world.deploy(name, arena="ring").advance()
    set_rules(world, endpoint="chat")
    win(world.ledger, "ring", "best", "old", 12)
    world.trigger(JUDGE_DAG).advance()
    [run] = world.running
    run.dag_run.triggering_user_name, run.dag_run.conf["endpoint"] = "eve", "stolen"
    run.advance()
    assert (run.dag_id, run.state, endpoint_queries.list_endpoints(world.ledger)) == (ENDPOINT_DAG, "failed", [])


def test_an_arena_that_cannot_be_judged_holds_up_no_other(world, monkeypatch):
    for name, arena in (("first", "broken"), ("best", "ring"), ("worst", "ring")):
        world.deploy(name, arena=arena).advance()
    set_rules(world)
    win(world.ledger, "ring", "best", "worst", 12)
    monkeypatch.setattr(
        verdicts, "records_of", lambda db, name: 1 / 0 if name == "broken" else arena_queries.records_of(db, name)
    )
    with pytest.raises(TaskFailedError, match="ZeroDivisionError"):
        world.trigger(JUDGE_DAG).advance()
    assert world.status("worst") == "inactive"


def ring_of_two(world, votes, **rules):
    for name in ("best", "worst"):
        world.deploy(name, arena="ring").advance()
    arenas.set_rules(world.ledger, "ring", Rules(**rules), PORTAL, SETTINGS)
    win(world.ledger, "ring", "best", "worst", votes)


def retired(world):
    return [each.submission_id for each in arena_queries.describe(world.ledger, "ring").leaderboard if each.retired]


def test_by_default_nobody_is_retired_before_a_hundred_battles(world):
    ring_of_two(world, 99)
    assert (judge(world), retired(world)) == ([], [])
    win(world.ledger, "ring", "best", "worst", 1)
    assert (judge(world), retired(world)) == ([], ["worst"])


@pytest.mark.parametrize("lowered", [{"min_battles": 5}, {"min_battles": 20, "max_battles": 20}])
def test_rules_that_would_retire_a_member_say_whom_and_need_a_yes(world, lowered):
    ring_of_two(world, 20)
    with refused_with(409, match="would retire worst"):
        set_rules(world, **lowered)
    assert (judge(world), retired(world)) == ([], [])
    set_rules(world, retire=True, **lowered)
    assert (judge(world), retired(world)) == ([], ["worst"])


def test_a_loser_that_an_app_calls_by_its_id_serves_until_a_week_after_the_last_call(world):
    ring_of_two(world, 100)
    with Door(world.ledger) as door:
        door.gateway()
        door.stub("worst")
        assert door.post(chat("worst"), door.key()).is_success
        assert door.post(chat("worst"), keys.page_token(world.ledger, PORTAL, "worst")).is_success
    assert (judge(world), retired(world), world.status("worst")) == ([], ["worst"], "deployed")
    with world.ledger.writing() as db:
        db.execute(text("UPDATE slipway_tokens SET day = day - 8 FROM slipway_keys WHERE id = key_id AND name = 'app'"))
    assert (judge(world), world.status("worst")) == ([], "inactive")


def test_a_winner_does_not_undo_what_someone_promoted_after_it_won(world):
    world.deploy("old", endpoint="chat").advance()
    world.deploy("fix").advance()
    ring_of_two(world, 100, endpoint="chat")
    (theirs := world.trigger(ENDPOINT_DAG, endpoint="chat", action="canary", submission_id="fix")).advance()
    world.trigger(JUDGE_DAG).advance()
    world.trigger(ENDPOINT_DAG, endpoint="chat", submission_id="fix").advance()
    theirs.advance()
    assert (judge(world), "has been moved since" in arena_queries.describe(world.ledger, "ring").promotion) == (
        [],
        True,
    )


def test_only_its_owner_deletes_an_arena_and_its_members_stay_and_do_not_bring_it_back(world):
    ring_of_two(world, 100)
    with refused_with(403):
        arenas.delete_arena(world.ledger, "ring", "eve", SETTINGS)
    arenas.delete_arena(world.ledger, "ring", PORTAL, SETTINGS)
    world.end("best", keep_builds=True).advance()
    world.deploy("best", arena="ring").advance()
    assert (judge(world), arena_queries.list_arenas(world.ledger)) == ([], [])
    assert (world.status("best"), world.status("worst")) == ("deployed", "deployed")
    set_rules(world, "eve")
    assert arena_queries.describe(world.ledger, "ring").battles == 0


def test_an_arena_without_new_votes_is_not_fitted_again(world, monkeypatch):
    ring_of_two(world, 100)
    judge(world)
    monkeypatch.setattr(verdicts, "fit", lambda *_: 1 / 0)
    assert judge(world) == []
