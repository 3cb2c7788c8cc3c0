"""The pages lose nothing that was typed, and show as fact nothing that was only asked. In Chromium."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.runs import run_log
from slipway.ledger.tables import PodRow, now
from slipway.web.api import logs
from tests.support.ledger import admit, change_endpoint, clean_up, deploy, fail, withdraw
from tests.support.serving import predictions, serving


@pytest.fixture
def admin(visitor):
    return visitor("admin", "ADMIN")


def test_the_form_keeps_every_edit_and_templates_of_ones_own(admin):
    page, template = admin.page, admin.page.locator("[name='formatter.user_template']")
    admin.open("new")
    page.get_by_label("Model repo").fill("a/b")
    page.locator("#formatter").select_option("chatml")
    template.fill("Mine: {message}")
    page.get_by_label("Stop word", exact=True).fill("END")
    for choice in ("vicuna", "native", "custom"):
        page.locator("#formatter").select_option(choice)
    for come_back in (page.reload, lambda: (admin.open("runs"), page.go_back())):
        come_back()
        expect(page.get_by_label("Model repo")).to_have_value("a/b")
        expect(template).to_have_value("Mine: {message}")
        expect(page.get_by_label("Stop word", exact=True)).to_have_value("END")
    page.locator("#discard").click()
    expect(page.get_by_label("Model repo")).to_have_value("")


def test_a_wrong_revision_is_marked_on_its_own_field_until_it_is_corrected(admin, site, tiny):
    page, revision = admin.page, admin.page.locator("[data-field=model_revision]")
    admin.open("new")
    page.get_by_label("Model repo").fill(tiny.name)
    revision.locator("input").evaluate("input => input.closest('details')?.setAttribute('open', '')")
    revision.locator("input").fill("no-such-branch")
    page.locator("#check").click()
    expect(revision.locator(".error")).to_contain_text("no-such-branch")

    ticket = admit(site.ledger, submission_id="team_v2", model_revision="nope")
    error = SlipwayError(Code.REPO_NOT_FOUND, "No such revision.", "Correct it.", field="model_revision")
    run_log.record_failure(site.ledger, ticket, error.at("preflight"))
    site.sql("UPDATE slipway_runs SET failure_field = 'model_revision' WHERE id = %s", [ticket.run])
    admin.open("new?submission=team_v2")
    expect(revision.locator(".error")).to_contain_text("Last time")
    admin.sees("What failed last time has not been changed.", "#summary")
    revision.locator("input").fill("main")
    admin.sees("The fields are right.", "#summary")
    expect(revision.locator(".error")).to_have_count(0)

    expect(page.get_by_label("Series")).to_have_value("team")
    page.get_by_label("Submission id").fill("team_v2")
    expect(page.locator("[data-field=submission_id] .error")).to_contain_text("team_v2")


def test_a_chat_keeps_its_persona_and_a_comparison_its_result(admin, resident):
    page = admin.page
    admin.open(f"submissions/{resident.id}")
    page.get_by_text("Persona and scene").click()
    page.get_by_label("Bot's name").fill("Moira")
    page.get_by_label("Message", exact=True).fill("Hello")
    admin.button("Send").press("Enter")
    page.get_by_text("The prompt that it got").wait_for()
    page.reload()
    admin.sees("Hello", ".turns")
    expect(page.get_by_label("Bot's name")).to_have_value("Moira")

    admin.open(f"compare?a={resident.id}&b={resident.id}&count=2")
    admin.sees("Side by side", "#result")
    with page.route("**/api/compare", lambda route: route.abort()):
        page.reload()
        expect(page.locator("#rounds tbody tr")).to_have_count(2)


def test_a_comparison_waits_out_a_full_queue(site, resident):
    statuses = iter([200, 429, 200, 200])
    with (
        serving(lambda exchange: exchange.reply(next(statuses), predictions("Hi"))) as url,
        site.door.rerouted(resident.id, url),
    ):
        assert [each.b.text for each in site.client.compare(resident.id, resident.id, count=1).rounds] == ["Hi"]


def test_nothing_is_preselected_and_two_rollbacks_do_not_undo_each_other(visitor, site):
    for name in ("good", "bad"):
        deploy(site.ledger, admit(site.ledger, submission_id=name))
        change_endpoint(site.ledger, "promote", "shop", name)
    late = visitor("admin", "ADMIN")
    late.open("endpoints/shop")
    expect(late.page.locator("#promote-dialog [name=submission_id]")).to_have_value("")
    late.button("Roll back").press("Enter")
    change_endpoint(site.ledger, "rollback", "shop", leaving="bad")
    late.button("Confirm").press("Enter")
    late.sees("Things have changed since you opened this", "dialog[open]")


def test_what_would_be_refused_is_not_offered_and_a_notice_outlasts_a_reload(admin, site):
    ticket = fail(site.ledger, admit(site.ledger, submission_id="failing"))
    site.airflow("POST", f"dags/{DEPLOY_DAG}/dagRuns", {"dag_run_id": ticket.run_id, "logical_date": None})
    admin.open("submissions/failing")
    admin.sees("teardown is under way")
    expect(admin.button("Retry")).to_have_count(0)
    clean_up(site.ledger, ticket)
    admin.open("runs?status=failed")
    admin.sees("failing")

    clean_up(site.ledger, withdraw(site.ledger, deploy(site.ledger, admit(site.ledger, submission_id="idle")), True))
    admin.open("submissions/idle")
    admin.confirm("Redeploy")
    admin.sees("The redeploy is under way", "#requested")
    admin.page.reload()
    admin.sees("The redeploy is under way", "#requested")
    expect(admin.button("Redeploy")).to_have_count(0)


def test_an_open_dialog_keeps_a_runs_page_from_moving_on(admin, site):
    ticket = admit(site.ledger, submission_id="moving")
    site.airflow("POST", f"dags/{DEPLOY_DAG}/dagRuns", {"dag_run_id": ticket.run_id, "logical_date": None})
    site.sql("UPDATE slipway_runs SET submission_id = NULL WHERE id = %s", [ticket.run])
    admin.open(f"runs/{ticket.run_id}")
    admin.button("Cancel run").press("Enter")
    site.sql("UPDATE slipway_runs SET submission_id = 'moving' WHERE id = %s", [ticket.run])
    for _ in range(2):
        admin.page.wait_for_event("response", lambda answer: answer.url.endswith("submissions/moving"))
    expect(admin.page.locator("dialog[open]")).to_be_visible()
    admin.button("Back").press("Enter")
    admin.page.wait_for_url("**/submissions/moving")


def test_usage_has_the_heaviest_first_with_totals_and_takes_any_case_and_order(admin, site):
    with site.ledger.writing() as db:
        for developer, minutes in (("Abel", 1), ("Zoe", 2)):
            began = (ended := now() - timedelta(days=2)) - timedelta(minutes=minutes)
            times = {"started_at": began, "seen_at": ended, "ended_at": ended}
            db.add(
                PodRow(
                    uid=developer, submission_id=developer, developer_uid=developer, role="predictor", gpus=1, **times
                )
            )
    swapped = f"usage?since={now().date()}&until={now().date() - timedelta(days=4)}"
    admin.open(swapped)
    admin.sees("the two days were swapped")
    expect(admin.page.locator("table:not(#tokens) tbody .lead")).to_have_text(["Zoe", "Abel"])
    admin.sees("3 min", "tfoot")
    admin.look("usage")
    admin.open(f"{swapped}&developer=zOE")
    expect(admin.page.locator("table:not(#tokens) tbody .lead")).to_have_text(["Zoe"])


def test_a_long_log_says_what_was_left_out(monkeypatch, site, admin, resident):
    monkeypatch.setattr(logs, "pod_logs", lambda *asked: {"long": "\n".join(map(str, range(2500)[-asked[-1] :]))})
    admin.open(f"submissions/{resident.id}/logs")
    expect(admin.page.locator("main")).to_contain_text("Only the last 2,000 lines are shown")


def test_a_token_is_set_checked_and_removed_and_never_shown(visitor, hub):
    ada, token = visitor("ada"), hub.token_for("lovelace")
    ada.open("keys")
    ada.button("Set a token").press("Enter")
    for given, said, where in ((token[::-1], "The Hub refuses", "dialog[open]"), (token, "as lovelace", "#hub-token")):
        ada.page.get_by_label("Token", exact=True).fill(given)
        ada.button("Confirm").press("Enter")
        ada.sees(said, where)
    ada.page.reload()
    ada.button("Check it").press("Enter")
    ada.sees("as lovelace", "#hub-token")
    assert token not in ada.page.content()
    ada.confirm("Remove it")
    ada.sees("You have set no token", "#hub-token")
