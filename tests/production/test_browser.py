"""Every page and action, as an admin and as a reader."""

import re

import pytest
from playwright.sync_api import expect

from slipway.client import Started
from tests.support.browser import chromium, visiting
from tests.support.serving import eventually, serving
from tools.catalog.images import picture, save_seeing_repo

HTML = "<img src=y onerror=alert(1)>"
LONG_ID = "a-very-long-name-" + "w" * 43 + "_v1"
PAGE = f"submissions/{LONG_ID}"


@pytest.fixture(scope="module")
def browser():
    with chromium(patience_ms=240_000) as running:
        yield running


@pytest.fixture
def admin(browser, stack):
    with visiting(browser, stack, "admin") as user:
        user.log_in("admin")
        yield user


@pytest.fixture
def reader(browser, stack):
    with visiting(browser, stack, "viewer") as user:
        user.log_in("viewer")
        yield user


@pytest.mark.timeout(1200)
def test_one_submission_goes_from_a_mistake_in_the_form_to_its_teardown(stack, admin, reader, tiny, deployed, tidy):
    reader.leave()
    a_mistake_in_airflows_form_is_found_fixed_in_ours_and_submitted(stack, admin, reader, tiny)
    a_failure_is_retried_seen_queueing_cancelled_and_redeployed(stack, admin, reader)
    a_chat_streams_survives_updates_and_failures_and_starts_again(stack, admin)
    it_is_scaled_promoted_compared_and_rolled_back(stack, admin)
    a_reader_sees_everything_and_is_told_why_they_cannot_act(reader)
    it_is_ended_behind_an_endpoint_only_by_force_and_the_endpoint_is_deleted(stack, admin)


def test_a_model_that_can_see_is_deployed_and_gets_an_image_from_the_pages_chat(stack, admin, hub, tidy, tmp_path):
    repo = hub.publish(save_seeing_repo("qwen2_5_vl", tmp_path / "repo"))
    report = stack.deploy(repo, max_input_tokens=512, max_output_tokens=8)
    picture(1, 280, 140).save(file := tmp_path / "flag.png")
    admin.open(f"submissions/{report.submission_id}")
    admin.page.get_by_label("Images to send").set_input_files(file)
    with admin.page.expect_response(admin.page.url):  # An update of the page keeps the choice.
        pass
    for count, text in enumerate(("What is this?", "And now?"), 1):
        admin.page.get_by_label("Message", exact=True).fill(text)
        admin.button("Send").press("Enter")
        expect(admin.page.locator(".prompt")).to_have_count(count)
    assert admin.page.locator(".prompt").last.text_content().count("<|image_pad|>") == 1
    admin.page.reload()
    expect(admin.page.locator(".turn.user .picture")).to_have_js_property("naturalWidth", 280)
    admin.look("image")
    admin.leave()


def field(user, name):
    return user.page.locator(f'[data-field="{name}"]')


def a_mistake_in_airflows_form_is_found_fixed_in_ours_and_submitted(stack, admin, reader, tiny):
    page = admin.page
    page.goto(f"{stack.url}/dags/deploy_submission")
    page.get_by_role("button", name=re.compile("^Trigger")).first.click()
    page.locator("[name=element_model_repo]").fill("no such name")
    page.locator("[name=element_formatter]").fill('{"bot_template": "<b>{mesage}\\r\\n"}')
    expect(page.locator("[name=element_formatter]")).to_have_value(re.compile('^{\n  "bot_template"'))  # An object now.
    page.get_by_role("dialog").get_by_text("Identity and limits").click()
    for name, text in (("developer_uid", HTML), ("submission_id", LONG_ID)):
        page.locator(f"[name=element_{name}]").fill(text)
    page.get_by_role("dialog").get_by_text("Generation", exact=True).click()
    page.locator("[name=element_stopping_words]").fill("User:, Sam:")
    page.locator("[name=element_stopping_words]").blur()
    page.wait_for_timeout(500)  # The form gathers its fields after a pause.
    page.get_by_role("dialog").get_by_role("button", name="Trigger", exact=True).click()
    page.wait_for_url(re.compile("/runs/"))
    page.get_by_role("link", name="Slipway", exact=True).first.click()
    framed = page.frame_locator("iframe")
    expect(framed.locator("main")).to_contain_text("invalid_submission")
    eventually(lambda: stack.client.runs(developer=HTML, outcome="failed").runs)
    page.evaluate("document.documentElement.classList.replace('light', 'dark')")
    expect(framed.locator("html")).to_have_class("dark")

    admin.open("runs")
    page.get_by_label("Developer").fill(HTML)
    page.get_by_label("Outcome").select_option("failed")
    page.get_by_label("Developer").press("Enter")
    page.wait_for_url(re.compile("outcome=failed"))
    admin.look("runs")
    page.locator(".lead a").press("Enter")
    admin.sees("several stop words")
    page.get_by_text("Logs", exact=True).press("Enter")
    admin.sees("invalid_submission (the submitter's fault)", "#logs")
    admin.look("refused")
    admin.follow("Edit and resubmit")
    expect(field(admin, "formatter.bot_template")).to_contain_text("{mesage}")
    expect(field(admin, "model_repo").locator(".error")).to_be_visible()
    expect(page.get_by_label("Stop word", exact=True)).to_have_count(3)
    expect(page.get_by_label("Developer uid")).to_have_value(HTML)
    admin.look("form-errors")
    reader.page.goto(page.url)
    reader.sees("may look at this, but not trigger")
    expect(reader.button("Submit")).to_be_disabled()
    reader.leave()

    field(admin, "formatter").get_by_label("Formatter").select_option("chatml")
    field(admin, "formatter.memory_template").get_by_role("textbox").fill(f"{HTML} {{memory}}\t\n")
    for place in (2, 0):
        admin.button("Remove").nth(place).press("Enter")
    admin.button("Add a stop word").press("Enter")
    page.keyboard.type("\\n Sam:")
    for label, text in (
        ("Model repo", "acme/nothing"),
        ("Max input tokens", "256"),
        ("Max output tokens", "12"),
        ("Best of", "2"),
    ):
        page.get_by_label(label).fill(text)
    admin.sees(f"{HTML} Mara keeps", "#preview")
    admin.button("Check the repo").press("Enter")
    expect(field(admin, "model_repo").locator(".error")).to_contain_text("acme/nothing")
    expect(page.get_by_label("Model repo")).to_be_focused()
    page.get_by_label("Model repo").fill(tiny.name)
    page.get_by_label("Model name").fill(HTML + "W" * 100)
    admin.button("Check the repo").press("Enter")
    admin.sees("The repo can be served.", "#summary")
    admin.look("form-ready")
    with stack.before_insert("slipway_stages", "IF NEW.name = 'preflight' THEN RAISE 'an injected fault'; END IF"):
        admin.button("Submit").dblclick()
        admin.sees("at preflight: the platform's fault")
    asked = stack.client.report(LONG_ID).submission
    assert (asked.generation_params.stopping_words, asked.formatter.memory_template) == (
        ("User:", "\n Sam:"),
        f"{HTML} {{memory}}\t\n",
    )
    assert len(stack.client.runs(developer=HTML).runs) == 2


def a_failure_is_retried_seen_queueing_cancelled_and_redeployed(stack, admin, reader):
    stack.end(Started(dag_id="deploy_submission", run_id=stack.client.report(LONG_ID).run_id))
    admin.open("?outcome=failed")
    admin.follow(LONG_ID)
    admin.sees("torndown", "h1")
    admin.look("failed")
    with stack.node_full():
        admin.confirm("Retry")
        admin.sees("The inspector is queued for a node")
        admin.look("queued")
        reader.open(PAGE)
        expect(reader.button("Cancel run")).to_be_disabled()
        reader.leave()
        admin.confirm("Cancel run", "cancellation")
    admin.sees("Cancelled at inspect")
    expect(admin.page.locator("main")).not_to_contain_text("fault")
    admin.look("cancelled")
    admin.confirm("Redeploy", "redeploy")
    admin.sees("It passed the gate")
    admin.page.get_by_role("link", name=re.compile("try 1$")).first.press("Enter")
    admin.sees("at preflight: the platform's fault")
    admin.look("first-try")


def a_chat_streams_survives_updates_and_failures_and_starts_again(stack, admin):
    page, message = admin.page, admin.page.get_by_label("Message", exact=True)
    admin.open(PAGE)

    def say(text):
        message.fill(text)
        message.press("Enter")

    with page.expect_request(re.compile("chat/stream$")):
        say(HTML)
    page.get_by_text("The prompt that it got").press("Enter")
    admin.sees(f"Sam: {HTML}<|im_end|>", ".prompt")
    with serving(lambda exchange: exchange.reply(500, "broken")) as url, stack.readdressed(LONG_ID, url):
        say("Still there?")
        admin.sees("answered 500", "#chat .error")
    expect(message).to_have_value("Still there?")
    page.get_by_label("Wait for the best").check()
    message.press("Enter")
    page.get_by_text("All 2 candidates").press("Enter")
    admin.button("Scale").focus()
    for _ in range(2):
        with page.expect_response(page.url):
            pass
    expect(admin.button("Scale")).to_be_focused()
    admin.look("deployed")
    page.reload()
    expect(page.locator(".turn.user")).to_have_text([HTML, "Still there?"])
    admin.log_in("viewer")
    admin.open(PAGE)
    say("Mine")
    page.get_by_text("The prompt that it got").wait_for()
    expect(page.locator(".turn.user")).to_have_text(["Mine"])
    assert "Still there?" not in page.evaluate("JSON.stringify(sessionStorage)")
    admin.log_in("admin")
    admin.open(PAGE)
    say("Back")
    expect(page.locator(".turn.user")).to_have_text(["Back"])
    admin.button("Start again").press("Enter")
    expect(page.locator(".turn")).to_have_count(0)
    assert page.locator(".exact").first.text_content() == f"{HTML} {{memory}}\t\n"
    expect(page.locator(".exact").first.locator(".space, .tab, .newline")).to_have_count(5)


def test_what_is_done_before_a_pages_scripts_arrive_is_not_lost(admin, deployed):
    page = admin.page
    with admin.opening("submissions/smollm2_v1"):
        page.get_by_text("Logs", exact=True).press("Enter")
        page.get_by_label("Message", exact=True).press_sequentially("Early\n")
    admin.sees("[pod] Ready after", "#logs")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Early")
    with admin.opening("new"):
        page.get_by_label("Model repo").press_sequentially("acme/early\n")
    admin.sees("The fields are right.", "#summary")
    expect(page.get_by_label("Model repo")).to_have_value("acme/early")


def it_is_scaled_promoted_compared_and_rolled_back(stack, admin):
    page = admin.page
    admin.open(PAGE)
    admin.button("Scale").press("Enter")
    page.get_by_label("Most replicas").fill("2")
    admin.button("Confirm").dblclick()
    admin.sees("The scaling is done.", "#requested")
    admin.sees("1 to 2")
    assert stack.airflow("GET", "dags/scale_submission/dagRuns", run_id_pattern=LONG_ID)["total_entries"] == 1
    admin.button("Promote").press("Enter")
    page.get_by_role("combobox", name="Endpoint").fill("chat")
    admin.look("confirming")
    admin.button("Confirm").press("Enter")
    admin.sees("The promotion is done.", "#requested")
    admin.follow("chat")
    admin.sees(f"It points to {LONG_ID}")
    admin.confirm("Roll back", "rollback")
    admin.sees("It points to smollm2_v1")
    admin.look("endpoint")

    admin.open(f"compare?a={LONG_ID}&b={LONG_ID}")
    page.get_by_label("Reward model of").select_option(LONG_ID)
    admin.button("Compare").press("Enter")
    admin.sees("There is no reward model", "#error")
    page.get_by_label("Reward model of").select_option("smollm2_v1")
    page.get_by_role("spinbutton", name="Conversations").fill("3")
    admin.button("Compare").press("Enter")
    admin.sees("No winner", "#result")
    expect(page.locator("#rounds tbody tr")).to_have_count(3)
    admin.look("compare")
    admin.leave()


def a_reader_sees_everything_and_is_told_why_they_cannot_act(reader):
    for path, buttons in ((PAGE, 5), ("endpoints", 1), ("endpoints/chat", 5)):
        reader.open(path)
        reader.sees("may look at this, but not trigger")
        expect(reader.page.locator("#top .actions button:disabled")).to_have_count(buttons)
        expect(reader.page.locator("#top .actions button:enabled")).to_have_count(0)
        reader.look(path.replace("/", "-")[:14])
    for path, said in (
        ("", HTML),
        ("usage", HTML),
        ("runs", HTML),
        ("compare", "Model A"),
        (f"{PAGE}/logs", "[pod] Ready after"),
    ):
        reader.open(path)
        reader.sees(said)
        if path in ("", "usage"):
            reader.look(path or "list")
    reader.open("usage")
    with reader.page.expect_download() as download:
        reader.follow("Download CSV")
    assert HTML in download.value.path().read_text("utf-8-sig")
    reader.open("submissions/smollm2_v1")
    reader.page.get_by_label("Message", exact=True).fill("How long do storms last out here?")
    reader.button("Send").press("Enter")
    reader.sees("The prompt that it got", "#chat")
    reader.look("real-model")
    reader.leave()


def it_is_ended_behind_an_endpoint_only_by_force_and_the_endpoint_is_deleted(stack, admin):
    page = admin.page
    admin.open(PAGE)
    admin.button("Deactivate").press("Enter")
    stack.succeed(stack.client.promote(LONG_ID, "spare"))  # By someone else, while the dialog is open.
    admin.button("Confirm").press("Enter")
    admin.sees("Things have changed since you opened this", "dialog[open]")
    page.keyboard.press("Escape")
    admin.sees("Endpoint spare")
    expect(page.locator("#deactivate-dialog [name=force]")).to_be_attached()
    admin.button("Deactivate").press("Enter")
    page.get_by_role("checkbox", name="End it anyway").check()
    admin.button("Confirm").press("Enter")
    admin.sees("The deactivation is done.", "#requested")
    expect(page.get_by_label("Message", exact=True)).to_be_hidden()
    admin.look("inactive")
    admin.open("endpoints/spare")
    admin.sees("which is inactive")
    admin.confirm("Delete", "deletion")
    admin.open(PAGE)
    admin.confirm("Tear down", "teardown")
    admin.sees("torndown", "h1")
