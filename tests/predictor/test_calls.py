"""A call's arguments are what the model wrote, or the reply is text. Published templates write what is read."""

import enum
import json
import re
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from slipway.chat.messages import is_json
from tests.support.calling import FORMS, function

pytestmark = pytest.mark.models

TEXT = {"type": "string"}
TAG = re.compile(r"</?[\w\uff5c|][^<>]*>|\[[A-Z_]+\]")


class Span(BaseModel):
    first: int
    note: str | None = None


class Unit(enum.Enum):
    METRIC = "metric"
    SEVEN = "7"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


def tools(**properties):
    return [function({"type": "object", "properties": properties, "required": list(properties)})]


def texts(tags=()):
    parts = st.sampled_from(["a", " ", "\n", '"', "'", "\\", "n", "}", "{", "]", "<", ",", "龍", "🙂", "1", *tags])
    return st.lists(parts, max_size=5).map("".join) | parts.map(lambda part: f"{'long ' * 14}{part}z")


def fields(text):
    """Types, each with its values. Where a string and a literal would be written alike, there is only the literal."""
    whole, words = st.integers(-(10**20), 10**20), text.map("a{}".format)
    span = st.fixed_dictionaries({"first": whole, "note": st.none() | text})
    pets = st.builds(dict, kind=st.just("cat"), lives=whole) | st.builds(dict, kind=st.just("dog"), name=text)
    return st.sampled_from(
        [
            (str, text | st.sampled_from(["7", "null", "[1]", "True"])),
            (int, whole),
            (float, whole | st.floats(allow_nan=False, allow_infinity=False)),
            (bool, st.booleans()),
            (str | None, st.none() | words | st.sampled_from(["7", "{}"])),
            (str | int, whole | words | st.sampled_from(["007", "1.5", "1e3"])),
            (Any, whole | words | st.lists(text, max_size=2) | st.booleans()),
            (Unit, st.sampled_from(["metric", "7"])),
            (Span, span),
            (Span | None, st.none() | span),
            (list[Span], st.lists(span, max_size=2)),
            (str | list[int], st.lists(whole, max_size=2) | st.just('["a"]')),
            (
                dict[str, bool | None],
                st.dictionaries(st.sampled_from(["a", "Max-Age", "é b"]), st.none() | st.booleans()),
            ),
            (Annotated[Cat | Dog, Field(discriminator="kind")], pets),
        ]
    )


@st.composite
def calls(draw, form, tags=()):
    """A tool from a pydantic model, and the arguments of one or two calls."""
    chosen = dict(zip("xyz", draw(st.lists(fields(texts(tags)), max_size=3)), strict=False))
    model = create_model("Weather", **{name: (kind, ...) for name, (kind, _) in chosen.items()})
    one = st.fixed_dictionaries({name: values for name, (_, values) in chosen.items()})
    return [function(model.model_json_schema())], draw(st.lists(one, min_size=1, max_size=2 - form.has_channels))


def exactly(arguments):
    """So that 1 is not 1.0 or true."""
    return [json.dumps(each, sort_keys=True) for each in arguments]


def check_stream(replied):
    """It has the whole answer's calls and text, and at most one more call, which it never finishes."""
    whole, streamed = [call.arguments for call in replied.answer.calls], replied.streamed_calls
    assert streamed[: len(whole)] == whole
    assert [is_json(each) for each in streamed[len(whole) :]] in ([], [False])
    assert replied.streamed_text == replied.answer.model_output


CUTS = st.lists(st.integers(0, 400), max_size=8)


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=30)
@given(data=st.data(), cuts=CUTS, before=st.sampled_from(["", "Let me see.\n"]))
def test_ordinary_arguments_come_back_equal_wherever_the_stream_is_split(family, name, data, cuts, before):
    model = family(name)
    offered, arguments = data.draw(calls(model.form))
    before, text = "" if model.form.first_openings else before, model.written(*arguments)
    replied = model.reply(before + text, cuts, tools=offered)
    check_stream(replied)
    # One template does not escape a string between quotes.
    if replied.arguments or model.form.escapes_strings or not re.search(r"['\\]", json.dumps(arguments)):
        assert (exactly(replied.arguments), replied.answer.model_output) == (exactly(arguments), before.strip())


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=40)
@given(data=st.data(), cuts=CUTS)
def test_with_the_forms_own_tags_among_the_values_a_call_is_equal_or_text(family, name, data, cuts):
    model = family(name)
    tags = sorted(set(TAG.findall(model.written({"x": "a", "y": 1}))))
    offered, arguments = data.draw(calls(model.form, tags))
    text = model.written(*arguments)
    for is_cut_off in (False, True):
        end = data.draw(st.integers(1, len(text))) if is_cut_off else len(text)
        replied = model.reply(text[:end], cuts, is_cut_off=is_cut_off, tools=offered)
        check_stream(replied)
        assert exactly(replied.arguments) == exactly(arguments)[: len(replied.arguments)]
        assert len(replied.arguments) == len(arguments) or replied.answer.model_output or is_cut_off


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=6)
@given(data=st.data())
def test_with_any_one_tag_removed_no_call_has_other_arguments(family, name, data):
    model = family(name)
    offered, arguments = data.draw(calls(model.form))
    text = model.written(*arguments)
    for tag in TAG.finditer(text):
        replied = model.reply(text[: tag.start()] + text[tag.end() :], tools=offered)
        check_stream(replied)
        assert set(exactly(replied.arguments)) <= set(exactly(arguments)), tag


def qwen(*arguments):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments)
    return f"<tool_call>\n<function=weather>\n{listed}</function>\n</tool_call>"


def hermes(arguments, after="}"):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}{after}\n</tool_call>'


XML = "<job>\n  <parameter>7\n  </parameter>\n</job>"
HARMONY = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"a": "1"}<|call|>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ONE = {"a": "1"}


@pytest.mark.parametrize(
    ("name", "text", "arguments", "said", "reasoning"),
    [
        ("qwen3_6", "So.\n\n" + qwen(("a", 1)).removeprefix("<tool_call>\n"), ONE, "So.", None),
        ("qwen3_6", qwen(("a", XML)), {"a": XML}, "", None),
        ("qwen3_6", "<tool_call><function=weather><parameter=a>1</parameter></function></tool_call>", ONE, "", None),
        ("qwen3_6", "<think>Hm.\n" + qwen(("a", 1)), ONE, "", "Hm."),
        ("qwen3_6", f"<think>Not {qwen(('a', 2))}.</think>{qwen(('a', 1))}", ONE, "", f"Not {qwen(('a', 2))}."),
        ("qwen3_6", f"{qwen(('a', 1))}\nDone.", ONE, "Done.", None),
        ("qwen2_5", hermes('{"a": "1\n2"}'), {"a": "1\n2"}, "", None),
        ("qwen2_5", hermes('"{\\"a\\": \\"1\\"}"'), ONE, "", None),
        ("qwen2_5", '<tool_call>[{"arguments": {"a": "1"}, "name": "weather"}]', ONE, "", None),
        ("llama3_1", '{"type": "function", "function": {"name": "weather", "arguments": {"a": "1"}}}', ONE, "", None),
        ("gemma4", "<|tool_call>call:weather{a:{Max-Age:None}}<tool_call|>", {"a": {"Max-Age": None}}, "", None),
        ("gptoss", HARMONY, ONE, "", None),
        ("gptoss", ANALYSIS + HARMONY, ONE, "", "Hm."),
        (
            "gptoss",
            f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{HARMONY}",
            ONE,
            "So.",
            "Hm.",
        ),
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", None, "Yes.", "Hm."),
    ],
)
def test_what_models_write_besides_their_templates_spelling_is_read(family, name, text, arguments, said, reasoning):
    for cuts in ((), range(len(text))):
        check_stream(replied := family(name).reply(text, cuts, tools=tools(a=TEXT)))
        answer = replied.answer
        assert (replied.arguments, answer.model_output) == ([arguments] if arguments else [], said)
        assert answer.reasoning == reasoning == ("".join(delta.reasoning for delta in replied.deltas) or None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", "So " + hermes('{"a": }')),
        ("qwen2_5", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("qwen2_5", hermes('{"a": "1"}', ', "b": "2"}')),
        ("qwen2_5", hermes('{"a": "1", "a": "2"}')),
        ("qwen2_5", hermes('{"a": NaN}')),
        ("qwen2_5", hermes('{"a": ' + "[" * 3000)),
        ("qwen2_5", "A <tool "),
        ("qwen3_6", qwen(("a", 1), ("b", 2)).replace("2\n</parameter>", "2")),
        ("qwen3_6", qwen(("a", "1\n</parameter>\n<parameter=c>\n2"))),
        ("glm4_7", "<tool_call>weather<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key><arg_value>2"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("llama3_1", 'Send {"name": "weather", "parameters": {}}'),
    ],
    ids=lambda value: value[:40],
)
def test_a_short_reply_that_is_no_sure_call_is_only_text(family, name, text):
    replied = family(name).reply(text, tools=tools(a=TEXT, b=TEXT))
    assert (replied.answer.calls, replied.answer.model_output, replied.streamed_text) == ([], text, text)
    assert not replied.streamed_calls or len(text) > 1000


@pytest.mark.parametrize("name", FORMS)
def test_a_long_edit_streams_as_it_is_written(family, name):
    model, arguments = family(name), {"a": "{ one line } " * 40}
    replied = model.reply(model.written(arguments), tools=tools(a={"anyOf": [TEXT, {"type": "null"}]}))
    check_stream(replied)
    assert replied.arguments == [arguments]
    assert max(len(piece.arguments) for delta in replied.deltas for piece in delta.calls) < 80


def test_neither_a_stop_word_nor_a_closing_mark_in_a_string_ends_a_call(family):
    arguments = [{"a": "</tool_call>"}, {"a": "b" * 99}]
    text = (model := family("qwen2_5")).written(*arguments)
    assert model.reply(text, stop="\n", tools=tools(a=TEXT)).arguments == arguments
    check_stream(first := model.reply(text, parallel_tool_calls=False, tools=tools(a=TEXT)))
    assert len(first.streamed_calls) == 1


def test_a_schema_of_unions_within_unions_takes_no_time_to_read_by(family):
    chain = {f"a{step}": {"anyOf": [{"$ref": f"#/$defs/a{step + 1}"}] * 8} for step in range(60)}
    offered = [function({"properties": {"a": {"$ref": "#/$defs/a0"}, "b": {"$ref": "#/properties/b"}}, "$defs": chain})]
    assert family("qwen3_6").reply(qwen(("a", 1), ("b", "x")), tools=offered).arguments == [{"a": 1, "b": "x"}]
