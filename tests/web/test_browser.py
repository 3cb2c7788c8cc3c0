"""The pages of an installation in which nothing has run yet, in Chromium."""

import re

import pytest
from playwright.sync_api import expect


@pytest.fixture
def admin(visitor):
    return visitor("admin", "ADMIN")


def test_a_new_installation_says_what_to_do_on_each_page(admin):
    for path, said in (
        ("", "No submissions yet"),
        ("runs", "No runs yet"),
        ("endpoints", "No endpoints yet"),
        ("arenas", "No arenas yet"),
        ("services", "No services yet"),
        ("keys", "No keys yet"),
        ("usage", "No GPU time"),
        ("compare", "Nothing is deployed"),
        ("new", "Name a repo"),
    ):
        admin.open(path)
        admin.sees(said)
        admin.look(f"empty-{path or 'submissions'}")


def test_the_form_sends_no_default_as_if_it_had_been_chosen(admin):
    page, words = admin.page, admin.page.get_by_label("Stop word", exact=True)

    def sent_after(change):
        with page.expect_request(re.compile("api/validate$")) as request:
            change()
        return request.value.post_data_json

    sent_after(lambda: admin.open("new"))
    assert sent_after(lambda: page.get_by_label("Model repo").fill("a/b")) == {
        "model_repo": "a/b",
        "generation_params": {},
    }
    expect(words).to_have_count(0)
    assert sent_after(lambda: page.locator("#formatter").select_option("chatml"))["generation_params"] == {}
    expect(words).to_have_value("\\n")
    assert sent_after(admin.button("Remove").click)["generation_params"] == {"stopping_words": []}


def test_each_kind_of_error_has_its_own_words(admin):
    admin.open("submissions/nothing")
    admin.sees("Not found", "h1")
    admin.look("not-found")
    admin.open("runs")
    admin.page.route("**/slipway/runs", lambda route: route.abort())
    admin.sees("Airflow does not answer", "#stale")
    admin.page.unroute("**/slipway/runs")
    admin.page.context.clear_cookies()
    admin.sees("your login has expired", "#stale")
    admin.page.reload()
    admin.sees("Log in again", "h1")
    expect(admin.page.locator("nav")).to_have_css("display", "flex")  # It is styled, though no file can be fetched.
    admin.look("login-expired")
