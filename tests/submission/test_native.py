"""`formatter: native`, its variables, and the platform's default formatter."""

import pytest

from slipway.chat.formatter import preset
from slipway.settings import Settings
from slipway.submission.intake.validate import validate, validate_file
from slipway.submission.model import Policy, Submission
from slipway.submission.resubmit import resubmission_conf

NATIVE_BY_DEFAULT = Policy(default_formatter=preset("native"))


def judge(**conf):
    return validate({"model_repo": "a/b"} | conf, Policy())


def test_a_native_submission_keeps_five_templates_and_can_be_sent_back():
    submission = judge(formatter=" Native").submission
    dumped = submission.model_dump(mode="json")
    assert dumped["formatter"].items() >= (preset().templates() | {"native": True}).items()
    assert {judge(**dumped).submission} == {submission}


@pytest.mark.parametrize(
    "given",
    ["{thinking: false, effort: low, budget: 512}", """'{"thinking": false, "effort": "low", "budget": 512}'"""],
)
def test_variables_have_their_types_however_they_are_written_and_thinking_stays_off(given):
    found = validate_file(f"model_repo: a/b\nformatter: native\nchat_template_kwargs: {given}".encode(), Policy())
    assert found.submission.chat_template_kwargs == {
        "enable_thinking": False,
        "thinking": False,
        "effort": "low",
        "budget": 512,
    }
    assert found.warnings == ()


@pytest.mark.parametrize(
    "kwargs",
    [{"messages": "x"}, {"a b": 1}, {"a": [1]}, {"a": "x" * 5000}, {"enable_thinking": "hm"}, "x", [1]],
    ids=lambda each: str(each)[:20],
)
def test_wrong_variables_are_refused(kwargs):
    assert [error.field for error in judge(formatter="native", chat_template_kwargs=kwargs).errors] == [
        "chat_template_kwargs"
    ]


def test_templates_cannot_be_mixed_with_native_and_variables_without_it_get_a_warning():
    assert [error.field for error in judge(formatter="native", response_template="Go:").errors] == ["formatter"]
    assert [each.code for each in judge(formatter="chatml", chat_template_kwargs={"a": 1}).warnings] == ["unused_field"]


def test_the_platforms_default_applies_only_where_none_was_given_and_again_at_a_resubmit(monkeypatch):
    monkeypatch.setenv("SLIPWAY_DEFAULT_FORMATTER", "native")
    assert Settings.load().default_formatter == preset("native")
    assert Submission(model_repo="a/b").with_defaults(Policy()).formatter is None
    for conf, is_native in (({}, True), ({"formatter": "pygmalion"}, False), ({"response_template": "Go:"}, False)):
        asked = judge(**conf).submission
        again = validate(
            resubmission_conf(asked, {"top_k": 1}, Policy(), keep_developer=False), NATIVE_BY_DEFAULT
        ).submission
        assert [each.with_defaults(NATIVE_BY_DEFAULT).formatter.native for each in (asked, again)] == [is_native] * 2
