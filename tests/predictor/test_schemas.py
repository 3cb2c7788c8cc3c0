"""Strict tools in every form, and the schemas that pydantic and zod write. llguidance and jsonschema judge."""

import datetime
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_predictor.requests import Wanted
from tests.support.calling import FORMS, function
from tests.support.schemas import SCHEMAS, objects

pytestmark = pytest.mark.models


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Visit(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    room: Literal["a", "b"]
    note: str | None = pydantic.Field(None, max_length=4)
    is_urgent: bool = False


VISIT = {"pet": {"kind": "dog", "friends": [{"kind": "dog"}]}, "room": "a", "note": "a b", "is_urgent": True}


def allows(model, wanted, text):
    matcher = model.predictor.formats.shaper.shape(wanted, "", ()).grammar.matcher.deep_copy()
    return matcher.consume_tokens(model.stock.encode(text, add_special_tokens=False)) and matcher.is_accepting()


def strict(schema):
    return Wanted(tools=[function(schema, strict=True)["function"], {"name": "other"}])


@pytest.mark.parametrize("name", FORMS)
def test_a_strict_tool_allows_what_its_template_writes_and_nothing_that_breaks_its_schema(family, name):
    model, wanted = family(name), strict(Visit.model_json_schema())
    # These write a nested value as Python does. Held to JSON, their models write that.
    good = VISIT | {"pet": {}} if name == "qwen3_coder_v2" else VISIT

    def written(arguments):
        text = model.written(arguments)
        return text.replace("'", '"') if model.form.name == "pythonic" else text

    for arguments in (good, good | {"note": None}):
        assert allows(model, wanted, written(arguments))
        assert model.reply(written(arguments), tools=[{"function": wanted.tools[0]}]).arguments == [arguments]
    assert allows(model, wanted, written({"any": 1}).replace("weather", "other"))
    assert allows(model, wanted, "<|channel|>final<|message|>" * model.form.has_channels + "No rain.")
    for wrong in ({"room": "c"}, {"note": "too long"}, {"pet": {"kind": "cat", "lives": 10}}, {"more": 1}):
        assert not allows(model, wanted, written(good | wrong)), wrong
    assert not allows(model, wanted, written({"room": "a"}))


@pytest.mark.parametrize("name", ["qwen3_6", "glm4moe", "gemma4", "lfm2_2_5_v4", "deepseekv4_1_flash"])
@settings(max_examples=15)
@given(schema=objects(SCHEMAS), random=st.randoms(use_true_random=False))
def test_whatever_a_strict_tools_grammar_lets_a_model_write_fits_or_is_text(family, name, schema, random):
    model, wanted = family(name), strict(schema)
    matcher = model.predictor.formats.shaper.shape(wanted, "", ()).grammar.matcher.deep_copy()
    spelling = model.form.spelling
    ids = model.stock.encode(spelling.first + spelling.heads[0].format(name="weather"), add_special_tokens=False)
    assert matcher.consume_tokens(ids)
    while not matcher.is_accepting() and len(ids) < 400:
        ids.append(random.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]))
        assert matcher.consume_token(ids[-1])
    replied = model.reply(model.stock.decode(ids), tools=[{"function": wanted.tools[0]}])
    if replied.arguments:
        jsonschema.validate(replied.arguments[0], schema)
    else:
        assert replied.answer.model_output


def of(kind):
    return pydantic.create_model("Answer", value=(kind, ...)).model_json_schema()


def zod(**keywords):
    value = {"type": "string"} | keywords
    return {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {"value": value}}


BASE64 = "^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$"
RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(pathlib.Path), "/a", 1),
        (of(pydantic.UUID4), "6f1c3a52-9d0e-4b7a-8c21-0a5e7d9b3f44", "6f1c3a52"),
        (of(bytes), "a", 1),
        (of(pydantic.SecretStr), "a", 1),
        (of(datetime.timedelta), "P1D", 1),
        (of(set[int]), [1, 2], [1, 1]),
        (of(set[Annotated[float, pydantic.Field(multiple_of=0.1)]]), [0.3], [0.35]),
        (of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "cat", "lives": 1}, {"lives": 1}),
        (zod(**RECORD), {"a": True}, {"a": 1}),
        (zod(format="starts_with", pattern="^ab.*"), "abc", "cab"),
        (zod(format="includes", pattern="ab"), "cabc", "cb"),
        (zod(format="base64", contentEncoding="base64", pattern=BASE64), "YQ==", "Y"),
        (zod(format="duration", pattern=r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$"), "P1D", "P"),
        (zod(pattern=r"^(?!x)\p{L}+$"), "é", "x"),
    ],
)
def test_a_schema_is_taken_and_a_reply_that_breaks_it_never_finishes(family, schema, good, bad):
    model, typed = family("qwen2_5"), {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert allows(model, Wanted(schema), text := json.dumps({"value": good}, ensure_ascii=False))
    assert model.reply(text, response_format=typed).answer.finish_reason == "stop"
    if allows(model, Wanted(schema), text := json.dumps({"value": bad})):
        answer = model.reply(text, response_format=typed).answer
        assert (answer.finish_reason, "$.value" in answer.schema_error) == ("length", True)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_breaks_what_the_grammar_cannot_hold_is_text_and_its_stream_is_never_finished(family, choice):
    text = (model := family("qwen2_5")).written({"value": [1, 1]})
    replied = model.reply(text, tools=[function(of(set[int]), strict=True)], tool_choice=choice)
    assert (replied.arguments, replied.answer.model_output, replied.streamed_calls) == ([], text, ['{"value": [1, 1]'])
    assert "non-unique" in replied.answer.schema_error


def test_a_pattern_that_takes_for_ever_to_check_is_given_up(family):
    typed = {"type": "json_schema", "json_schema": {"name": "s", "schema": zod(pattern="^(?=a)(a|aa)+$")}}
    answer = family("qwen2_5").reply(json.dumps({"value": "a" * 80 + "b"}), response_format=typed).answer
    assert (answer.finish_reason, "could not be checked" in answer.schema_error) == ("length", True)
