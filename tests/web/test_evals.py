"""Suites and their results, through the routes, the command and the pages."""

import pytest

from slipway.client import Client, SlipwayError
from slipway.core.dags import EVAL_DAG
from slipway.evaluation.suites.results import EvalRequest
from slipway.ledger.evals import evaluations
from slipway.provider import evals
from slipway.provider.hooks import PlatformHook
from tests.support.commands import run, slipway_json
from tests.support.evals import Pupils, sums
from tests.support.ledger import SETTINGS, admit, change_endpoint, deploy, new_run


@pytest.fixture(scope="module")
def tested(site, tmp_path_factory):
    """Ada's `after` has lost 110 of the 130 cases that `before` knows, at an endpoint that requires them."""
    (file := tmp_path_factory.mktemp("suite") / "sums.jsonl").write_bytes(sums(130))
    code, added = slipway_json("evals", "add", "sums", file, env=site.env_as("ada"))
    assert (code, added["name"], added["cases"], len(added["digest"])) == (0, "sums", 130, 64)
    pupils, greedy = Pupils(before=130, after=20), {"generation_params": {"temperature": 0}}
    for name in pupils.knows:
        deploy(site.ledger, admit(site.ledger, user="ada", submission_id=name, **greedy))
        site.door.stub(name, pupils)
    change_endpoint(site.ledger, "promote", "quiz", "before", user="ada")
    change_endpoint(site.ledger, "require_evals", "quiz", evals=["sums"], user="ada")
    request = EvalRequest(submission_id="after", suite="sums", against="quiz")
    ticket, job = evaluations.open_request(site.ledger, new_run(site.ledger, EVAL_DAG, "ada"), request, SETTINGS)
    evaluations.record(site.ledger, ticket, job, evals.evaluate(PlatformHook(), job, "ada", lambda: False))
    change_endpoint(site.ledger, "promote", "quiz", "after", user="ada", skip_evals=["sums"])
    return ticket, site.client.evaluations("after")[0]


@pytest.mark.parametrize(
    ("user", "role", "is_shown"), [("ada", "USER", True), ("admin", "ADMIN", True), ("eve", "USER", False)]
)
def test_everyone_sees_scores_and_only_the_owner_and_admins_see_cases_and_replies(site, tested, user, role, is_shown):
    ticket, found = tested
    own = "submissions/after"
    with_texts = [own, f"{own}/evals?evaluation={found.id}", f"api/{own}/evals", f"api/runs/{ticket.run_id}/evals"]
    with site.http_as(user, role) as http:
        for path in (*with_texts, f"api/{own}/evals/cases?evaluation={found.id}"):
            text = http.get(f"/slipway/{path}").raise_for_status().text
            assert ("21 + 1?" in text, "after does not know" in text) == (is_shown, is_shown), path
            assert "api/" in path or ("15.4%" in text and "<b>after" not in text)
        for path in (f"api/{own}", f"api/runs/{ticket.run_id}", "endpoints/quiz"):
            text = http.get(f"/slipway/{path}").raise_for_status().text
            assert ("21 + 1?" in text, "does not know" in text, "0.153846" in text or "15.4%" in text) == (
                False,
                False,
                True,
            )
        assert ("sums" in http.get("/slipway/evals").text) == is_shown


def test_every_flipped_case_can_be_reached_with_both_replies(site, admin, tested):
    _, found = tested
    cases = list(site.client.cases(found))
    assert [(each.reply, each.against_reply) for each in cases[19:21]] == [
        ("21", "21"),
        ("<b>after does not know", "22"),
    ]
    assert ([each.case for each in cases], found.got_worse) == (list(range(1, 131)), 110)
    first, second = (
        admin.get(
            "/slipway/submissions/after/evals", params={"evaluation": found.id, "flipped": True, "after": after}
        ).text
        for after in (0, 120)
    )
    assert (first.count("does not know"), second.count("does not know"), "after=120" in first) == (100, 10, True)


def test_an_endpoint_shows_its_versions_scores_in_order_and_what_was_skipped(site, admin, tested):
    text = admin.get("/slipway/endpoints/quiz").text
    assert text.index("100.0%") < text.index("15.4%") < text.index("skipped sums")
    assert "skipped sums" in run("slipway", "endpoints", "quiz", env=site.env_as("eve")).stdout
    assert "21 + 1?" in run("slipway", "evals", "show", "after", env=site.env_as("ada")).stdout


def test_a_suite_may_be_larger_than_any_other_body_and_a_bad_one_changes_nothing(site, tested):
    large = b"input,expected\n" + f"{'word ' * 1000},b\n".encode() * 300
    with Client(site.url, token=site.token_as("ada")) as ada:
        first = ada.add_suite("large", large, "a.csv")
        with pytest.raises(SlipwayError, match="Line 302"):
            ada.add_suite("large", large + b"c,\n", "a.csv")
        assert first in ada.suites()
        assert (ada.remove_suite("large").cases, [each.name for each in ada.suites()]) == (300, ["sums"])


def test_a_suite_is_added_and_its_results_are_read_in_a_browser(site, tested, visitor, tmp_path):
    (file := tmp_path / "notes.csv").write_text("input,expected,note\na,b,c\n")
    page = (ada := visitor("ada")).page
    ada.open("evals")
    page.click("#add")
    page.fill("[name=name]", "notes")
    page.set_input_files("[name=file]", file)
    page.click("#add-dialog .primary")
    page.wait_for_selector("#row-notes")
    assert page.inner_text("#file-warnings") == "Not used: note."
    for name, path in (("suites", "evals"), ("scores", "submissions/after"), ("endpoint-scores", "endpoints/quiz")):
        ada.open(path)
        ada.look(name)
