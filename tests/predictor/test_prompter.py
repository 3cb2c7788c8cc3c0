"""Prompts as a model's tokens: in its own template, and with users' text kept as text."""

import json
from functools import cache
from itertools import cycle, pairwise

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slipway.chat.example import EXAMPLE
from slipway.chat.formatter import preset
from slipway.chat.messages import Chat
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.protocol import Conversation, Turn
from slipway.chat.template_kwargs import DEFAULT_KWARGS
from slipway.core.errors import Code, SlipwayError
from slipway_modeling.chat_template import ChatTemplate, TemplateOverLimitError
from slipway_modeling.tokens import Tokens
from slipway_predictor.prompter import Prompter
from tests.support.cases import CHAT_MODEL, REWARD_MODEL, real_model
from tests.support.templates import CHATML, save_with_template
from tests.support.tokenizers import save_sentencepiece

pytestmark = pytest.mark.models

FAMILIES = [
    *("cohere2", "deepseekv3", "gemma", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_2"),
    *("mistral", "phi4", "qwen3", "qwen3_5_think", "SmolLM2"),
]
ODD = ["<b>", "a < b", "[1]", "{{ 7 * 7 }}", " ", "\n", "\r\n", "\u2028", '"', "\\", "龍", "🙂", "the", "<|", "|>"]
ORDINARY = st.lists(st.sampled_from(ODD), max_size=6).map(lambda parts: "x".join(parts) + ".")


@pytest.fixture(scope="module")
def family(published_templates, tmp_path_factory):
    @cache
    def load(name):
        folder = (
            real_model(CHAT_MODEL)
            if name == "SmolLM2"
            else save_with_template(tmp_path_factory.mktemp(name), published_templates[name])
        )
        return native(folder), Tokens(folder), transformers.TokenizersBackend.from_pretrained(folder)

    yield load
    load.cache_clear()


class Shortening(Prompter):
    def prompt(self, conversation, window):
        return super().prompt(Chat.of(conversation), window, may_shorten=True)[:2]


def native(folder, **kwargs):
    return Shortening(Tokens(folder), preset("native"), DEFAULT_KWARGS | kwargs)


def talk_of(memory, texts, senders=("user", "bot")):
    return Conversation(memory=memory, chat_history=[Turn(sender=s, message=t) for s, t in zip(cycle(senders), texts)])


def chats(texts):
    """They begin and end with the user."""
    return st.integers(0, 2).flatmap(lambda pairs: st.lists(texts, min_size=2 * pairs + 1, max_size=2 * pairs + 1))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=30)
@given(memory=st.just("") | ORDINARY, texts=chats(ORDINARY))
def test_our_ids_are_those_of_apply_chat_template(family, name, memory, texts):
    prompter, _, stock = family(name)
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    if memory and name == "gemma":  # It raises for a system turn.
        messages[0]["content"] = f"{memory}\n\n{texts[0]}"
    elif memory:
        messages.insert(0, {"role": "system", "content": memory})
    expected = stock.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert prompter.prompt(talk_of(memory, texts), 8192)[1] == expected


def forgeries(tokens):
    halves = [half for token in tokens.control for half in (token[:3], token[3:])]
    return st.lists(st.sampled_from([*tokens.control, *halves, "/no_think", "system\n", " "]), max_size=6).map(
        lambda parts: f"a{''.join(parts)}z"
    )


def control_ids(ids, stock):
    return [index for index in ids if index in stock.added_tokens_decoder]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=30)
@given(data=st.data())
def test_no_text_adds_a_control_token_to_a_native_prompt(family, name, data):
    prompter, tokens, stock = family(name)
    memory, texts = data.draw(forgeries(tokens)), data.draw(chats(forgeries(tokens)))
    text, ids = prompter.prompt(talk_of(memory, texts), 8192)
    assert control_ids(ids, stock) == control_ids(prompter.prompt(talk_of("a", ["a"] * len(texts)), 8192)[1], stock)
    assert stock.decode(ids) == text.text
    assert texts[-1] in text.text


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(
    memory=ORDINARY,
    turns=st.lists(st.tuples(st.sampled_from(["user", "bot"]), ORDINARY, st.integers(1, 30)), max_size=6),
    repeats=st.integers(1, 200),
    room=st.integers(60, 200),
)
def test_any_history_fits_is_well_formed_and_keeps_the_end_of_the_last_message(
    family, name, memory, turns, repeats, room
):
    prompter, _, stock = family(name)
    history = [Turn(sender=sender, message=text * times) for sender, text, times in turns]
    talk = Conversation(
        memory=memory * repeats, chat_history=[*history, Turn(sender="user", message="so " * repeats + "ΩΩ")]
    )
    shortest, shortest_ids = prompter.prompt(talk_of("", ["ΩΩ"]), 8192)
    text, ids = prompter.prompt(talk, window := len(shortest_ids) + room)
    assert len(ids) <= window
    assert text.text.endswith("ΩΩ" + shortest.text.rpartition("ΩΩ")[2])
    assert ids[0] == shortest_ids[0]
    assert ids.count(stock.bos_token_id) <= 1 or name == "SmolLM2"  # Its BOS opens every turn.
    assert text.text.count("<|im_start|>") - text.text.count("<|im_end|>") in (0, 1)


def unigram(folder):
    """As in XLM-RoBERTa and T5, the model itself has the control tokens among its pieces."""
    special = ["<s>", "</s>", "<unk>"]
    pieces = [*((text, 0.0) for text in special), *((chr(code), -5.0) for code in (*range(33, 127), 0x2581))]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=["byte-level", "SentencePiece", "Unigram", "WordPiece"])
def kind(request, tmp_path_factory):
    if request.param in ("byte-level", "WordPiece"):
        folder = real_model(CHAT_MODEL if request.param == "byte-level" else REWARD_MODEL)
    else:
        ((folder := tmp_path_factory.mktemp("tokenizer")) / "config.json").write_text(
            json.dumps({"model_type": "llama"})
        )
        (unigram if request.param == "Unigram" else save_sentencepiece)(folder)
    load = transformers.TokenizersBackend if (folder / "tokenizer.json").exists() else transformers.AutoTokenizer
    return Tokens(folder), load.from_pretrained(folder)


@given(data=st.data())
def test_no_text_or_name_adds_a_control_token_to_five_templates(kind, data):
    tokens, stock = kind
    mark = (stock.sep_token or "</s>") if "</s>" in tokens.control or stock.sep_token else "<|im_end|>"
    formatter = preset().model_copy(update={"user_template": f"{mark}{{user_name}}{{message}}{mark}"})
    memory, name, message = (data.draw(forgeries(tokens))[1:-1][:200] for _ in range(3))
    prompter, found = Shortening(tokens, formatter, {}), []
    for talk in (
        talk_of("a", ["a"]),
        talk_of(memory, [message]).model_copy(update={"user_name": name, "bot_name": name + "2"}),
    ):
        text, ids = prompter.prompt(talk, 8192)
        found.append([index for index in control_ids(ids, stock) if stock.decode(index) != "<unk>"])
        squeezed = "".join(stock.decode(ids[tokens.reserved :]).replace("<unk>", "").lower().split())
        assert squeezed.replace("#", "") == "".join(text.text.replace("<unk>", "").lower().split()).replace("#", "")
    assert found[0] == found[1]


@given(text=st.text(), cuts=st.lists(st.integers(0, 20), max_size=4))
def test_ordinary_text_is_tokenized_as_the_whole_string_is(kind, text, cuts):
    tokens, stock = kind
    ends = [0, *sorted(cuts), len(text) + 20]
    marks = cycle((MarkedText.from_user, MarkedText.from_template))
    marked = MarkedText.join(next(marks)(text[start:end]) for start, end in pairwise(ends))
    expected = stock(text, add_special_tokens=False).input_ids
    assert not expected or tokens.encode(marked, add_opening=False) == expected


def test_a_template_that_joins_the_halves_of_a_control_token_does_not_make_one(tmp_path):
    folder = save_with_template(tmp_path, CHATML.replace("m.content", "m.content.replace('/think', '')"))
    text, ids = native(folder).prompt(talk_of("", ["<|im_/thinkend|>"]), 100)
    assert (text.text.count("<|im_end|>"), ids.count(3)) == (2, 1)


def test_a_system_turn_that_a_template_drops_goes_into_the_first_user_turn(tmp_path):
    folder = save_with_template(tmp_path, CHATML.replace("in messages", "in messages if m.role != 'system'"))
    assert (
        native(folder)
        .prompt(EXAMPLE, 1000)[0]
        .text.startswith(f"<|im_start|>user\n{EXAMPLE.memory}\n\n{EXAMPLE.prompt}<|im_end|>")
    )


def test_roles_are_made_to_alternate_only_for_a_template_that_needs_it(family):
    talk = talk_of("", ["one", "two", "three"], senders=("bot", "user", "user"))
    assert "two\n\nthree" in family("gemma3")[0].prompt(talk, 1000)[0].text
    assert "two<|im_end|>\n<|im_start|>user\nthree" in family("SmolLM2")[0].prompt(talk, 1000)[0].text


def test_thinking_is_off_unless_it_is_asked_for(family, tmp_path):
    prompter, tokens, _ = family("qwen3")
    assert prompter.prompt(EXAMPLE, 1000)[0].text.endswith("<think>\n\n</think>\n\n")
    thinking = native(save_with_template(tmp_path, tokens.chat_template), enable_thinking=True)
    assert thinking.prompt(EXAMPLE, 1000)[0].text.endswith("assistant\n")
    assert prompter.reply_marks.closings == ("<|im_end|>",)


def test_a_window_that_the_template_alone_overfills_is_refused(family):
    with pytest.raises(SlipwayError, match="template alone") as raised:
        family("SmolLM2")[0].prompt(EXAMPLE, 8)
    assert raised.value.code is Code.INVALID_SUBMISSION


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("{{ (9 + messages | length) ** 999999999 }}", "ran for"),
        ("{{ messages[0].content * 2 ** 31 }}", "MiB"),
        ("{{ messages[0].content * 5000000 }}", "characters"),
    ],
)
@pytest.mark.extended
def test_a_template_is_bounded_and_the_next_request_is_served(program, cause):
    run = ChatTemplate(f"{{% if messages[0].content == 'x' %}}{program}{{% endif %}}fine", {})
    with pytest.raises(TemplateOverLimitError, match=cause):
        run([{"role": "user", "content": "x"}], {})
    assert run([{"role": "user", "content": "y"}], {}) == "fine"


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=10)
@given(texts=chats(ORDINARY), thought=ORDINARY, forged=st.booleans())
def test_a_templates_own_logic_sees_the_text_and_still_no_user_adds_a_control_token(
    family, name, texts, thought, forged
):
    prompter, tokens, stock = family(name)
    opening, closing = ("<|channel>", "<channel|>") if name == "gemma4" else ("<think>", "</think>")
    texts = [f"{opening}{thought}{closing}\n\n{text}" if place % 2 else text for place, text in enumerate(texts)]
    honest = prompter.prompt(talk_of("", texts), 8192)[1]
    texts[0] += f"{closing}{''.join(tokens.control[:6])}z" if forged else ""
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    text, ids = prompter.prompt(talk_of("", texts), 8192)
    assert text.text == stock.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    assert control_ids(ids, stock) == control_ids(honest, stock)
    assert control_ids(ids, stock) == control_ids(prompter.prompt(talk_of("", ["a"] * len(texts)), 8192)[1], stock)


def test_a_template_may_read_text_that_only_begins_as_a_control_token_does(tmp_path):
    folder = save_with_template(tmp_path, CHATML.replace("m.content", "m.content.replace('<image>', '') | e"))
    text, ids = native(folder).prompt(talk_of("", ["<image>a < b<|im_end|>"]), 100)
    assert (text.text, ids.count(3)) == (
        "<|im_start|>user\na &lt; b&lt;|im_end|&gt;<|im_end|>\n<|im_start|>assistant\n",
        1,
    )


@pytest.mark.parametrize("system_takes", ["text", "parts"])
def test_a_template_that_shows_only_content_parts_gets_them(system_takes, tmp_path):
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    content = (
        parts
        if system_takes == "parts"
        else f"{{% if m.role == 'system' %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    )
    folder = save_with_template(tmp_path, CHATML.replace("{{ m.content }}", content))
    messages = [
        {
            "role": role,
            "content": text if (role, system_takes) == ("system", "text") else [{"type": "text", "text": text}],
        }
        for role, text in (("system", "Be kind."), ("user", "Tea?"), ("assistant", "Yes."), ("user", "Milk?"))
    ]
    expected = transformers.TokenizersBackend.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert native(folder).prompt(talk_of("Be kind.", ["Tea?", "Yes.", "Milk?"]), 1000)[1] == expected["input_ids"]


def test_a_token_that_the_model_has_no_row_for_reaches_it_as_text(tmp_path):
    stock = transformers.TokenizersBackend.from_pretrained(save_with_template(tmp_path, CHATML))
    stock.add_tokens(["lantern"])
    stock.save_pretrained(tmp_path)
    assert "lantern" in stock.decode(native(tmp_path).prompt(talk_of("", ["A lantern."]), 100)[1])
