"""Owners, readers and the audit log: through the routes, the command and the pages."""

import pytest
from playwright.sync_api import expect

from slipway.chat.formatter import preset
from slipway.client.client import Client
from slipway.core.dags import ENDPOINT_DAG
from slipway.ledger import reports
from slipway.ledger.runs import run_log
from slipway.ledger.tables import SubmissionRow
from slipway.serving.access import TALLY, Tally
from tests.support.commands import slipway_json
from tests.support.gateway import chat
from tests.support.ledger import admit, change_endpoint, deploy
from tests.support.serving import eventually, predictions

API = "/slipway/api"
HELLO = {"chat_history": [{"sender": "user", "message": "Hello"}]}


def submit(site, user, name, restricted=(), **fields):
    ticket = deploy(site.ledger, admit(site.ledger, user=user, submission_id=name, **fields))
    with site.ledger.writing() as db:
        row = db.query(SubmissionRow).filter_by(id=name).one()
        row.plan = row.plan.model_copy(update={"restricted_repos": restricted})
        row.stress = row.stress.model_copy(update={"sample_replies": (f"Quillon's reply to {name}",)})
    site.door.stub(name, lambda exchange: exchange.reply(200, predictions("Hi"), {TALLY: Tally(7, 3)}))
    return ticket


def test_a_reader_sees_no_text_of_a_model_whose_repo_they_cannot_read(site):
    formatter = preset("chatml").model_copy(update={"memory_template": "Quillon's template {memory}"})
    ticket = submit(site, "ada", "private", ("acme/private",), formatter=formatter)
    submit(site, "ada", "public")
    run_log.end_try(site.ledger, ticket)
    own = ["submissions/private", f"runs/{ticket.run_id}", f"runs/{ticket.run_id}?try=1"]
    paths = [*(f"{API}/{path}" for path in own), "/slipway/submissions/private", "/slipway/new?submission=private"]
    with site.http_as("ada") as ada, site.http_as("rita", "VIEWER") as rita, site.http_as("eve") as eve:
        assert [("Quillon" in ada.get(path).text, "Quillon" in rita.get(path).text) for path in paths] == [
            (True, False)
        ] * 5
        assert rita.get(paths[0]).json()["text_withheld"]
        assert "Quillon" in rita.get(f"{API}/submissions/public").text
        refused = [rita.get(f"{API}/{path}/logs") for path in own[:2]] + [
            eve.post(f"{API}/submissions/private/resubmit")
        ]
    assert [each.status_code for each in refused] == [403] * 3


def test_chats_on_the_pages_are_counted_for_their_user_who_sees_no_one_elses_keys(site):
    submit(site, "ada", "counted")
    submit(site, "ada", "sleeper", min_replicas=0)
    assert site.door.post(chat("counted"), site.door.key("secret-project", owner="ada")).is_success
    with site.http_as("rita", "VIEWER") as rita, site.http_as("ada") as ada:
        chats = [(rita, "counted"), (rita, "sleeper"), (ada, "sleeper")]
        assert [who.post(f"{API}/submissions/{name}/chat", json=HELLO).status_code for who, name in chats] == [
            200,
            403,
            200,
        ]
        [line] = eventually(lambda: rita.get(f"{API}/usage/tokens").json(), 10)
        assert (line["key"], line["owner"], line["model"], line["input_tokens"]) == ("(pages)", "rita", "counted", 7)
        assert ["secret-project" in who.get("/slipway/usage").text for who in (rita, ada)] == [False, True]
        assert rita.get(f"{API}/keys").json() == []
    key = eventually(lambda: next(filter(lambda each: each.last_used_at, site.client.keys()), None), 10)
    assert (key.name, key.owner) == ("secret-project", "ada")


def test_every_change_that_starts_no_run_is_in_airflows_audit_log_without_its_secret(site, hub):
    site.client.set_team("audited", ["kim"])
    with Client(site.url, token=site.token_as("kim")) as kim:
        secrets = kim.create_key("audited").key, hub.token_for("kim")
        kim.set_hub_token(secrets[1])
        kim.remove_hub_token()
        kim.set_arena_rules("audited", voters="anyone")
        kim.transfer("kim", "audited")
        kim.revoke_key("audited", owner="team:audited")
        kim.delete_arena("audited")
    events = site.airflow("GET", "eventLogs", event_pattern="slipway_", order_by="event_log_id")["event_logs"][-8:]
    assert [(each["owner"], each["event"].removeprefix("slipway_")) for each in events] == [
        ("admin", "set_team"),
        *(("kim", event) for event in ("create_key", "set_hub_token", "remove_hub_token", "set_arena_rules")),
        *(("kim", event) for event in ("transfer", "revoke_key", "delete_arena")),
    ]
    assert ("anyone" in events[4]["extra"], [each for each in secrets if each in str(events)]) == (True, [])


def test_a_team_is_made_and_given_a_departed_users_models(site, visitor):
    submit(site, "gone", "left", endpoint="left-behind")
    assert slipway_json("teams", "set", "heirs", "lee", env=site.env_as("admin", "ADMIN")) == (
        0,
        {"name": "heirs", "members": ["lee"]},
    )
    assert slipway_json("transfer", "--from", "gone", "--to", "heirs", env=site.env_as("lee"))[0] == 1
    lee, admin = visitor("lee"), visitor("admin", "ADMIN")
    lee.open("teams")
    expect(lee.button("Make a team")).to_be_disabled()
    lee.page.locator("#members-heirs").press("Enter")
    lee.page.locator("dialog[open]").get_by_label("Users").fill("lee, max")
    lee.button("Confirm").press("Enter")
    lee.sees("lee, max", "#row-heirs")
    lee.look("teams")
    admin.open("teams")
    admin.button("Transfer").press("Enter")
    admin.page.get_by_label("From", exact=True).fill("gone")
    admin.page.get_by_label("To", exact=True).fill("heirs")
    admin.button("Confirm").press("Enter")
    admin.sees("team:heirs", "#row-left-behind")
    assert slipway_json("scale", "left", 2, env=site.env_as("max"))[0] == 0


def test_the_open_dialog_asks_for_nothing_else_even_after_someone_elses_promotion(site, visitor):
    submit(site, "ada", "first", endpoint="door")
    submit(site, "ada", "second")
    (ada := visitor("ada")).open("endpoints/door")
    ada.button("Open").press("Enter")
    change_endpoint(site.ledger, "promote", "door", "second", user="ada")
    ada.button("Confirm").press("Enter")
    ada.sees("is under way", "#requested")
    [started] = site.airflow("GET", f"dags/{ENDPOINT_DAG}/dagRuns", order_by="-id", limit=1)["dag_runs"]
    assert started["conf"] == {"endpoint": "door", "action": "open"}


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_apply_for_anothers_endpoint_fails_in_its_json_and_starts_nothing(site, tiny, tmp_path, options):
    if not reports.submission_report(site.ledger, "taken"):
        submit(site, "ada", "taken", endpoint="hers")
    entry = f"model_repo: {tiny.name}\nmodel_name: "
    (file := tmp_path / "fleet.yaml").write_text(f"{entry}mine\nendpoint: hers\n---\n{entry}other")
    code, (mine, other) = slipway_json("apply", file, *options, env=site.env_as("eve"))
    assert (code, mine["action"], other["action"]) == (1, "failed", "create" if options else "failed")
    assert "belongs to ada" in mine["failure"]["message"]
    assert site.airflow("GET", "dags/~/dagRuns", run_id_pattern="by-apply")["dag_runs"] == []
