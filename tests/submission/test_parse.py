import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from slipway.submission.intake.parse import parse_file
from slipway.submission.intake.validate import validate, validate_file
from slipway.submission.model import Policy
from tests.support.cases import CASES, case

RECORD = case("quoted-stop-words", model_name="Café")
FORMS = {
    "json": json.dumps(RECORD, indent=2, ensure_ascii=False),
    "yaml": yaml.safe_dump(RECORD, allow_unicode=True),
    "json with liberties": "// mine\n" + json.dumps(RECORD)[:-1] + ", // done\n}",
    "fenced": f"```json\n{json.dumps(RECORD)}\n```\n",
    "yaml from a web page": yaml.safe_dump(RECORD)
    .replace("model_repo: ", "model_repo:\xa0")
    .replace("  top", "\xa0\xa0top"),
    "python": repr(RECORD),
    "request body": json.dumps({"logical_date": None, "conf": RECORD}),
    "page": (CASES / "copied-from-page.txt").read_text().replace("name: example-quoted-stop-words", "name: Café"),
}


def read(text):
    return validate_file(text if isinstance(text, bytes) else text.encode(), Policy())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(form, line_end, encoding):
    found, clean = read(FORMS[form].replace("\n", line_end).encode(encoding)), validate(RECORD, Policy())
    assert found == clean


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *(("Windows-1252", name) for name in ("Café", "Niño", "à", "ação", "€5 “quoted”", "«é»", "½ °C ©", "Þór")),
        *(("Windows-1251", name) for name in ("Модель", "Привет, мир", "Україна")),
        *(("cp1250", "Dvořák"), ("cp932", "モデル"), ("gbk", "模型测试"), ("mac_roman", "Café")),
    ],
)
@pytest.mark.parametrize("rest", [{"model_repo": "a/b"}, case("chatml")], ids=["short", "long"])
def test_a_code_page_is_refused_by_that_cause_and_never_guessed(encoding, name, rest):
    found = read(json.dumps(rest | {"model_name": name}, ensure_ascii=False).encode(encoding))
    assert [("code page" in error.message, "UTF-8" in error.message) for error in found.errors] == [(True, True)]


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=40)


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans(), st.sampled_from(["}", ",}"]))
def test_any_text_in_unicode_comes_back_exactly(word, encoding, escaped, end):
    text = json.dumps({"model_repo": "a/b", "stopping_words": [word]}, ensure_ascii=escaped)[:-1] + end
    assert parse_file(text.encode(encoding)) == {"model_repo": "a/b", "stopping_words": [word]}


def test_what_looks_like_a_comment_or_a_stray_comma_inside_a_string_is_kept():
    words = ["a // b", ",]", '\\",}']
    assert read(
        json.dumps({"model_repo": "a/b", "stopping_words": words})
    ).submission.generation_params.stopping_words == tuple(words)


def test_yaml_scalars_stay_what_was_typed():
    submission = read("model_repo: a/b\nmodel_revision: 1.10\nstopping_words: [no, 007]").submission
    assert (submission.model_revision, submission.generation_params.stopping_words) == ("1.10", ("no", "007"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"model_repo": "a/b",\n?}', "line 2"),
        ('{"stopping_words": ["a" "b"]}', "not valid JSON"),
        ('{"top_k": 1, "top_k": 2}', "top_k is given twice"),
        ('{"top_k": 1, "top_k": 2,}', "top_k is given twice"),
        ("[" + "1," * 100_000 + "]", "4,096 commas"),
        ("top_k: 1\ntop_k: 2", "top_k is given twice"),
        ("a: [\nb", "line 2"),
        ("a: !!python/object/apply:os.getcwd []", "valid YAML"),
        ("[" * 100_000, "nested"),
        ("a: " + "[" * 5000, "nested"),
        (" " * 300_000, "256 KiB"),
        ("just words", "is an object"),
        ("a: &a [*a]", "nested"),
        ("k0: &k0 [x, x]\n" + "".join(f"k{n}: &k{n} [{f'*k{n - 1},' * 99}]\n" for n in range(1, 6)), "256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_file_is_refused_with_the_cause(text, cause):
    assert cause in read(text).errors[0].message


def test_yaml_merges_are_read_and_those_that_multiply_past_the_limit_are_refused():
    merged = read("model_repo: a/b\ngeneration_params: {<<: [{top_k: 3}, {best_of: 2}]}").submission.generation_params
    assert (merged.top_k, merged.best_of) == (3, 2)
    growing = "".join(f"k{n}: &k{n} {{<<: [*k{n - 1}, *k{n - 1}], x{n}: 1}}\n" for n in range(1, 60))
    assert "1024 values" in read("k0: &k0 {x: 1}\n" + growing).errors[0].message


def test_a_syntax_error_does_not_quote_a_token():
    assert "aB3" not in read(f'token: "hf_{"aB3" * 12}\nb: [').model_dump_json()


@given(
    st.binary() | st.text("{}[]'\":,-&*!\n ab1\\").map(str.encode),
    st.sampled_from(list(FORMS.values())),
    st.integers(0, 900),
)
def test_no_damage_to_a_file_crashes_the_reader(noise, form, place):
    for data in (noise, form.encode()[:place] + noise + form.encode()[place:]):
        found = read(data)
        assert bool(found.errors) != bool(found.submission)
