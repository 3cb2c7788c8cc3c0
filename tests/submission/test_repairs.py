"""What has one clear meaning is repaired, with a warning. What has not is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.formatter import preset
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy


def judge(**conf):
    return validate({"model_repo": "a/b"} | conf, Policy())


@pytest.mark.parametrize(
    ("given", "added", "code"),
    [
        (["\\n"], ["\n"], "typed_newline"),
        ("\\r\\nUser:", ["\nUser:"], "typed_newline"),
        ("User:, Sam:", ["User:", "Sam:"], "joined_stop_words"),
        (["\\n, </s>, ###"], ["\n", "</s>", "###"], "joined_stop_words"),
        (["'User:', 'Sam:'"], ["User:", "Sam:"], "joined_stop_words"),
        (["User:,", "Sam:"], ["User:"], "pasted_stop_words"),
        (["'END',", "'STOP'"], ["END", "STOP"], "pasted_stop_words"),
    ],
    ids=str,
)
def test_the_stop_words_that_were_meant_are_added(given, added, code):
    found = judge(stopping_words=given)
    assert found.submission.generation_params.stopping_words == (
        *([given] if isinstance(given, str) else given),
        *added,
    )
    assert [warning.code for warning in found.warnings] == [code]


@pytest.mark.parametrize("words", [["Well, then", "\n"], ["Sincerely,"], ['"quoted"'], [","], ['",', "\n"]], ids=str)
def test_a_list_of_plain_words_is_taken_as_it_is(words):
    found = judge(stopping_words=words)
    assert (list(found.submission.generation_params.stopping_words), found.warnings) == (words, ())


@pytest.mark.parametrize(
    ("typed", "code"), [("{message}\\n", "typed_newline"), ("{message}\\\n", "backslash_before_newline")]
)
def test_a_template_gets_the_line_end_that_was_meant(typed, code):
    found = judge(formatter="chatml", user_template=typed)
    assert (found.submission.formatter.user_template, [each.code for each in found.warnings]) == ("{message}\n", [code])


def test_missing_templates_come_from_the_preset_that_has_the_others():
    found = judge(formatter={"user_template": preset("llama3").user_template})
    assert (found.submission.formatter, found.warnings[0].code) == (preset("llama3"), "missing_template")


@pytest.mark.parametrize(
    ("conf", "field"),
    [
        ({"user_template": "{user_name}"}, "formatter.user_template"),
        ({"formatter": "chatml", "bot_template": "{{message}}"}, "formatter.bot_template"),
        ({"formatter": preset().templates() | {"user_template": ""}}, "formatter.user_template"),
        ({"reward_repo": "a/c", "reward_formatter": {"bot_template": "Bot"}}, "reward_formatter.bot_template"),
        ({"formatter": {"user_template": "<|user|>{message}<|end|>"}}, "formatter"),
        ({"stopping_words": "END, STOP"}, "generation_params.stopping_words"),
    ],
    ids=str,
)
def test_what_has_no_clear_meaning_is_refused(conf, field):
    assert [error.field for error in judge(**conf).errors] == [field]


MISTYPED = st.lists(
    st.sampled_from(["\\", "n", "r", "\n", ",", " ", "'", '"', "User:", "a"]), min_size=1, max_size=6
).map("".join)


@given(st.lists(MISTYPED, max_size=3), MISTYPED)
def test_a_repair_loses_no_stop_word_and_what_it_gives_needs_no_further_one(words, text):
    once = judge(formatter="chatml", response_template=text, stopping_words=words).submission
    again = judge(**once.model_dump(mode="json"))
    assert set(words) <= set(once.generation_params.stopping_words)
    assert again.submission == once
