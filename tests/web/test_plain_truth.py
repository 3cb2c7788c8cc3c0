"""Pages and commands say what is so, in plain words, and dialogs act on what they show."""

import re
from html import unescape

import pytest
from playwright.sync_api import expect

from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger.runs.tickets import find
from slipway.ledger.serving import canaries, canary_queries
from slipway.ledger.tables import SubmissionRow, now
from slipway.serving.canary import CanaryState, CanaryStep
from slipway.serving.service import Health
from slipway.web.api import logs
from tests.support.arenas import win
from tests.support.commands import run
from tests.support.ledger import SETTINGS, admit, change_endpoint, clean_up, deploy, fail, withdraw

API = "/slipway/api"


def submit(site, name, **fields):
    return deploy(site.ledger, admit(site.ledger, user="ada", submission_id=name, **fields))


def end(site, ticket, **options):
    clean_up(site.ledger, withdraw(site.ledger, ticket, user="ada", force=True, **options))


def text_of(admin, path):
    page = admin.get(f"/slipway/{path}").raise_for_status().text
    return " ".join(unescape(re.sub("<[^>]+>", " ", page)).split())


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("keys", {"name": "k", "expires": "soon"}, "such as 30 days"),
        ("keys", {"name": "a key"}, "name is not a valid name"),
        ("endpoints/chat/split", {}, "Give weights a value"),
        ("endpoints/chat/split", {"weights": {"a": 0, "b": "0"}}, "at least one submission a weight over 0"),
        ("hub-token", {"token": "hf_x"}, "not a whole token"),
        ("arenas/ring", {"max_battles": 10**12}, "max_battles is too large"),
        ("arenas/ring", {"min_battles": 0}, "min_battles should be greater"),
    ],
)
def test_an_ordinary_mistake_gets_no_path_and_no_pattern(admin, path, body, said):
    answer = admin.post(f"{API}/{path}", json=body)
    assert (answer.status_code, said in answer.json()["message"]) == (422, True), answer.text
    assert not re.search(r"body\.|openapi|\^|hf_x", answer.text)


def test_a_key_expires_as_people_write_it_and_warns_of_a_model_that_does_not_exist(site):
    site.client.create_key("month", expires="30 days")
    [warning] = site.client.create_key("ever", ["chta"], expires="Never").warnings
    listed = site.client.keys()
    keys = {key.name: key for key in listed}
    assert round((keys["month"].expires_at - keys["month"].created_at).total_seconds() / 86_400) == 30
    assert (keys["ever"].expires_at, "Nothing is called chta" in warning) == (None, True)


def test_a_revoked_key_leaves_the_page_which_says_whether_a_token_is_set(visitor):
    (kim := visitor("kim")).open("keys")
    kim.sees("You have set no token.", "#hub-token")
    kim.button("Make a key").press("Enter")
    kim.page.get_by_label("Name", exact=True).fill("brief")
    kim.button("Confirm").press("Enter")
    kim.button("Copy").press("Enter")
    expect(kim.page.locator("#copy-key")).not_to_have_text("Copy")
    kim.confirm("Revoke")
    expect(kim.page.locator("#new-key")).to_be_hidden()


def test_a_second_try_keeps_its_endpoint_and_arena_and_a_variant_is_told_that_it_does_not(site, admin):
    targets = {"endpoint": "kept", "arena": "kept-too"}
    clean_up(site.ledger, fail(site.ledger, admit(site.ledger, user="ada", submission_id="broke", **targets)))
    submit(site, "worked", **targets)
    again = admin.get("/slipway/new?submission=broke").text
    assert ('"endpoint": "kept"' in again, '"arena": "kept-too"' in again) == (True, True)
    assert "It was kept-too. Enter it again" in text_of(admin, "new?submission=worked")


def test_the_form_refuses_anothers_arena_and_asks_before_it_makes_one(site, visitor):
    submit(site, "hers", arena="adas")
    (eve := visitor("eve")).open("new")
    eve.page.locator("#model_repo").fill("acme/chat")
    eve.page.locator("summary", has_text="Serving").click()
    eve.page.locator("#arena").fill("adas")
    eve.sees("belongs to ada", "#arena-findings")
    eve.page.locator("#arena").fill("adsa")
    eve.button("Submit").press("Enter")
    eve.sees("To make it, press Submit again.", "#summary")
    eve.button("Submit").press("Enter")
    eve.page.wait_for_url("**/runs/**")


def test_a_dialog_forgets_an_abandoned_edit_and_does_nothing_if_someone_else_has_acted(site, visitor):
    for name in ("one", "two", "three"):
        submit(site, name, endpoint="busy", arena="edited")
    (ada := visitor("ada")).open("arenas/edited")
    ada.button("Rules").press("Enter")
    ada.page.get_by_label("Other users").fill("mallory")
    ada.button("Back").press("Enter")
    ada.button("Rules").press("Enter")
    ada.page.get_by_label("Endpoint for").fill("busy")
    ada.button("Confirm").press("Enter")
    ada.sees("goes to busy")
    assert site.client.arena("edited").rules.guests == ()

    ada.open("endpoints/busy")
    ada.button("Roll back").press("Enter")
    change_endpoint(site.ledger, "promote", "busy", "one", user="ada")
    ada.button("Confirm").press("Enter")
    ada.sees("Things have changed", "dialog[open]")
    assert site.airflow("GET", f"dags/{ENDPOINT_DAG}/dagRuns", run_id_pattern="rollback__busy")["dag_runs"] == []
    ada.button("Back").press("Enter")
    expect(ada.page.locator("#rollback-question")).to_have_text("Roll busy back to three?")
    ada.confirm("Roll back")
    ada.sees("is under way", "#requested")


def test_a_leaderboard_says_what_became_of_each_member(site, admin):
    tickets = {name: submit(site, name, arena="fates") for name in ("best", "paused", "gone", "unrated", "worst")}
    with site.ledger.writing() as db:
        for row in db.query(SubmissionRow).filter(SubmissionRow.id.in_(tickets)):
            row.stress = row.stress.model_copy(update={"requests_per_s": 1})
    for winner, loser in (("gone", "best"), ("best", "paused"), ("paused", "worst")):
        win(site.ledger, "fates", winner, loser, 5)
    end(site, tickets["gone"])
    end(site, tickets["paused"], keep_builds=True)
    assert [
        (each.submission_id, each.state, each.is_best_value) for each in site.client.arena("fates").leaderboard
    ] == [
        ("gone", "torn down", False),
        ("best", "battling", True),
        ("paused", "deactivated", False),
        ("worst", "battling", False),
        ("unrated", "battling", False),
    ]
    assert re.search(r"<text[^>]*>worst</text>", admin.get("/slipway/arenas/fates").text)


def test_an_endpoints_history_has_weights_and_credits_nobody_with_what_a_canary_decided(site, admin):
    submit(site, "old", endpoint="story")
    new = submit(site, "new")
    change_endpoint(site.ledger, "promote", "story", "old", user="ada", open=True)
    started = change_endpoint(site.ledger, "canary", "story", "new", user="ada")
    assert re.search("in step 1 of .*It needs 100 more conversations.* Stop ", text_of(admin, "endpoints/story"))
    canary, _ = canary_queries.look(site.ledger, started.run, SETTINGS)
    canaries.take_step(site.ledger, canary, CanaryStep(state=CanaryState.WORSE, reason="It failed."), SETTINGS)
    change_endpoint(site.ledger, "split", "story", user="ada", weights={"old": 3, "new": 1})
    assert [(each.action, each.user, each.weights) for each in site.client.endpoint("story").history] == [
        ("split", "ada", {"old": 3, "new": 1}),
        ("undo", None, None),
        ("canary", "ada", None),
        ("open", "ada", None),
        ("promote", "ada", None),
    ]
    promote = re.search('id="promote-dialog".*?</dialog>', admin.get("/slipway/endpoints/story").text, re.DOTALL)[0]
    assert "<option>old</option>" in promote
    end(site, new)
    assert "It points to old 100%, new (ended)" in text_of(admin, "endpoints/story")
    assert "old 75%, new 25%" in run("slipway", "endpoints", "story", env=site.env_as("ada")).stdout


def test_a_link_to_compare_what_is_not_deployed_runs_nothing(site, visitor):
    submit(site, "present")
    (ada := visitor("ada")).open("compare?a=absent&b=present&count=2")
    ada.sees("Not deployed, and so not compared: absent")
    expect(ada.page.get_by_label("Model A")).to_have_value("")
    expect(ada.page.locator("#result")).to_be_hidden()


def test_a_shared_pods_log_shows_its_start_and_nothing_of_the_neighbours(site, monkeypatch):
    submit(site, "tenant", placement="shared")
    log = "Loading\nReady after 2.0 s, on port 80\nError: a neighbour's prompt\nCould not load tenant: bad_weights"
    monkeypatch.setattr(logs, "pod_logs", lambda _, name, *__: {"shared-0": log} if name.startswith("shared-") else {})
    seen = run("slipway", "logs", "tenant", env=site.env_as("ada")).stdout
    assert ("Ready after" in seen, "bad_weights" in seen, "neighbour's prompt" in seen) == (True, True, False)
    assert "neighbour's prompt" in str(site.client.submission_logs("tenant"))


def test_status_says_what_a_pending_submission_waits_for(site, monkeypatch):
    admit(site.ledger, user="ada", submission_id="queued")
    monkeypatch.setattr(logs, "activities", lambda *_: ["The quantizer is queued for a node. Insufficient memory."])
    assert "Insufficient memory" in run("slipway", "status", "queued", env=site.env_as("ada")).stdout


def test_the_services_page_says_who_keeps_a_sleeper_awake_and_when_it_is_waking(site, admin):
    for name, least in (("night-owl", 1), ("dormouse", 0)):
        submit(site, name, placement="shared", profile="w8a8", min_replicas=least)

    def shown(**health):
        with site.ledger.writing() as db:
            find(db, "dormouse").service.health = Health(ready=True, reason=None, at=now(), **health)
        return text_of(admin, "services")

    assert re.search(r"Kept awake by (\S+, )*night-owl (?!dormouse)", shown())
    assert ("waking" in shown(asleep=True), "waking" in shown(asleep=True, waking=True)) == (False, True)
