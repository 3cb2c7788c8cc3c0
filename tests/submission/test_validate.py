import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.formatter import PRESETS, Formatter, preset
from slipway.submission.generation import GenerationParams
from slipway.submission.intake.validate import validate, validate_file
from slipway.submission.model import Policy, Profile, Submission
from slipway.submission.resubmit import resubmission_conf
from tests.support.cases import CASES, case

POLICY = Policy()
TOKEN = "hf_" + "aB3" * 12


def judge(**conf):
    return validate({"model_repo": "acme/chat"} | conf, POLICY)


def judge_case(name):
    return validate_file((CASES / name).read_bytes(), POLICY)


@pytest.mark.parametrize("name", ["chatml.json", "with-reward.json"])
def test_an_old_record_is_taken_as_it_is(name):
    found = judge_case(name)
    assert (found.ok, found.warnings) == (True, ())


def test_a_wrong_placeholder_is_refused_with_what_is_allowed_and_still_gets_its_warnings():
    found = judge_case("bad-placeholder.json")
    [error] = found.errors
    assert (error.code, error.field) == ("invalid_submission", "formatter.response_template")
    assert "{prompt}" in error.message
    assert "{bot_name}, {user_name}" in error.message
    assert {warning.code for warning in found.warnings} == {"backslash_before_newline"}


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("pasted-stop-words", ["\n", "</s>", "####", "Bot:", "User:", "You:", "<|im_end|>", "<|eot_id|>", "Me:"]),
        ("quoted-stop-words", ["Me:", "</s>", "####", "You:", "Bot:", "User:", "\n"]),
    ],
)
def test_pasted_stop_words_are_kept_and_replies_stop_at_those_that_were_meant_too(name, meant):
    found = judge_case(f"{name}.json")
    given, words = case(name)["generation_params"]["stopping_words"], found.submission.generation_params.stopping_words
    assert (list(words[: len(given)]), set(words)) == (given, {*given, *meant})
    assert json.dumps(meant) in found.warnings[0].message


def test_a_record_copied_from_the_page_is_the_same_as_its_json():
    assert judge_case("copied-from-page.txt") == judge_case("quoted-stop-words.json")


def test_the_presets_are_those_of_the_old_records():
    assert preset("pygmalion") == Formatter(**case("quoted-stop-words")["formatter"])
    assert preset("chatml") == Formatter(**case("chatml")["formatter"])
    assert all(judge(formatter=name).warnings == () for name in PRESETS)


def test_every_error_is_reported_at_once_with_its_field():
    found = judge(temprature=1, top_p=0, best_of=65, profile="q4", formatter={"bot_template": "{x}"}, max_latency_s=9)
    by_field = {error.field: error.message for error in found.errors}
    assert by_field.keys() == {
        *("temprature", "generation_params.top_p", "generation_params.best_of"),
        *("profile", "formatter.bot_template", "max_latency_s"),
    }
    assert "Did you mean temperature?" in by_field["temprature"]


@pytest.mark.parametrize(
    "template", ["{bot_name.__class__}", "{bot_name[0]}", "{bot_name!r}", "{bot_name:>99}", "{}", "{0}", "{", "}"]
)
def test_a_template_takes_bare_names_only(template):
    assert [error.field for error in judge(response_template=template).errors] == ["formatter.response_template"]


@pytest.mark.parametrize("value", [True, "nan", float("inf"), "warm", [1], -0.1, 2.1, 10**400])
def test_a_temperature_that_is_no_number_in_range_is_refused(value):
    assert [error.field for error in judge(temperature=value).errors] == ["generation_params.temperature"]


@pytest.mark.parametrize("blank", [None, ""])
def test_what_a_form_sends_for_untouched_boxes_means_the_defaults(blank):
    names = {*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields} - {"model_repo"}
    assert judge(**dict.fromkeys(names, blank)) == judge()


def test_numbers_booleans_and_lists_may_come_as_text():
    typed = judge(top_k=" 5 ", temperature="0.5", truncate_by_message="TRUE", stopping_words='["\\n", "a"]')
    assert typed == judge(top_k=5, temperature=0.5, truncate_by_message=True, stopping_words=["\n", "a"])
    assert typed.submission.formatter is None  # That alone does not choose five templates.
    assert typed.submission.with_formatter(preset(), POLICY).formatter.truncate_by_message


def test_a_template_may_be_empty_and_stop_words_may_be_none():
    formatter = case("chatml")["formatter"] | {"memory_template": ""}
    submission = judge(formatter=formatter, stopping_words=[]).submission
    assert (submission.formatter.memory_template, submission.generation_params.stopping_words) == ("", ())


def test_a_value_given_both_ways_must_agree():
    assert judge(top_k="5", generation_params={"top_k": 5}).ok
    assert [error.field for error in judge(top_k=6, generation_params={"top_k": 5}).errors] == [
        "generation_params.top_k"
    ]


def test_a_template_at_the_top_level_replaces_its_presets():
    formatter = judge(formatter="chatml", response_template="Go:").submission.formatter
    assert formatter == preset("chatml").model_copy(update={"response_template": "Go:"})


@pytest.mark.parametrize(
    ("typed", "revision"),
    [
        (" acme / chat\n", "main"),
        ("https://huggingface.co/acme/chat/", "main"),
        ("hf.co/acme/chat?library=transformers", "main"),
        ("https://huggingface.co/acme/chat/tree/v1.0", "v1.0"),
        ("https://huggingface.co/acme/chat/blob/refs%2Fpr%2F3/config.json", "refs/pr/3"),
    ],
)
def test_a_repo_may_be_pasted(typed, revision):
    submission = judge(model_repo=typed).submission
    assert (submission.model_repo, submission.model_revision) == ("acme/chat", revision)


@pytest.mark.parametrize("typed", ["/srv/model", "./model", "../a/b", "~/m", "C:\\m", "file:///m", "a/b/c", "-x/y"])
def test_a_path_is_never_a_repo(typed):
    assert [error.field for error in judge(model_repo=typed).errors] == ["model_repo"]


@pytest.mark.parametrize(
    ("conf", "code"),
    [
        ({"stopping_words": ["a", ""]}, "empty_stop_word"),
        ({"formatter": {"bot_template": "{message}"}}, "missing_template"),
        ({"bot_template": "{message}"}, "missing_template"),
        ({"reward_formatter": "chatml"}, "unused_field"),
    ],
)
def test_a_probable_mistake_is_a_warning(conf, code):
    found = judge(**conf)
    assert (found.ok, [warning.code for warning in found.warnings]) == (True, [code])


@pytest.mark.parametrize(
    "conf",
    [
        {"hf_token": "hunter2"},
        {TOKEN: 1},
        {"model_name": f"mine {TOKEN}"},
        {"generation_params": {"stopping_words": [TOKEN]}},
        {"model_repo": "https://me:hunter2@huggingface.co/acme/chat"},
    ],
)
def test_a_credential_is_refused_and_never_repeated(conf):
    said = judge(top_k="wrong too", **conf).model_dump_json()
    assert "Revoke" in said
    assert TOKEN not in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("conf", "limit"),
    [
        ({"model_name": "x" * 300_000}, "256 KiB"),
        ({"stopping_words": ["x"] * 100_000}, "256 items"),
        ({"stopping_words": ["x"] * 65}, "at most 64"),
        ({"x": json.loads("[" * 20 + "]" * 20)}, "8 levels"),
        ({"stopping_words": ["\0"]}, "NUL"),
        ({"stopping_words": ["\ud800"]}, "surrogate"),
    ],
)
def test_input_past_a_limit_is_refused_with_the_limit(conf, limit):
    assert limit in judge(**conf).errors[0].message


def test_the_platforms_reward_model_is_a_default():
    policy = Policy(default_reward_repo="acme/reward", default_reward_formatter=preset("vicuna"))
    taken = judge().submission.with_defaults(policy)
    assert (taken.reward_repo, taken.reward_formatter, taken.max_latency_s) == ("acme/reward", preset("vicuna"), 4)
    own = judge(reward_repo="me/mine", formatter="pygmalion").submission.with_defaults(policy)
    assert (own.reward_repo, own.reward_formatter) == ("me/mine", preset("pygmalion"))


def resubmitted(submission, changes, keep_developer=False):
    return resubmission_conf(submission, changes, POLICY, keep_developer=keep_developer)


def test_a_resubmit_has_no_endpoint_or_developer_unless_it_says_so_and_leaves_open_what_was_open():
    before = judge(endpoint="chat", developer_uid="ada").submission
    after = validate(resubmitted(before, {"temperature": "1.2"}), POLICY).submission
    assert (after.endpoint, after.developer_uid, after.formatter) == (None, None, None)
    assert after.generation_params.given == {"temperature": 1.2}
    after = validate(resubmitted(before, {"endpoint": "chat"}, keep_developer=True), POLICY).submission
    assert (after.endpoint, after.developer_uid) == ("chat", "ada")


def test_changes_are_laid_over_a_submission_however_they_are_written():
    before = judge(formatter="chatml", top_k=7, model_revision="old").submission.named("acme-chat_v1")
    changes = {"best_of": "2", "generation_params": {"top_p": 0.5}, "bot_template": "{message}", "model_repo": "a/b"}
    after = validate(resubmitted(before, changes), POLICY).submission
    assert after.generation_params == GenerationParams(top_k=7, best_of=2, top_p=0.5)
    assert after.formatter == preset("chatml").model_copy(update={"bot_template": "{message}"})
    assert (after.submission_id, after.model_name, after.model_revision) == (None, None, "main")
    assert validate(resubmitted(before, {"formatter": "gemma"}), POLICY).submission.formatter == preset("gemma")


KEYS = st.sampled_from([*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields, "conf"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["chatml", "a/b", "1", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_conf_gets_a_verdict_and_what_is_accepted_is_stable(conf):
    found = judge(**conf)
    assert found.ok == (found.submission is not None)
    if found.ok:
        dumped = found.submission.model_dump(mode="json")
        assert validate(dumped, POLICY).submission.model_dump(mode="json") == dumped


def test_a_record_from_the_old_api_is_accepted_without_what_that_added():
    record = case("from-the-old-api")
    own = {key: value for key, value in record.items() if key in Submission.model_fields}
    found = validate(record, POLICY)
    assert found.submission == validate(own, POLICY).submission
    assert ["logs, platform, safety_score" in warning.message for warning in found.warnings] == [True]
    assert validate({"conf": record | {"logs": record["logs"] * 5}}, POLICY).ok
    assert "Revoke" in validate(record | {"logs": ["hf_" + "a" * 34]}, POLICY).errors[0].message


@given(
    st.sampled_from(
        [*Submission.model_fields, *GenerationParams.model_fields, *Formatter.model_fields, *Profile, *PRESETS]
    ),
    st.data(),
)
def test_a_misspelt_field_profile_or_preset_gets_the_right_spelling(word, data):
    place = data.draw(st.integers(1, len(word) - 1))
    typed = data.draw(st.sampled_from([word[:place] + "-" + word[place:], word.upper() + "s", word + word[-1]]))
    conf = {"profile": typed} if word in list(Profile) else {"formatter": typed} if word in PRESETS else {typed: "x"}
    [error] = judge(**conf).errors
    assert f"Did you mean {word}?" in error.message


def test_a_new_model_repo_does_not_keep_the_old_adapters_base():
    before = judge(base_repo="acme/base", base_revision="v1").submission
    for changes, base in (({"model_repo": "a/b"}, None), ({"base_repo": "a/c"}, "a/c")):
        after = validate(resubmitted(before, changes), POLICY).submission
        assert (after.base_repo, after.base_revision) == (base, None)


@pytest.mark.parametrize(
    ("words", "warned"), [("User:, Sam:", True), (["a,b"], True), (["User:", "Sam:"], False), (",", False)]
)
def test_stop_words_that_were_typed_with_commas_between_them_get_a_warning(words, warned):
    found = validate({"model_repo": "a/b", "stopping_words": words}, Policy())
    assert [warning.code for warning in found.warnings] == ["joined_stop_words"] * warned


@pytest.mark.parametrize(
    "conf", [{"endpoint": "Chat"}, {"min_replicas": 9}, {"min_replicas": -1}, {"max_replicas": 1, "min_replicas": "2"}]
)
def test_a_wrong_endpoint_or_count_of_replicas_is_refused_at_its_field(conf):
    assert [error.field for error in validate({"model_repo": "a/b"} | conf, Policy()).errors] == [next(iter(conf))]
