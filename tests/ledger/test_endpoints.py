from datetime import timedelta

import pytest

from slipway.core.dags import ENDPOINT_DAG, SWEEP_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import list_queries, reports, sweep_queries
from slipway.ledger.serving import endpoint_queries, endpoints
from slipway.ledger.serving.routing_queries import read_table
from slipway.ledger.submissions import cleanup
from slipway.ledger.tables import Closing, now
from slipway.provider.sweeper.rules import Inventory, decide
from slipway.reports.lists import Filters
from slipway.serving.endpoints import EndpointRequest
from slipway.settings import Settings
from tests.support.ledger import SETTINGS, admit, change_endpoint, clean_up, code_of, deploy, fail, new_run, withdraw
from tests.support.refusals import refused_with


def state(ledger):
    return [(each.name, each.submission_id, each.previous) for each in endpoint_queries.list_endpoints(ledger)]


@pytest.fixture
def three(ledger):
    return [deploy(ledger, admit(ledger, submission_id=name)) for name in "abc"]


def test_a_rollback_goes_to_the_one_before_and_clearing_it_does_not_roll_back_again(ledger, three):
    change_endpoint(ledger, "promote", "chat", "a")
    with refused_with(409, match="only ever"):
        change_endpoint(ledger, "rollback", "chat")
    for name in "bcc":
        change_endpoint(ledger, "promote", "chat", name)
    assert state(ledger) == [("chat", "c", "b")]
    change_endpoint(ledger, "rollback", "chat", run=change_endpoint(ledger, "rollback", "chat"))
    assert state(ledger) == [("chat", "b", "c")]
    history = endpoint_queries.endpoint_detail(ledger, "chat").history
    assert [(each.action, each.submission_id) for each in history[:2]] == [("rollback", "b"), ("promote", "c")]
    assert reports.submission_report(ledger, "b").endpoints == ("chat",)
    assert [row.endpoints for row in list_queries.list_submissions(ledger, Filters()).submissions] == [
        (),
        ("chat",),
        (),
    ]


def test_a_submission_promotes_itself_once_it_passes_unless_a_later_request_came_first(ledger, three):
    slow, failing = (admit(ledger, submission_id=name, endpoint="chat") for name in ("slow", "failing"))
    quick = deploy(ledger, admit(ledger, submission_id="quick", endpoint="chat"))
    clean_up(ledger, fail(ledger, failing))
    deploy(ledger, slow)
    assert state(ledger) == [("chat", "quick", None)]
    assert [each.code for each in reports.submission_report(ledger, "slow").warnings] == ["not_promoted"]

    change_endpoint(ledger, "promote", "chat", "a")
    clean_up(ledger, withdraw(ledger, quick, keep_builds=True))
    deploy(ledger, admit(ledger, submission_id="quick", endpoint="chat"))
    assert state(ledger) == [("chat", "a", "quick")]  # A redeploy of an old version displaces nothing.


def test_only_a_deployed_submission_is_promoted_and_a_refusal_overtakes_nothing(ledger, three):
    older = new_run(ledger, ENDPOINT_DAG)
    withdraw(ledger, three[1])
    admit(ledger, submission_id="pending")
    for name, refusal in (("b", 409), ("pending", 409), ("none", 404)):
        with refused_with(refusal):
            change_endpoint(ledger, "promote", "chat", name)
    change_endpoint(ledger, "promote", "chat", "a", run=older)
    assert state(ledger) == [("chat", "a", None)]


def test_an_older_promotion_cannot_bring_a_deleted_endpoint_back(ledger, three):
    change_endpoint(ledger, "promote", "chat", "a")
    older = new_run(ledger, ENDPOINT_DAG)
    change_endpoint(ledger, "delete", "chat")
    assert code_of(lambda: change_endpoint(ledger, "promote", "chat", "b", run=older)) is Code.CANCELLED
    assert state(ledger) == []
    change_endpoint(ledger, "promote", "chat", "c")
    assert state(ledger) == [("chat", "c", None)]


@pytest.mark.parametrize("keep_builds", [True, False])
def test_ending_a_submission_behind_an_endpoint_needs_force_and_a_redeploy_gets_its_callers_back(
    ledger, three, keep_builds
):
    change_endpoint(ledger, "promote", "chat", "a")
    with refused_with(409, match="behind the endpoint chat"):
        withdraw(ledger, three[0], keep_builds)
    clean_up(ledger, withdraw(ledger, three[0], keep_builds, force=True))
    again = admit(ledger, submission_id="a")
    assert "a" not in read_table(ledger).backends  # Not before the gate.
    deploy(ledger, again)
    table = read_table(ledger)
    assert (table.endpoints["chat"].weights, table.backends["a"].attempt) == ({"a": 100}, again.attempt)


def test_two_people_who_react_to_one_incident_do_not_undo_each_other(ledger, three):
    settings = Settings(admins=["ada", "bob"])
    for name in "ab":
        change_endpoint(ledger, "promote", "chat", name)
    change_endpoint(ledger, "rollback", "chat", user="ada", settings=settings, leaving="b")
    for leaving, said in (("b", "does not point to b any more"), (None, "already gone back to a")):
        with refused_with(409, match=said):
            change_endpoint(ledger, "rollback", "chat", user="bob", settings=settings, leaving=leaving)
    assert state(ledger) == [("chat", "a", "b")]
    change_endpoint(ledger, "rollback", "chat", user="bob", settings=settings, leaving="a")
    assert state(ledger) == [("chat", "b", "a")]


def test_a_split_holds_all_of_its_submissions_and_is_rolled_back_to_where_it_began(ledger, three):
    change_endpoint(ledger, "promote", "chat", "a")
    change_endpoint(ledger, "split", "chat", weights={"b": 90, "c": 10, "a": 0})
    assert endpoint_queries.endpoint_detail(ledger, "chat").weights == {"b": 90, "c": 10}
    with refused_with(409, match="behind the endpoint chat"):
        withdraw(ledger, three[2])
    with refused_with(409, match="needs one incumbent"):
        change_endpoint(ledger, "canary", "chat", "a")
    change_endpoint(ledger, "rollback", "chat")
    assert endpoint_queries.endpoint_detail(ledger, "chat").weights == {"a": 100}


def test_the_sweeper_never_expires_a_submission_behind_an_endpoint(ledger, three):
    change_endpoint(ledger, "promote", "chat", "a")
    seen = Inventory(now() + timedelta(hours=1), [], [], set(), [])
    plan = decide(seen, sweep_queries.take_snapshot(ledger, []), [], Settings(lifetime_s=1))
    assert sorted(row.id for row, _, _ in plan.to_end) == ["b", "c"]
    change_endpoint(ledger, "promote", "other", "b")  # After the sweep has decided.
    cause = SlipwayError(Code.CANCELLED, "Expired.", "Redeploy.")
    taken = [
        cleanup.take_over_if_unchanged(ledger, new_run(ledger, SWEEP_DAG), row, Closing.DEACTIVATION, cause)
        for row, _, _ in plan.to_end
    ]
    assert [ticket.submission_id for ticket in taken if ticket] == ["c"]


def test_a_promotion_that_is_overtaken_while_it_runs_changes_nothing(ledger, three):
    request = EndpointRequest(endpoint="chat", submission_id="a")
    slow = endpoints.choose_target(ledger, new_run(ledger, ENDPOINT_DAG), request, SETTINGS)
    change_endpoint(ledger, "promote", "chat", "b")
    assert code_of(lambda: endpoints.carry_out(ledger, slow, request, SETTINGS)) is Code.CANCELLED
    assert state(ledger) == [("chat", "b", None)]


def test_a_rollback_never_goes_to_a_candidate_whose_canary_was_cut_short(ledger, three):
    change_endpoint(ledger, "promote", "chat", "a")
    change_endpoint(ledger, "canary", "chat", "b")
    change_endpoint(ledger, "rollback", "chat")
    assert state(ledger) == [("chat", "a", None)]
