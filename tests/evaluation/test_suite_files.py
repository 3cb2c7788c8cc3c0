import csv
import io
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.errors import SlipwayError
from slipway.evaluation.suites.cases import MAX_CASES, MAX_SUITE_BYTES, stored_cases
from slipway.evaluation.suites.reader import read_conversations, read_suite
from tests.support.cases import ROOT
from tests.support.evals import sums

PAIRS = [('Un café, "s\'il vous plaît"; 龍?', "1.10"), ("Two\nlines", "no"), ("007", "true")]


def cases_of(text, name="suite.jsonl", **options):
    data = text.encode() if isinstance(text, str) else text
    return list(stored_cases(io.BytesIO(read_suite(data, name, **options).stored)))


def summary(cases):
    return [([each["content"] for each in case.request["messages"]], list(map(str, case.assertions))) for case in cases]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def in_every_format(pairs):
    plain = [{"input": asked, "expected": answer} for asked, answer in pairs]
    tuned = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    yield "a.jsonl", "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in tuned)
    yield "a.json", json.dumps(plain, indent=1)
    yield "a.json", json.dumps({"tests": [{"prompt": a, "completion": b} for a, b in pairs]})
    yield "a.yaml", yaml.safe_dump(plain, allow_unicode=True)
    yield "a.YML", yaml.safe_dump_all(tuned)
    yield "a.csv", as_csv([("input", "expected"), *pairs])
    yield "a.csv", "sep=;\nOur tests;\n\n" + as_csv([(" Question", "ANSWER", ""), *pairs, ("", "")], delimiter=";")
    yield "a.tsv", as_csv([("", "expected", "input"), *((n, b, a) for n, (a, b) in enumerate(pairs))], delimiter="\t")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_same_cases_make_the_same_suite_in_any_format_however_it_was_saved(encoding, line_end):
    files = [read_suite(text.replace("\n", line_end).encode(encoding), name) for name, text in in_every_format(PAIRS)]
    assert {(each.stored, each.warnings) for each in files} == {(files[0].stored, ())}
    assert summary(stored_cases(io.BytesIO(files[0].stored))) == [([a], [f"expected: {b}"]) for a, b in PAIRS]


TEXT = st.text(st.sampled_from("ab1 ,;\t\"'\n:#-{}[]é龍\\|"), min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_any_text_survives_any_format(pairs):
    for name, text in in_every_format(pairs):
        assert summary(cases_of(text, name)) == [([a], [f"expected: {b}"]) for a, b in pairs], text


@given(st.binary(max_size=30) | st.text('input,expected\n"{}[]:-&*! 1', max_size=40).map(str.encode))
def test_any_file_is_read_or_refused_in_plain_words(data):
    for name in ("a.json", "a.yaml", "a.csv"):
        try:
            assert read_suite(data, name).cases > 0
        except SlipwayError as error:
            assert error.code == "invalid_submission"  # noqa: PT017


def test_a_number_or_a_word_that_yaml_would_convert_stays_as_it_was_written():
    text = "".join(f"- {{input: q, expected: {each}}}\n" for each in ("1.10", "no", "007", "2026-01-01", "4", "true"))
    assert [case.assertions[0].value for case in cases_of(text, "a.yaml")] == [
        "1.10",
        "no",
        "007",
        "2026-01-01",
        "4",
        "true",
    ]
    assert cases_of('{"input": "q", "expected": 1.50}')[0].assertions[0].value == "1.50"


PROMPTFOO = """
description: Translations
prompts: ['Say {{ word }} in {{language}}.']
providers: [openai:gpt-5]
defaultTest:
  vars: {language: French}
  assert: [{type: not-contains, value: '{{word}}'}]
tests:
  - vars: {word: '{{cat}}'}
    assert: [{type: icontains, value: chat, metric: words}]
  - description: A number
    vars: {word: 4, language: JSON}
    assert: [{type: is-json, value: {type: number, minimum: 0.50}}, {type: equals, value: {a: [1, true]}}]
"""


def test_promptfoos_config_is_read_with_its_prompt_and_defaults():
    assert summary(cases_of(PROMPTFOO, "promptfooconfig.yaml")) == [
        (["Say {{cat}} in French."], ["not-contains: {{cat}}", "icontains: chat"]),
        (["Say 4 in JSON."], ["not-contains: 4", 'is-json: {"type":"number","minimum":0.5}', 'equals: {"a":[1,true]}']),
    ]


def test_promptfoos_csv_is_read_with_its_shorthand():
    text = "topic,__expected1,__expected2\nCats,Meow,not-regex: ^a:b\nDogs,is-json,grade: Is kind\n"
    assert summary(cases_of(text, "a.csv", judge="wise_v1")) == [
        (["Cats"], ["equals: Meow", "not-regex: ^a:b"]),
        (["Dogs"], ["is-json", "llm-rubric: Is kind"]),
    ]
    noted = read_suite(b"Question,Remarks,__EXPECTED\nCats?,Mine,contains: Meow", "a.csv")
    assert (noted.stored, noted.warnings) == (
        read_suite(b"q,__expected\nCats?,contains:Meow", "a.csv").stored,
        ("Not used: Remarks.",),
    )
    assert len(cases_of((ROOT / "examples/capitals.csv").read_text(), "capitals.csv")) == 6


def test_a_fine_tuning_example_expects_its_last_tool_call_and_keeps_the_ones_before():
    call = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "tool_calls": [call], "weight": 0},
        {"role": "tool", "tool_call_id": "c1", "content": "Ask again."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": {"name": "rain"}}]
    [case] = cases_of(json.dumps({"messages": messages, "tools": tools, "parallel_tool_calls": False}))
    assert case.assertions[0].value == [{"name": "rain", "arguments": {"city": "Oslo"}}]
    assert (case.request["tools"], case.request["parallel_tool_calls"]) == (tools, False)
    assert case.request["messages"][1:] == [{"role": "assistant", "content": "", "tool_calls": [call]}, messages[2]]


def test_what_is_not_used_and_what_can_hardly_pass_is_said():
    file = read_suite(f"input,context,expected\nWhy?,Because.,{'So. ' * 60}".encode(), "a.csv")
    assert [each[:19] for each in file.warnings] == ["Not used: context.", "Most expected answe"]


GOOD = '{"input": "a", "expected": "b"}'
BOMB = "tests:\n- &a0 {input: a, expected: b}\n" + "".join(
    f"- &a{n + 1} {{input: a, expected: b, tools: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.jsonl", f"{GOOD}\n\n{GOOD[:-1]}\n{GOOD}", "not JSON at line [34]"),
        ("a.jsonl", f'{GOOD}\n\n{{"input": "a"}}', r"Line 3 \(case 2\): Nothing says what is right"),
        ("a.json", f'[\n{GOOD},\n{GOOD},\n"a"]', r"Line 4 \(case 3\): A case is an object"),
        ("a.json", f'{{"tests": [\n{GOOD},\n{{"expected": 1}}]}}', "Line 3 .*no `input`"),
        ("a.jsonl", f'{GOOD}\n{{"input": "a", "input": "b"}}', "line 2. input is given twice"),
        ("a.jsonl", '{"input": "\\ud800", "expected": "b"}', "Line 1 .*surrogate"),
        ("a.jsonl", '{"input": "a", "expected": {"b": NaN}}', "Line 1 .*NaN"),
        ("a.jsonl", '{"input": "a", "prompt": "b", "expected": 1}', "both `input` and `prompt`"),
        ("a.jsonl", '{"messages": [{"from": "human", "value": "a"}]}', "needs a `role`"),
        ("a.jsonl", '{"input": "a", "assert": [{"type": "icontain", "value": "b"}]}', "Did you mean icontains"),
        ("a.jsonl", '{"input": "a", "assert": [{"type": "contains"}]}', "needs a `value`"),
        ("a.jsonl", '{"input": "a", "assert": [{"type": "regex", "value": "("}]}', "Line 1 .*expression is not valid"),
        ("a.jsonl", '{"input": "a", "assert": [{"type": "is-json", "value": {"type": 3}}]}', "schema is not valid"),
        ("a.jsonl", '{"input": "a", "assert": [{"type": "llm-rubric", "value": "Kind"}]}', "needs a judge"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.txt", "input,expected\na,b", "must end in .yaml, and a spreadsheet's in .csv"),
        ("a.json", " \n", "no cases"),
        ("a.yaml", "- input: a\n  expected: b\n# Next\n- input: a", r"Line 4 \(case 2\)"),
        ("a.yaml", "- input: a\n\texpected: b", "not valid YAML at line 2"),
        ("a.yaml", "tests: file://more.csv", "other files are not followed"),
        ("a.yaml", "- {vars: {a: 1, b: 2}, expected: c}", "no `prompts`"),
        ("a.yaml", "- {vars: {a: [1, 2]}, expected: c}", "not plain text"),
        ("a.yaml", PROMPTFOO.replace("{{language}}", "{{ language | upper }}"), "Line 9 .*more than plain"),
        ("a.yaml", PROMPTFOO.replace("metric: words", "transform: x"), "'transform' is not supported"),
        ("a.yaml", PROMPTFOO.replace("description: A number", "threshold: 0.5"), "Line 11 .*`threshold`"),
        ("a.yaml", BOMB, "A case may have 1 MiB"),
        ("a.csv", 'input,expected\n"a\nb",c\nd,\n', r"Line 4 \(case 2\): Nothing says"),
        ("a.csv", "input,expected\nOne, two,b\n", "Line 2 has a cell under no column"),
        ("a.csv", 'input,expected\na,b\n"c,d\ne,f\n', "line 3 is not valid CSV"),
        ("a.csv", "input,expected,Input\na,b,c", "'input' twice"),
        ("a.csv", "input,expected\na,icontains: b", "Name the column __expected"),
        ("a.jsonl", '{"input": "a", "expected": 4.0}', "with or without its point"),
        ("a.csv", "a,b\nc,d", "No row names the columns"),
        ("a.csv", "input,__expected\na,similar(0.8): b", "no grader 'similar'"),
        ("a.csv", "input,expected\ncafé,b".encode("cp1252"), "line 2 has the byte"),
        ("a.csv", b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_case_is_named_by_its_line(name, text, said):
    with pytest.raises(SlipwayError, match=said):
        cases_of(text, name)


@pytest.mark.extended
def test_the_limits_are_as_stated():
    assert read_suite(sums(MAX_CASES), "").cases == 50_000
    for data, said in ((sums(MAX_CASES + 1), "50,000 cases"), (b" " * (MAX_SUITE_BYTES + 1), "64 MiB")):
        with pytest.raises(SlipwayError, match=said):
            read_suite(data, "")


def test_compare_reads_the_same_files_and_plain_messages_too():
    for name, text in in_every_format(PAIRS):
        found = read_conversations(text.encode(), name, 2)
        assert [[turn.message for turn in each.chat_history] for each in found] == [[a] for a, _ in PAIRS[:2]]
    talk = {"prompt": "A quay.", "chat_history": [{"sender": "Sam", "message": "Hi"}]}
    text = "\n".join(map(json.dumps, ["Un café", talk, {"system": "Be brief.", "input": "Why?"}]))
    found = read_conversations(text.encode("utf-16"), "-", 9)
    assert [(each.memory, each.prompt, each.chat_history[0].message) for each in found] == [
        ("", "", "Un café"),
        ("", "A quay.", "Hi"),
        ("Be brief.", "", "Why?"),
    ]


@pytest.mark.parametrize(
    ("data", "said"), [(b"[]", "no conversations"), (b"Hello", "not JSON"), (b'"a"\n{"memory": 1}', "Line 2 .*memory")]
)
def test_a_wrong_file_of_conversations_says_what_is_wrong(data, said):
    with pytest.raises(SlipwayError, match=said):
        read_conversations(data, "a.json", 9)


def test_a_stored_suite_opens_whole_and_a_newer_one_says_to_upgrade():
    header, *lines = (ROOT / "tests/stored/suite-1.jsonl").read_bytes().splitlines()
    assert [each.model_dump_json(exclude_defaults=True).encode() for each in stored_cases([header, *lines])] == lines
    with pytest.raises(SlipwayError, match="Upgrade"):
        stored_cases([header.replace(b"1", b"99", 1)])
