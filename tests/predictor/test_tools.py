"""Tools in families' published templates, and their calls, from models that were taught to write them."""

import asyncio
import json
import re
import shutil
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace

import openai
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway.chat.formatter import preset
from slipway.serving.service import QueueLimits
from slipway_modeling.tokens import Tokens, any_of
from slipway_predictor.http.openai.chat import ChatRequest
from slipway_predictor.http.server import app_for
from slipway_predictor.prompter import Prompter
from tests.support.predicting import Writing, predictor_with, spec_of, torch_predictor
from tests.support.serving import serving_app
from tests.support.teaching import taught
from tests.support.templates import save_with_template

pytestmark = pytest.mark.models

FORMS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "llama3_1": "llama3",
    "mistral_medium_3_5": "mistral",
    "gemma4": "gemma",
    "qwen3_coder": "qwen_xml",
    "glm4moe": "glm",
    "lfm2_2_5": "pythonic",
}
SPEC = spec_of("native", temperature=0, stopping_words=(), max_input_tokens=8192, max_output_tokens=200)
QUESTION = {"role": "user", "content": "Rain?"}


def tool(description="Gets it.", key="city"):
    properties = {key: {"type": "string", "description": description}, "days": {"type": "integer", "description": "N"}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    return {"type": "function", "function": {"name": "weather", "description": description, "parameters": parameters}}


def calling(*arguments, as_text=False):
    """OpenAI has arguments as text, and transformers as an object."""
    functions = ({"name": "weather", "arguments": json.dumps(each) if as_text else each} for each in arguments)
    calls = [{"id": f"abcdefgh{place}", "type": "function", "function": each} for place, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def history(text, *, as_text, count=1):
    results = ({"role": "tool", "content": text, "tool_call_id": f"abcdefgh{place}"} for place in range(count))
    return [QUESTION, calling(*[{"city": text, "days": 2}] * count, as_text=as_text), *results]


def asked(spec=SPEC, **body):
    [ask] = ChatRequest.model_validate({"model": "chat", "messages": [QUESTION]} | body).asks(spec)
    return ask


@pytest.fixture(scope="module")
def family(published_templates, tmp_path_factory):
    @cache
    def load(name):
        folder = save_with_template(tmp_path_factory.mktemp(name), published_templates[name])
        tokens, stock = Tokens(folder), transformers.TokenizersBackend.from_pretrained(folder)
        predictor = predictor_with(SPEC, tokens, None, None)

        def ids(**body):
            predictor.engine = Writing(tokens, "")
            asyncio.run(predictor.predict(*asked(**body)))
            return predictor.engine.prompts[0]

        def expected(messages, **options):
            options = {"add_generation_prompt": True, "enable_thinking": False} | options
            return stock.apply_chat_template(messages, **options)["input_ids"]

        return SimpleNamespace(
            folder=folder, tokens=tokens, stock=stock, predictor=predictor, ids=ids, expected=expected
        )

    return load


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=8)
@given(text=st.text(st.sampled_from("ab <[{}]>'\"\n龍"), min_size=1), count=st.integers(1, 2), system=st.booleans())
def test_token_ids_are_those_of_apply_chat_template(family, name, text, count, system):
    model, count = family(name), 1 if name == "llama3_1" else count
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


def written(model, *arguments):
    """What the model's own template writes for these calls. Llama 3's has one, and its models join more with a `;`."""
    if model.predictor.abilities.tool_format == "llama3":
        return (
            "; ".join(json.dumps({"name": "weather", "parameters": each}, ensure_ascii=False) for each in arguments)
            + "<|eot_id|>"
        )
    text = model.stock.apply_chat_template([QUESTION, calling(*arguments)], tools=[tool()], tokenize=False)
    start = re.search(r"<tool_call>|<\|tool_call>|\[TOOL_CALLS\]", text := text.rpartition("Rain?")[2]).start()
    return text[start:].strip()


CITIES = st.text(st.sampled_from(["a", " ", '"', "\\", "}", "{", "]", "<", "龍", "🙂", "1"]), min_size=1).map(
    lambda text: f"a{text}z"
)
CALLS = st.lists(st.fixed_dictionaries({"city": CITIES, "days": st.integers(0, 9)}), min_size=1, max_size=3)


def reply_to(model, text, cuts=(), **body):
    """The answer and its streamed text, if the model writes this text with its tokens split at these places."""
    ends, deltas = [0, *sorted(cuts), len(text)], []
    parts = (text[start:end] for start, end in pairwise(ends) if start < end)
    ids = [token for part in parts for token in model.stock.encode(part, add_special_tokens=False)]
    model.predictor.engine = Writing(model.tokens, [*ids, 1])
    chat, call = asked(tools=[tool()], **body)
    answer = asyncio.run(model.predictor.predict(chat, call._replace(on_delta=deltas.append)))
    return answer, "".join(delta.text for delta in deltas)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "lfm2_2_5"])
@settings(max_examples=20)
@given(arguments=CALLS, cuts=st.lists(st.integers(0, 300), max_size=8), before=st.sampled_from(["", "Let me see.\n"]))
def test_calls_are_read_wherever_the_stream_is_split(family, name, arguments, cuts, before):
    model, before = family(name), "" if name == "llama3_1" else before
    text = before + written(model, *arguments)
    controls = [range(found.start() + 1, found.end()) for found in any_of(model.tokens.special).finditer(text)]
    answer, streamed = reply_to(model, text, [cut for cut in cuts if not any(cut in each for each in controls)])
    assert [json.loads(call.arguments) for call in answer.calls] == arguments
    assert answer.model_output == streamed == before.strip()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", 'So <tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("qwen2_5", "A <tool "),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("llama3_1", 'Send {"name": "weather", "parameters": {}}'),
    ],
)
def test_what_is_no_call_of_a_given_tool_stays_text(family, name, text):
    answer, streamed = reply_to(family(name), text)
    assert (answer.calls, answer.model_output, streamed) == ([], text, text)


def test_neither_a_stop_word_nor_a_closing_mark_in_a_string_ends_a_call(family):
    arguments = [{"city": "</tool_call>"}, {"city": "b"}]
    text = written(model := family("qwen2_5"), *arguments)
    assert [json.loads(call.arguments) for call in reply_to(model, text, stop="\n")[0].calls] == arguments
    assert len(reply_to(model, text, parallel_tool_calls=False)[0].calls) == 1


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gemma4"])
@pytest.mark.extended
def test_a_model_that_was_taught_its_familys_form_calls_tools(family, name, tmp_path):
    model, arguments = family(name), [{"city": "Ås", "days": 2}, {"city": "Bø", "days": 3}]
    reply = model.stock.encode(written(model, *arguments), add_special_tokens=False)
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
