import json

from hypothesis import given
from hypothesis import strategies as st

from slipway.submission.fields import form_fields
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy, Submission
from slipway.submission.resubmit import resubmission_conf
from slipway.web.pages.form import fill_form

KEYS = st.sampled_from([*form_fields(), *Submission.model_fields, "native", "odd"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=5)
    | st.sampled_from(["native", "chatml", "[1]", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=5) | VALUES)
def test_any_conf_fills_the_form_with_text(conf):
    for value in fill_form(conf).values.values():
        assert all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def test_wrong_values_stay_in_their_fields_and_what_has_no_field_is_shown_unless_it_is_a_credential():
    token = "hf_" + "a1" * 17
    conf = {
        "model_repo": "a b",
        "top_k": "many",
        "formatter": "chatlm",
        "profile": "w3",
        "temp": 0.5,
        "model_name": token,
    }
    values, left_out = filled = fill_form(conf)
    assert [values[name] for name in ("model_repo", "generation_params.top_k", "formatter", "profile")] == [
        "a b",
        "many",
        "chatlm",
        "w3",
    ]
    assert ["Revoke" in left_out[0].message, left_out[1].field, "It was 0.5" in left_out[1].message] == [
        True,
        "temp",
        True,
    ]
    assert token not in json.dumps(filled, default=str)


def test_a_submission_fills_the_form_with_what_was_asked_and_not_with_the_platforms_defaults():
    conf = {
        "model_repo": "a/b",
        "profile": "auto",
        "formatter": "native",
        "reward_formatter": {"bot_template": "{message}"},
    }
    values, left_out = fill_form(
        resubmission_conf(validate(conf, Policy()).accepted(), {}, Policy(), keep_developer=False)
    )
    assert [values[name] for name in ("profile", "formatter", "reward_formatter")] == ["auto", "native", "custom"]
    assert ("generation_params.stopping_words" in values, "max_latency_s" in values, left_out) == (False, False, [])
