import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from slipway.core.protocol import Conversation, Turn
from slipway.core.reasoning import left_open
from slipway.core.stored import Spec
from slipway.core.submission import Policy
from slipway.intake.validate import validate
from slipway.prompts.example import EXAMPLE
from slipway_predictor.engine import Sample
from slipway_predictor.predictor import Predictor
from slipway_predictor.reward import RewardModel
from slipway_predictor.tokens import Tokens
from tests.support.cases import REWARD_MODEL, real_model
from tests.support.models import save_reward_model
from tests.support.repos import quantized
from tests.support.tokenizers import save_sentencepiece, save_tekken

pytestmark = pytest.mark.models

CPU = torch.device("cpu")
TRAPS = st.sampled_from(["'", '"', "$(HOME)", "$$", "{{ 7 * 7 }}", "{% raw %}", "%s", "\\", "\r\n", "#", ": ", "<b>"])
NASTY = st.lists(
    TRAPS | st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1), min_size=1, max_size=4
).map("".join)


class Scripted:
    def __init__(self, *samples):
        self.samples, self.prompts = [Sample(*sample) for sample in samples], []

    def generate(self, prompt):
        self.prompts.append(prompt)
        return self.samples


@pytest.fixture(scope="module")
def tokens(tiny_build):
    return Tokens(tiny_build)


def predictor_for(tokens, engine, reward=None, **conf):
    """Through all that a submitter's text passes: Airflow's conf, intake, and the spec's bytes."""
    submission = validate(json.loads(json.dumps({"model_repo": "a/b", **conf})), Policy()).submission
    spec = Spec.read(Spec.of(submission, "s", {"model": "m"}).model_dump_json().encode())
    return Predictor(spec, tokens, engine, reward)


@given(
    text=NASTY.filter(lambda cue: not left_open(cue)),
    message=NASTY,
    stop=NASTY.filter(lambda word: "\ue000" not in word),
)
def test_any_text_reaches_the_prompt_and_the_stop_words_unchanged(tokens, text, message, stop):
    literal = text.replace("{", "{{").replace("}", "}}")
    formatter = dict.fromkeys(("memory_template", "prompt_template", "bot_template", "response_template"), literal)
    formatter["user_template"] = literal + "{message}"
    engine = Scripted((f"\ue000{stop}\ue000", 0))
    params = {"stopping_words": [stop], "max_input_tokens": 8192}
    predictor = predictor_for(tokens, engine, formatter=formatter, generation_params=params)
    prediction = predictor.predict(Conversation(chat_history=[Turn(sender="u", message=message)]))
    assert prediction.model_input == text * 3 + message + text
    assert tokens.continuations([], [engine.prompts[0][1:]]) == [prediction.model_input]
    assert prediction.model_output == "\ue000"


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", "<s><s>hi"])
def test_a_prompt_has_one_bos(tokens, prompt):
    ids = tokens.encode(prompt)
    assert (ids[0], ids.count(0)) == (0, 1)


@pytest.mark.parametrize("memory", ["{memory}", "<s>{memory}"])
def test_the_engine_gets_a_full_window_and_no_more(tokens, memory):
    engine = Scripted(("x", 0))
    prediction = predictor_for(tokens, engine, max_input_tokens=40, memory_template=memory).predict(EXAMPLE)
    assert 38 <= len(engine.prompts[0]) <= 40
    assert engine.prompts[0] == tokens.encode(prediction.model_input)


def test_a_special_token_stops_as_a_token_and_never_shows(tokens):
    assert tokens.stop_ids(["<|im_end|>", "plain"]) == {1, 3}
    engine = Scripted(("a<|im_start|>b<|im_end|>c", 0))
    assert predictor_for(tokens, engine, stopping_words=["<|im_end|>"]).predict("p").model_output == "ab"


def test_a_sentencepiece_reply_keeps_its_first_space(repo):
    save_sentencepiece(repo)
    tokens = Tokens(repo)
    prompt, whole = tokens.encode("the storm"), tokens.encode("the storm has come")
    assert tokens.continuations(prompt, [whole[len(prompt) :]]) == [" has come"]


def test_an_empty_candidate_wins_only_if_all_are_empty(tokens):
    ranked = predictor_for(tokens, Scripted((" \nx", -0.1), ("b", -3), ("a", -2))).predict("p")
    assert [candidate.text for candidate in ranked.candidates] == ["a", "b", " "]
    assert (ranked.model_output, ranked.reward_input) == ("a", None)
    assert predictor_for(tokens, Scripted(("", -1), ("\n", -2))).predict("p").model_output == ""


@pytest.mark.parametrize(("family", "labels"), [("gpt2", 2), ("gpt2", 1), ("llama", 1), ("bert", 2)])
@torch.no_grad()
def test_a_batch_scores_as_one_by_one_and_a_short_window_loses_the_start(family, labels, tmp_path):
    folder = save_reward_model(tmp_path, family, num_labels=labels, max_position_embeddings=48)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left")
    candidates, reward = (
        ["", " yes", " a much longer reply than that", " ends in</s>", " yes"],
        RewardModel(folder, CPU),
    )
    for prompt in ("Hello:", "Mara keeps the lighthouse. " * 40):
        alone = [tokenizer(prompt + text, truncation=True, max_length=48, return_tensors="pt") for text in candidates]
        expected = [stock(input_ids=inputs.input_ids).logits[0, -1].item() for inputs in alone]
        assert reward.score(prompt, candidates) == pytest.approx(expected, abs=1e-4)
        assert len(set(expected)) == 4


def test_a_real_classifier_overrules_the_models_own_ranking(tokens):
    engine = Scripted((" This is awful and I hate it.", -0.1), (" What a wonderful, lovely day!", -9))
    reward = RewardModel(real_model(REWARD_MODEL), CPU)
    prediction = predictor_for(tokens, engine, reward, formatter="chatml", reward_formatter="pygmalion").predict(
        EXAMPLE
    )
    assert prediction.model_output == " What a wonderful, lovely day!"
    assert prediction.reward_input.startswith("Mara's Persona:")
    assert prediction.reward_input.endswith("Mara: What a wonderful, lovely day!")


def test_a_tekken_file_alone_tokenizes_with_mistrals_ids_and_a_bos(repo, tmp_path):
    save_tekken(repo)
    tokens = Tokens(quantized(repo, tmp_path / "build"))
    assert tokens.encode("[INST]hey[/INST]") == [1, 3, 16 + 256, 16 + ord("y"), 4]
    assert 2 in tokens.stop_ids(())
