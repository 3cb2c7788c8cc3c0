import asyncio
import json
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import preset
from slipway.chat.messages import Chat, Message
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.reasoning import left_open
from slipway.storage.formats import Spec
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from slipway_modeling.tokens import Tokens
from slipway_predictor import reward as reward_module
from slipway_predictor.requests import Call
from slipway_predictor.reward import RewardModel
from tests.support.cases import REWARD_MODEL, real_model
from tests.support.models import save_reward_model
from tests.support.predicting import Writing, predictor_with
from tests.support.repos import quantized
from tests.support.tokenizers import save_sentencepiece, save_tekken

pytestmark = pytest.mark.models

CPU = torch.device("cpu")
TRAPS = st.sampled_from(["'", '"', "$(HOME)", "$$", "{{ 7 * 7 }}", "{% raw %}", "%s", "\\", "\r\n", "#", ": ", "<b>"])
NASTY = st.lists(
    TRAPS | st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1), min_size=1, max_size=4
).map("".join)


MISTYPED = re.compile(r"\\[n\n]")  # Intake repairs these.


@pytest.fixture(scope="module")
def tokens(tiny_build):
    return Tokens(tiny_build)


def predictor_for(tokens, engine, reward=None, **conf):
    """Through all that a submitter's text passes: Airflow's conf, intake, and the spec's bytes."""
    submission = validate(json.loads(json.dumps({"model_repo": "a/b", **conf})), Policy()).submission
    submission = submission.with_formatter(submission.formatter or preset(), Policy())
    spec = Spec.read(Spec.of(submission, "s", {"model": "m"}).model_dump_json().encode())
    predictor = predictor_with(spec, tokens, engine, reward)
    return lambda instance: asyncio.run(predictor.predict(instance, Call(spec.generation_params)))


@given(
    text=NASTY.filter(lambda cue: not left_open(cue) and not MISTYPED.search(cue)),
    message=NASTY,
    stop=NASTY.filter(lambda word: "\ue000" not in word and not MISTYPED.search(word) and "," not in word),
)
def test_any_text_reaches_the_prompt_and_the_stop_words_unchanged(tokens, text, message, stop):
    literal = text.replace("{", "{{").replace("}", "}}")
    formatter = dict.fromkeys(("memory_template", "prompt_template", "response_template"), literal)
    formatter["user_template"] = formatter["bot_template"] = literal + "{message}"
    engine = Writing(tokens, (f"\ue000{stop}\ue000", 0))
    params = {"stopping_words": [stop], "max_input_tokens": 8192}
    predictor = predictor_for(tokens, engine, formatter=formatter, generation_params=params)
    prediction = predictor(Chat([Message("user", message)]))
    assert prediction.model_input == text * 3 + message + text
    assert tokens.decode(engine.prompts[0][1:], continuing=False) == prediction.model_input
    assert prediction.model_output == "\ue000"


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", "<s><s>hi"])
def test_a_prompt_has_one_bos(tokens, prompt):
    ids = tokens.encode(prompt)
    assert (ids[0], ids.count(0)) == (0, 1)


@pytest.mark.parametrize("memory", ["{memory}", "<s>{memory}"])
def test_the_engine_gets_a_full_window_and_no_more(tokens, memory):
    engine = Writing(tokens, ("x", 0))
    prediction = predictor_for(tokens, engine, max_input_tokens=40, memory_template=memory)(EXAMPLE_CHAT)
    assert 38 <= len(engine.prompts[0]) <= 40
    assert engine.prompts[0] == tokens.encode(prediction.model_input)


def test_a_special_token_stops_as_a_token_and_never_shows(tokens):
    assert tokens.end_ids | tokens.special_ids(["<|im_end|>", "plain"]) == {1, 3}
    engine = Writing(tokens, ("a<|im_start|>b<|im_end|>c", 0))
    assert predictor_for(tokens, engine, stopping_words=["<|im_end|>"])("p").model_output == "ab"


def test_a_sentencepiece_reply_keeps_its_first_space(repo):
    save_sentencepiece(repo)
    tokens = Tokens(repo)
    prompt, whole = tokens.encode("the storm"), tokens.encode("the storm has come")
    assert tokens.decode(whole[len(prompt) :], continuing=True) == " has come"


def test_an_empty_candidate_wins_only_if_all_are_empty(tokens):
    ranked = predictor_for(tokens, Writing(tokens, (" \nx", -0.1), ("b", -3), ("a", -2)))("p")
    assert [candidate.text for candidate in ranked.candidates] == ["a", "b", " "]
    assert (ranked.model_output, ranked.reward_input) == ("a", None)
    assert predictor_for(tokens, Writing(tokens, ("", -1), ("\n", -2)))("p").model_output == ""


@pytest.mark.parametrize(("family", "labels"), [("gpt2", 2), ("gpt2", 1), ("llama", 1), ("bert", 2)])
@torch.no_grad()
def test_a_batch_scores_as_one_by_one_and_a_short_window_loses_the_start(family, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(reward_module, "REWARD_BATCH_TOKENS", 100)  # So that the long ones take several batches.
    folder = save_reward_model(tmp_path, family, num_labels=labels, max_position_embeddings=48)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left")
    candidates, reward = (
        ["", " yes", " a much longer reply than that", " ends in</s>", " yes"],
        RewardModel(folder, CPU, preset()),
    )
    for prompt in ("Hello:", "Mara keeps the lighthouse. " * 40):
        alone = [tokenizer(prompt + text, truncation=True, max_length=48, return_tensors="pt") for text in candidates]
        expected = [stock(input_ids=inputs.input_ids).logits[0, -1].item() for inputs in alone]
        assert reward.score([MarkedText.from_template(prompt + text) for text in candidates]) == pytest.approx(
            expected, abs=1e-4
        )
        assert len(set(expected)) == 4


@pytest.mark.extended
def test_a_real_classifier_overrules_the_models_own_ranking(tokens):
    engine = Writing(tokens, (" This is awful and I hate it.", -0.1), (" What a wonderful, lovely day!", -9))
    reward = RewardModel(real_model(REWARD_MODEL), CPU, preset())
    prediction = predictor_for(
        tokens, engine, reward, formatter="chatml", reward_repo="a/c", reward_formatter="pygmalion"
    )(EXAMPLE_CHAT)
    assert prediction.model_output == " What a wonderful, lovely day!"
    assert prediction.reward_input.startswith("Mara's Persona:")
    assert prediction.reward_input.endswith("Mara: What a wonderful, lovely day!")


def test_a_tekken_file_alone_tokenizes_with_mistrals_ids_and_a_bos(repo, tmp_path):
    save_tekken(repo)
    tokens = Tokens(quantized(repo, tmp_path / "build"))
    assert tokens.encode("[INST]hey[/INST]") == [1, 3, 16 + 256, 16 + ord("y"), 4]
    assert 2 in tokens.end_ids
