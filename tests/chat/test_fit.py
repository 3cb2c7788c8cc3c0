import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.formatter import PRESETS, Formatter, preset
from slipway.chat.messages import Chat
from slipway.chat.prompts.fit import Draft, fit_draft, fit_finished_prompt
from slipway.chat.prompts.pieces import Piece
from slipway.chat.prompts.rendering import FiveTemplates, render_prompt
from slipway.chat.protocol import Conversation, Turn
from tests.support.tokenizers import byte_level

BARE = Formatter(
    memory_template="{memory}",
    prompt_template="{prompt}",
    bot_template="B{message}",
    user_template="U{message}",
    response_template=">>",
)
TALK = Conversation(
    memory="0123456789",
    prompt="scene",
    chat_history=[Turn(sender=sender, message=text) for sender, text in (("Ann", "aaa"), ("x", "bbb"), ("bot", "ccc"))],
    bot_name="Ann",
)


def fit_prompt(talk, formatter, starts, window):
    return (templates := FiveTemplates(formatter)).render(fit_draft(Chat.of(talk), templates, starts, window))


def build_prompt(*arguments):
    return fit_prompt(*arguments).text


def characters(text):
    return range(len(text))


def real_starts(text):
    return [start for start, _ in byte_level().encode(str(text), add_special_tokens=False).offsets]


def test_a_prompt_is_memory_prompt_history_and_cue_with_nothing_between():
    assert build_prompt(TALK, BARE, characters, 100) == "0123456789sceneBaaaUbbbBccc>>"


def test_memory_loses_its_end_at_half_the_window_and_the_oldest_text_its_start():
    assert build_prompt(TALK, BARE, characters, 16) == "01234567UbBccc>>"


def test_a_sender_with_the_users_name_is_the_user():
    assert build_prompt(TALK.model_copy(update={"user_name": "bot"}), BARE, characters, 100).endswith("BaaaUbbbUccc>>")


def test_truncate_by_message_drops_whole_messages():
    by_message = BARE.model_copy(update={"truncate_by_message": True})
    assert build_prompt(TALK, by_message, characters, 16) == "01234567Bccc>>"


def test_the_cue_is_kept_when_nothing_else_fits():
    assert build_prompt(TALK, BARE, characters, 1) == ">>"


def test_a_finished_prompt_loses_its_start():
    assert fit_finished_prompt("abcdef", characters, 4).text == "cdef"


def test_what_is_left_of_a_users_text_is_still_marked_as_theirs():
    assert fit_prompt(TALK, BARE, characters, 16).pieces == [
        *(Piece("01234567", True), Piece("U", False), Piece("b", True)),
        *(Piece("B", False), Piece("ccc", True), Piece(">>", False)),
    ]


TALKS = st.builds(Conversation, memory=st.text(), prompt=st.text(), chat_history=st.lists(st.builds(Turn), max_size=6))


def formatted_by_python(talk, formatter):
    """The memory, the messages and the cue."""
    values = talk.model_dump()
    turns = [
        (formatter.bot_template if turn.sender in ("Bot", "bot") else formatter.user_template).format(
            **values, **dict(turn)
        )
        for turn in talk.chat_history
    ]
    scene, cue = formatter.prompt_template.format(**values), formatter.response_template.format(**values)
    return formatter.memory_template.format(**values), [scene, *turns], cue


@given(TALKS, st.sampled_from(list(PRESETS)))
def test_a_template_is_filled_as_python_fills_it(talk, name):
    formatter = preset(name).model_copy(update={"prompt_template": "{{{prompt}}} {user_name}{prompt}"})
    memory, messages, cue = formatted_by_python(talk, formatter)
    assert str(render_prompt(Chat.of(talk), formatter)) == memory + "".join(messages) + cue


# Their letters are in no template, so a pattern can tell texts from templates.
WORDS = st.lists(st.sampled_from(["é", "щ", "龍", "🙂", "ñ ñ"]), max_size=40).map("".join)
TURNS = st.lists(st.builds(Turn, sender=st.sampled_from(["Bot", "User"]), message=WORDS), min_size=1, max_size=6)
TEXT = "([éщ龍🙂ñ ]*)"


def pattern(template):
    filled = template.format(bot_name="Bot", user_name="User", memory="@", prompt="@", message="@")
    return re.escape(filled).replace("@", TEXT)


@given(
    st.builds(Conversation, memory=WORDS, prompt=WORDS, chat_history=TURNS),
    st.sampled_from(list(PRESETS)),
    st.booleans(),
    st.integers(260, 500),
)
def test_any_prompt_fits_has_whole_templates_and_keeps_the_end_of_the_last_message(talk, name, by_message, window):
    formatter = preset(name).model_copy(update={"truncate_by_message": by_message})
    memory, messages, cue = formatted_by_python(talk, formatter)
    prompt = build_prompt(talk, formatter, real_starts, window)
    if len(real_starts(whole := memory + "".join(messages) + cue)) <= window:
        assert prompt == whole
        return
    assert len(real_starts(prompt)) <= window
    first, scene, bot, user, last = map(pattern, formatter.templates().values())
    scene = scene if name in ("mistral", "gemma") else f"(?:{scene})?"  # In these two it closes the memory's turn.
    turn = talk.chat_history[-1]
    found = re.fullmatch(f"{first}{scene}(?:{bot}|{user})*{bot if turn.sender == 'Bot' else user}{last}", prompt)
    assert talk.memory.startswith(found[1].rstrip())
    assert turn.message.endswith(kept := found.groups()[-1])
    assert kept or not turn.message
    # It leaves no more unused than one more message, or one more template and character, would take.
    unit = max(len(real_starts(each)) for each in (messages if by_message else formatter.templates().values()))
    fullest = min(window, min(len(real_starts(memory)), window // 2) + len(real_starts("".join(messages) + cue)))
    assert len(real_starts(prompt)) >= fullest - unit - 8


@given(TALKS, st.sampled_from(list(PRESETS)), st.integers(1, 120))
def test_a_window_of_any_size_is_kept_to_unless_the_cue_alone_is_longer(talk, name, window):
    prompt, cue = build_prompt(talk, preset(name), real_starts, window), formatted_by_python(talk, preset(name))[2]
    assert prompt.endswith(cue)
    assert prompt == cue or len(real_starts(prompt)) <= window


def test_a_long_memory_and_a_long_message_are_both_shortened():
    talk = Conversation(memory="first " + "m " * 1000, chat_history=[Turn(sender="u", message="w " * 1000 + "last")])
    turns = r"<\|im_start\|>system\nfirst[ m]+<\|im_end\|>\n<\|im_start\|>user\nUser: [ w]+last<\|im_end\|>\n"
    assert re.fullmatch(
        turns + r"<\|im_start\|>assistant\nBot:", build_prompt(talk, preset("chatml"), real_starts, 256)
    )


@pytest.mark.parametrize("by_message", [False, True])
@pytest.mark.parametrize("message", ["x" * 50_000, "abc", ""], ids=["long", "short", "empty"])
def test_a_template_that_repeats_its_text_is_rendered_only_as_far_as_the_window_needs(message, by_message):
    repeated = {"user_template": "{message}" * 1800, "memory_template": "{memory}" * 1800}
    formatter = BARE.model_copy(update=repeated | {"truncate_by_message": by_message})
    talk = Conversation(memory="m" * 50_000, chat_history=[Turn(sender="user", message=message)] * 3000)
    assert len(FiveTemplates(formatter).render(Draft.of(Chat.of(talk)), 6400)) < 120_000
    assert build_prompt(talk, formatter, characters, 100) == ">>"
