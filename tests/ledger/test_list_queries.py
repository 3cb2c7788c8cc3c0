from slipway.core.errors import Code
from slipway.ledger import list_queries
from slipway.ledger.runs import run_log
from slipway.reports.lists import Filters
from tests.support.ledger import admit, clean_up, deploy, fail, new_run, withdraw


def test_the_list_is_filtered_and_paged_and_a_search_is_text(ledger):
    for number in range(5):
        ticket = admit(ledger, developer_uid=f"dev{number % 2}", model_name=f"100%{number}" if number else "plain")
    fail(ledger, ticket)

    def versions(**query):
        return [
            int(row.submission_id[-1]) for row in list_queries.list_submissions(ledger, Filters(**query)).submissions
        ]

    assert versions(limit=2, cursor=list_queries.list_submissions(ledger, Filters(limit=2)).next_cursor) == [3, 2]
    assert (versions(developer="dev1"), versions(code=Code.TOO_SLOW), versions(status="failed")) == ([4, 2], [5], [5])
    assert (versions(search="%"), versions(search="PLA"), versions(search="' OR 1=1 --")) == ([5, 4, 3, 2], [1], [])


def test_an_outcome_outlives_the_teardown_and_runs_include_the_refused(ledger):
    clean_up(ledger, withdraw(ledger, deploy(ledger, admit(ledger, submission_id="passed", developer_uid="ada"))))
    first = fail(ledger, admit(ledger, submission_id="second-time"))
    clean_up(ledger, first)
    second = deploy(ledger, admit(ledger, submission_id="second-time"))
    clean_up(ledger, failed := fail(ledger, admit(ledger, submission_id="failed", developer_uid="ada")))
    admit(ledger, submission_id="pending")
    run_log.record_warnings(ledger, refused := new_run(ledger), (), {"developer_uid": "ada", "model_repo": "no repo"})
    fail(ledger, refused, Code.INVALID_SUBMISSION)

    def submissions(**query):
        return [row.submission_id for row in list_queries.list_submissions(ledger, Filters(**query)).submissions]

    def run_ids(**query):
        return [row.run_id for row in list_queries.list_runs(ledger, Filters(**query)).runs]

    assert (submissions(status="failed"), submissions(outcome="failed")) == ([], ["failed"])
    assert submissions(outcome="passed") == ["second-time", "passed"]
    assert run_ids(outcome="failed") == [refused.run_id, failed.run_id, first.run_id]
    assert run_ids(outcome="failed", developer="ada") == [refused.run_id, failed.run_id]
    assert (run_ids(search="NO REPO"), run_ids(status="deployed")) == ([refused.run_id], [second.run_id])
    assert len(run_ids()) == 6
    assert run_ids(limit=2, cursor=list_queries.list_runs(ledger, Filters(limit=2)).next_cursor) == [
        failed.run_id,
        second.run_id,
    ]
    assert submissions(
        before=list_queries.list_submissions(ledger, Filters(search="second")).submissions[0].created_at
    ) == ["passed"]
