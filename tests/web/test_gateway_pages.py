"""Keys, splits and a canary in Chromium: as their owner, as another user and as a reader."""

import re

import pytest
from playwright.sync_api import expect

from slipway.accounts.keys import digest_of
from slipway.core.dags import ENDPOINT_DAG
from tests.support.gateway import Door, chat
from tests.support.ledger import admit, change_endpoint, deploy
from tests.support.serving import eventually


@pytest.fixture(scope="module", autouse=True)
def fleet(site):
    for name in ("old", "new"):
        deploy(site.ledger, admit(site.ledger, user="ada", submission_id=name))
    change_endpoint(site.ledger, "promote", "chat", "old", user="ada")


def newest_conf(site):
    [run] = site.airflow("GET", f"dags/{ENDPOINT_DAG}/dagRuns", order_by="-id", limit=1)["dag_runs"]
    return {name: value for name, value in run["conf"].items() if value is not None}


def make_key(user, name):
    user.button("Make a key").press("Enter")
    user.page.get_by_label("Name", exact=True).fill(name)
    user.page.get_by_label("Requests a minute").fill("600")
    user.button("Confirm").press("Enter")


def test_an_owner_is_led_to_a_key_sees_it_once_and_revokes_it_and_nobody_else_can(site, visitor):
    ada, eve, reader = visitor("ada"), visitor("eve"), visitor("rita", "VIEWER")
    ada.open("submissions/old")
    ada.follow("Make a key")
    make_key(ada, "shop")
    ada.sees("Copy it now")
    key = re.search(r"\S{40,}", ada.page.locator("#new-key pre").inner_text())[0]
    assert site.sql("SELECT digest, models FROM slipway_keys WHERE name = 'shop'") == [
        (digest_of(key), ["old", "chat"])
    ]
    ada.sees("600 requests")
    ada.look("keys")
    ada.page.reload()
    assert key not in ada.page.content()

    eve.open("keys?model=old")
    eve.sees("No keys yet")
    make_key(eve, "theirs")
    eve.sees("old is not yours", "dialog[open]")
    reader.open("keys")
    expect(reader.button("Make a key")).to_be_disabled()
    ada.confirm("Revoke")
    ada.sees("No keys yet")


def test_only_the_owner_splits_and_starts_a_canary_and_everyone_sees_it_go(site, visitor):
    ada, others = visitor("ada"), [visitor("eve"), visitor("rita", "VIEWER")]
    ada.open("endpoints/chat")
    ada.button("Split").press("Enter")
    for name, weight in (("old", "90"), ("new", "10")):
        ada.page.get_by_role("spinbutton", name=name).fill(weight)
    ada.button("Confirm").press("Enter")
    ada.sees("is under way", "#requested")
    assert newest_conf(site) == {"endpoint": "chat", "action": "split", "weights": {"old": 90, "new": 10}}
    ada.open("endpoints/chat")
    ada.button("Promote another").press("Enter")
    ada.page.locator("#promote-dialog [name=submission_id]").select_option("new")
    ada.page.get_by_label("As a canary").check()
    ada.button("Confirm").press("Enter")
    eventually(lambda: newest_conf(site) == {"endpoint": "chat", "action": "canary", "submission_id": "new"}, 30)

    change_endpoint(site.ledger, "canary", "chat", "new", user="ada")
    with Door(site.ledger) as door:
        door.gateway()
        for name in ("old", "new"):
            door.stub(name)
        key = door.key(owner="ada")
        for n in range(150):
            door.post(chat("chat", f"Hi {n}"), key)
    ada.sees("old 90%, new 10%")
    expect(ada.page.locator("#canary svg g.candidate circle").first).to_be_attached()
    ada.look("canary")
    for user in others:
        user.open("endpoints/chat")
        user.sees("It gets 10% of the traffic")
        expect(user.page.locator("#top .actions button:enabled")).to_have_count(0)
    ada.open("usage")
    ada.sees("1,050")
    ada.look("tokens")


def test_the_fleet_is_shown_by_service(site, visitor):
    for name, user in (("warm", "ada"), ("cold", "eve")):
        deploy(site.ledger, admit(site.ledger, user=user, submission_id=name, placement="shared", min_replicas=0))
    (reader := visitor("rita", "VIEWER")).open("services")
    for said in ("Shared by 2 of 32", "warm (ada), cold (eve)", "It has not been woken yet", "Saved by sleeping"):
        reader.sees(said)
    reader.look("services")
