"""Tools and earlier calls in families' published templates, and calls from models that were taught to write them."""

import json
import shutil
from functools import partial

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from slipway.chat.formatter import preset
from slipway.serving.service import QueueLimits
from slipway_predictor.http.server import app_for
from slipway_predictor.prompter import Prompter
from tests.support.calling import FORMS, QUESTION, SPEC, Family, asked, calling, function
from tests.support.predicting import Writing, torch_predictor
from tests.support.serving import serving_app
from tests.support.teaching import taught

pytestmark = pytest.mark.models

SHOWING_TOOLS = [name for name, form in FORMS.items() if not form.startswith("deepseek_v3")]


def tool(description="Gets it.", key="city"):
    properties = {key: {"type": "string", "description": description}, "days": {"type": "integer", "description": "N"}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    return {"type": "function", "function": {"name": "weather", "description": description, "parameters": parameters}}


def history(text, *, as_text, count=1):
    results = ({"role": "tool", "content": text, "tool_call_id": f"abcdefgh{place}"} for place in range(count))
    return [QUESTION, calling(*[{"city": text, "days": 2}] * count, as_text=as_text), *results]


@pytest.mark.parametrize("name", SHOWING_TOOLS)
@settings(max_examples=5)
@given(text=st.text(st.sampled_from("ab <[{}]>'\"\n龍"), min_size=1), count=st.integers(1, 2), system=st.booleans())
def test_token_ids_are_those_of_apply_chat_template(family, name, text, count, system):
    model, count = family(name), 1 if name in ("llama3_1", "gptoss") else count
    opening = [{"role": "system", "content": "Be brief."}] if system else []
    sent, own = (opening + history(text, as_text=as_text, count=count) for as_text in (True, False))
    assert model.ids(messages=sent, tools=[tool(text)]) == model.expected(own, tools=[tool(text)])
    assert model.predictor.abilities.tool_format == FORMS[name]


@pytest.mark.parametrize("name", FORMS)
def test_text_in_a_tool_a_call_or_a_result_stays_text(family, name):
    model = family(name)

    def control_tokens(text):
        ids = model.ids(messages=history(text, as_text=True), tools=[tool(text, key=f"c{text}")])
        return [token for token in ids if token in model.stock.added_tokens_decoder]

    assert control_tokens("".join(model.tokens.control)) == control_tokens("x")


def test_a_template_that_takes_one_call_a_turn_gets_several_in_turns(family):
    model = family("llama3_1")
    one = history("wet", as_text=False)
    sent = history("wet", as_text=True, count=2)
    assert model.ids(messages=sent, tools=[tool()]) == model.expected(one + one[1:], tools=[tool()])


def test_messages_stay_as_they_were_sent_where_the_template_allows(family):
    later = [QUESTION, {"role": "assistant", "content": "No."}, {"role": "system", "content": "Be kind."}, QUESTION]
    qwen, gemma = family("qwen3"), family("gemma3")
    assert qwen.ids(messages=later) == qwen.expected(later)
    assert gemma.ids(messages=later) == gemma.expected([later[2], *later[:2], QUESTION])
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert qwen.ids(messages=later[:2], **continued) == qwen.expected(later[:2], **continued)
    thinking = qwen.expected([QUESTION], enable_thinking=True)
    assert qwen.ids(chat_template_kwargs={"enable_thinking": True}) == qwen.ids(reasoning_effort="low") == thinking


def test_five_templates_continue_a_message_and_take_tools_as_text(family):
    prompter = Prompter(family("qwen3").tokens, preset("chatml"), {})
    messages = [*history("wet", as_text=True), {"role": "assistant", "content": "It is"}]
    chat, _ = asked(messages=messages, tools=[tool()], continue_final_message=True)
    text = prompter.prompt(chat, 8192, may_shorten=False).text.text
    assert text.endswith("wet<|im_end|>\n<|im_start|>assistant\nBot: It is")
    assert ("Gets it." in text, '{"name": "weather", "arguments": {"city": "wet"' in text) == (True, True)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v6"])
def test_deepseek_gets_its_tools_in_the_system_message_and_its_calls_in_its_own_form(family, name):
    model, sent = family(name), history("wet", as_text=True)
    system = (
        model.stock.decode(model.ids(messages=sent, tools=[tool()])).partition("<\uff5cUser")[0].removeprefix("<s>")
    )
    assert model.ids(messages=sent, tools=[tool()]) == model.expected([{"role": "system", "content": system}, *sent])
    example = model.written({"argument": "value"}).replace("weather", "tool_name")
    assert ("Gets it." in system, system.endswith(example)) == (True, True)


def test_gpt_oss_takes_any_tool_and_sees_every_call_with_its_reasoning(family):
    model, one = family("gptoss"), history("wet", as_text=False)
    assert model.ids(messages=history("wet", as_text=True, count=2), tools=[tool()]) == model.expected(
        one + one[1:], tools=[tool()]
    )
    sent = history("wet", as_text=True)
    sent[1]["reasoning"], one[1]["thinking"] = "Hm.", "Hm."
    assert model.ids(messages=sent, tools=[tool()]) == model.expected(one, tools=[tool()])
    bare = {"name": "weather", "parameters": {"properties": {"days": {"enum": [1, 2], "default": 1}}}}
    plain = function({"properties": {"days": {"enum": [1, 2]}}}, description="")
    assert model.ids(tools=[{"function": bare}]) == model.expected([QUESTION], tools=[plain])


def test_only_the_turns_that_a_template_refuses_are_changed_and_calls_stay_calls(family, tmp_path):
    rule = "{% for m in messages if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    rule += (
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}{% endif %}{% endfor %}"
    )
    model = Family(tmp_path, rule + family("mistral_medium_3_5").tokens.chat_template)
    first, stop = {"role": "user", "content": "Hi."}, {"role": "user", "content": "Stop."}
    _, *later = history("wet", as_text=False)
    joined = [{"role": "user", "content": "Hi.\n\nRain?"}, *later, {"role": "assistant", "content": "OK."}, stop]
    sent = [first, *history("wet", as_text=True), stop]
    assert model.ids(messages=sent, tools=[tool()]) == model.expected(joined, tools=[tool()])


def test_a_call_that_was_cut_off_can_be_sent_back(family):
    model, sent = family("qwen3_6"), history("wet", as_text=True)
    sent[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "we'
    own = [QUESTION, calling({"invalid_json": '{"city": "we'}), sent[2]]
    assert model.ids(messages=sent, tools=[tool()]) == model.expected(own, tools=[tool()])


@pytest.mark.parametrize("typed", [False, True])
def test_openais_client_puts_streamed_calls_together_in_chat_and_in_responses(family, typed):
    model, arguments = family("qwen3_6"), [{"city": "long " * 30, "days": days} for days in (1, 2)]
    model.predictor.engine = Writing(model.tokens, f"So.{model.written(*arguments)} Done.</s>")
    schema = {"type": "json_object"} if typed else {"type": "text"}
    with serving_app(app_for(model.predictor, SPEC, 1, QueueLimits())) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)
        chunks = client.chat.completions.create(
            model="default", messages=[QUESTION], tools=[tool()], response_format=schema, stream=True
        )
        chat = ChatCompletionStreamState()
        deltas = [
            each for chunk in chunks for each in chat.handle_chunk(chunk) if each.type.endswith("arguments.delta")
        ]
        codex = {"extra_body": {"client_metadata": {"install": "1"}}, "prompt_cache_key": "1", "store": False}
        tools = [{"type": "function"} | tool()["function"]]
        with client.responses.stream(
            model="default", input="?", tools=tools, text={"format": schema}, **codex
        ) as stream:
            events, response = list(stream), stream.get_final_response()
    message, items = chat.get_final_completion().choices[0].message, response.output[1:3]
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == arguments
    assert [(json.loads(item.arguments), item.status) for item in items] == [(each, "completed") for each in arguments]
    assert message.content == response.output_text == "So. Done."
    assert min(len(deltas), sum(event.type.endswith("arguments.delta") for event in events)) > 50


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gemma4"])
@pytest.mark.extended
def test_a_model_that_was_taught_its_familys_form_calls_tools(family, name, tmp_path):
    model, arguments = family(name), [{"city": "Ås", "days": 2}, {"city": "Bø", "days": 3}]
    reply = model.stock.encode(model.written(*arguments), add_special_tokens=False)
    tools, folder = [tool()], shutil.copytree(model.folder, tmp_path / "model")
    lesson = (model.expected([QUESTION], tools=tools), [*reply, 1])
    taught([lesson], 100, vocab_size=len(model.stock), hidden_size=64, num_hidden_layers=1).save_pretrained(folder)
    with serving_app(app_for(torch_predictor(folder, SPEC), SPEC, 1, QueueLimits(places=1))) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)
        ask = partial(client.chat.completions.create, model="default", messages=[QUESTION], tools=tools)
        [whole], chunks = ask().choices, [chunk.choices[0] for chunk in ask(stream=True)]
        strict = ask(tools=[{"type": "function", "function": tools[0]["function"] | {"strict": True}}])
        [forced] = ask(tool_choice="required").choices
        either = ask(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "null"}}})
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    for calls in (whole.message.tool_calls, streamed, either.choices[0].message.tool_calls):
        assert [json.loads(call.function.arguments) for call in calls] == arguments
    assert (whole.finish_reason, chunks[-1].finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
    assert strict.choices[0].message.content or strict.choices[0].message.tool_calls[0].function.name == "weather"
    assert forced.message.tool_calls[0].function.name == "weather"
