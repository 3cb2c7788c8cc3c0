from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from slipway.chat.formatter import preset
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports
from slipway.ledger.submissions import admission, submission_queries
from slipway.settings import Settings
from slipway.submission.intake.validate import validate
from slipway.submission.model import Submission
from slipway.submission.resubmit import resubmission_conf
from tests.support.ledger import SETTINGS, admit, clean_up, code_of, deploy, fail, new_run, withdraw


def test_runs_that_arrive_together_get_distinct_ids_within_their_quota(ledger):
    def attempt(_):
        try:
            return admit(ledger, Settings(max_live_per_developer=7), developer_uid="ann").submission_id
        except SlipwayError as error:
            return error.code

    with ThreadPoolExecutor(10) as pool:
        found = sorted(pool.map(attempt, range(10)))
    assert found == [f"acme-chat_v{n}" for n in range(1, 8)] + [Code.QUOTA_EXCEEDED] * 3
    assert admit(ledger, Settings(max_live_per_developer=7), developer_uid="bob").submission_id == "acme-chat_v8"
    assert code_of(lambda: admit(ledger, Settings(max_live=8))) is Code.NO_CAPACITY


def test_ids_that_differ_only_in_punctuation_get_different_services(ledger):
    names = {
        submission_queries.live_submission(ledger, admit(ledger, submission_id=each)).service_name
        for each in ("a_v1", "a-v1", "A.v1")
    }
    assert len(names) == 3


def test_defaults_are_pinned_and_only_the_same_content_may_take_an_id_again(ledger):
    first = admit(ledger, submission_id="x")
    clean_up(ledger, fail(ledger, first))
    assert code_of(lambda: admit(ledger, submission_id="x", profile="fp8")) is Code.DUPLICATE_SUBMISSION
    stored = reports.submission_report(ledger, "x").submission
    again = admit(ledger, Settings(default_reward_repo="new/default"), **dict(stored))
    assert submission_queries.live_submission(ledger, again).content.reward_repo is None
    assert reports.run_report(ledger, first.run_id).failure.code is Code.TOO_SLOW
    assert code_of(lambda: admission.readmit(ledger, first, SETTINGS)) is Code.CANCELLED


def test_a_refused_duplicate_that_is_cleared_does_not_revive_what_was_torn_down_since(ledger):
    original, duplicate = deploy(ledger, admit(ledger, submission_id="x")), new_run(ledger)
    again = partial(
        admission.admit, ledger, duplicate, Submission(model_repo="acme/chat", submission_id="x"), (), SETTINGS
    )
    assert code_of(again) is Code.DUPLICATE_SUBMISSION
    clean_up(ledger, withdraw(ledger, original))
    assert code_of(again) is Code.CANCELLED


def test_a_resubmit_starts_from_what_was_asked_and_takes_todays_defaults(ledger):
    then = Settings(max_latency_s=9, default_reward_repo="old/reward")
    row = submission_queries.live_submission(ledger, admit(ledger, then, profile="fp8"))
    now = Settings(max_latency_s=3, default_reward_repo="new/reward")
    asked = validate(resubmission_conf(row.asked, {"formatter": "chatml"}, now, keep_developer=False), now).accepted()
    pinned = submission_queries.live_submission(ledger, admit(ledger, now, **dict(asked))).content
    assert (row.content.max_latency_s, row.content.reward_repo) == (9, "old/reward")
    assert (pinned.max_latency_s, pinned.reward_repo, pinned.profile) == (3, "new/reward", "fp8")
    assert pinned.reward_formatter == preset("chatml")


def test_a_default_formatter_is_pinned_for_a_redeploy_and_not_for_a_resubmit(ledger):
    ticket, now = (
        admit(ledger, Settings(default_formatter="chatml"), submission_id="x"),
        Settings(default_formatter="native"),
    )
    row = submission_queries.live_submission(ledger, ticket)
    clean_up(ledger, fail(ledger, ticket))
    assert submission_queries.live_submission(
        ledger, admit(ledger, now, submission_id="x")
    ).content.formatter == preset("chatml")
    assert (
        validate(resubmission_conf(row.asked, {}, now, keep_developer=False), now)
        .accepted()
        .with_defaults(now)
        .formatter.native
    )


@pytest.mark.parametrize("given", ["asked", "content"])
def test_a_redeploy_keeps_its_pins_and_is_not_refused_when_the_defaults_have_changed(ledger, given):
    ticket = admit(ledger, Settings(max_latency_s=9, default_reward_repo="old/reward"))
    row = submission_queries.live_submission(ledger, ticket)
    clean_up(ledger, fail(ledger, ticket))
    now = Settings(max_latency_s=3, default_reward_repo="new/reward")
    conf = getattr(row, given).model_dump(mode="json") | {"submission_id": row.id}
    again = admission.validate_conf(ledger, conf, now).accepted()
    assert submission_queries.live_submission(ledger, admit(ledger, now, **dict(again))).content == row.content
    assert not admission.validate_conf(ledger, conf | {"submission_id": "another_v1", "max_latency_s": 9}, now).ok


def test_a_limit_that_was_left_to_the_model_is_not_the_same_as_one_that_equals_a_default(ledger):
    clean_up(ledger, fail(ledger, admit(ledger, submission_id="x")))
    limited = {"generation_params": {"max_input_tokens": 1024}}
    assert code_of(lambda: admit(ledger, submission_id="x", **limited)) is Code.DUPLICATE_SUBMISSION
    content = submission_queries.live_submission(ledger, admit(ledger, submission_id="x")).content
    assert (content.formatter, content.generation_params.given) == (None, {})
