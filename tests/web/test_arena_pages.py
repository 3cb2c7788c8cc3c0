"""The leaderboard, its rules and a vote: in Chromium and by the command."""

import csv
import io
import re

import pytest
from playwright.sync_api import expect

from slipway.core.dags import DEPLOY_DAG
from slipway.ledger.tables import SubmissionRow
from tests.support.arenas import win
from tests.support.commands import run, slipway_json
from tests.support.ledger import admit, deploy
from tests.support.serving import serving


def predicting(text):
    return serving(
        lambda exchange: exchange.reply(200, {"choices": [{"message": {"role": "assistant", "content": text}}]})
    )


@pytest.fixture(scope="module", autouse=True)
def ring(site):
    """`dear` is the best, and `cheap` the cheapest. `poor` is neither."""
    for name, per_s in (("dear", 2), ("cheap", 10), ("poor", 5)):
        deploy(site.ledger, admit(site.ledger, user="ada", submission_id=name, arena="ring", model_name=f"={name}"))
        with site.ledger.writing() as db:
            row = db.query(SubmissionRow).filter_by(id=name).one()
            row.stress = row.stress.model_copy(update={"requests_per_s": per_s})
    for winner, loser in (("dear", "cheap"), ("cheap", "poor")):
        win(site.ledger, "ring", winner, loser, 20)
        win(site.ledger, "ring", loser, winner, 10)
    with predicting("<img src=x>Hello") as url:
        for name in ("dear", "cheap", "poor"):
            site.door.replica(name, url)
        yield


def test_the_command_and_the_csv_give_the_leaderboard(site):
    code, board = slipway_json("leaderboard", "ring", env=(env := site.env_as("rita", "VIEWER")))
    assert [(each["submission_id"], each["is_best_value"]) for each in board] == [
        ("dear", True),
        ("cheap", True),
        ("poor", False),
    ]
    assert (code, board[0]["gpu_seconds_per_1000"], board[0]["low"] < board[0]["rating"] < board[0]["high"]) == (
        0,
        500,
        True,
    )
    assert "best value" in run("slipway", "leaderboard", "ring", env=env).stdout
    with site.http_as("rita", "VIEWER") as http:
        saved = http.get("/slipway/api/arenas/ring/leaderboard?format=csv").content.decode("utf-8-sig")
    assert [row["model_name"] for row in csv.DictReader(io.StringIO(saved))] == ["'=dear", "'=cheap", "'=poor"]


def test_a_sweep_starts_each_variant_or_none(site):
    def sweep(values):
        return slipway_json("resubmit", "dear", "--sweep", values, "--arena", "ring", env=site.env_as("ada"))

    assert sweep("temperature=0.7,hot")[0] == 1
    assert (
        sweep("temperature=0.7, 1")[0],
        len(runs := site.airflow("GET", f"dags/{DEPLOY_DAG}/dagRuns", run_id_pattern="resubmit__dear")["dag_runs"]),
    ) == (0, 2)
    assert {tuple(each["conf"][name] for name in ("temperature", "placement", "arena", "series")) for each in runs} == {
        (value, "shared", "ring", "dear") for value in ("0.7", "1")
    }


def test_a_readers_vote_counts_only_while_the_owner_allows_it(site):
    def allow(voters):
        assert slipway_json("arena", "ring", "--voters", voters, env=site.env_as("ada"))[1]["rules"]["voters"] == voters

    asked = {"chat_history": [{"sender": "user", "message": "Hi"}]}
    with site.http_as("rita", "VIEWER") as rita:
        assert rita.post("/slipway/api/arenas/ring/battles", json=asked).status_code == 403
        allow("anyone")
        battle = rita.post("/slipway/api/arenas/ring/battles", json=asked).json()
        assert rita.get(f"/slipway/api/battles/{battle['id']}").status_code == 409  # It is blind until then.
        allow("owner")
        assert rita.post(f"/slipway/api/battles/{battle['id']}/vote", json={"winner": "a"}).status_code == 403
    assert site.client.arena("ring").battles == 60


def test_the_command_asks_before_a_cap_that_retires_a_member(site):
    lowering = "arena", "ring", "--max-battles", 20, "--min-battles", 20
    done = run("slipway", *lowering, env=site.env_as("ada"), stdin="n\n")
    assert ("would retire cheap, poor" in done.stderr, site.client.arena("ring").rules.max_battles) == (True, 5000)
    assert slipway_json(*lowering, env=site.env_as("ada"), stdin="y\n")[1]["rules"]["max_battles"] == 20
    site.client.set_arena_rules("ring", max_battles=5000, min_battles=100)


def test_a_reader_votes_once_the_owner_allows_it_and_only_the_owner_sets_the_rules(site, visitor):
    reader, ada = visitor("rita", "VIEWER"), visitor("ada")
    reader.open("arenas")
    reader.look("arenas")
    reader.follow("ring")
    reader.sees("60 votes")
    expect(reader.page.locator("#value .incumbent")).to_have_count(2)
    expect(reader.button("Rules")).to_be_disabled()
    expect(reader.button("Battle")).to_be_disabled()
    site.client.set_arena_rules("ring", voters="anyone")
    reader.page.reload()
    reader.page.get_by_label("Message").fill("Hi")
    reader.button("Battle").press("Enter")
    reader.sees("<img src=x>Hello", "#replies")
    reader.look("arena")
    reader.button("Tie").press("Enter")
    reader.sees("61 votes")
    reader.sees(re.compile("A was (dear|cheap|poor), and B was"), "#battle")
    ada.open("arenas/ring")
    for guests, endpoint in (("eve, grace", "chat"), ("", "")):
        ada.button("Rules").press("Enter")
        ada.page.get_by_label("Other users").fill(guests)
        ada.page.get_by_label("Endpoint for").fill(endpoint)
        ada.button("Confirm").press("Enter")
        ada.sees("goes to chat" if endpoint else "is not promoted")
        assert site.client.arena("ring").rules.guests == (("eve", "grace") if guests else ())
