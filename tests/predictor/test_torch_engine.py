from collections import Counter

import pytest
import torch
import transformers

from slipway.submission.generation import GenerationParams
from slipway_modeling.loader import load_model
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines import shared_decoder
from slipway_predictor.engines.sampling import sample
from slipway_predictor.engines.shared_decoder import SharedDecoder
from slipway_predictor.engines.torch_engine import TorchEngine
from tests.support.models import FAMILIES, save_model
from tests.support.predicting import complete
from tests.support.repos import quantized

pytestmark = pytest.mark.models

CPU = torch.device("cpu")
PROMPT = list(range(5, 45))


def engine_for(folder):
    return TorchEngine(folder, GenerationParams(), CPU)


def stock(folder):
    # It leaves quantized experts in bf16, whatever type it is asked for.
    return torch.nn.Module.float(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_match_stock_transformers_while_candidates_diverge_and_drop_out(family, tmp_path):
    folder = quantized(save_model(tmp_path / "source", family), tmp_path / "build")
    decoder, reference = engine_for(folder).decoder, stock(folder)
    assert isinstance(decoder, SharedDecoder) == (family in ("llama", "nemo", "qwen2", "qwen3"))
    rows = torch.tensor([PROMPT] * 3)
    logits = decoder.prefill(rows[0], 3, 4).expand(3, -1)
    for step in range(4):
        torch.testing.assert_close(logits, reference(rows).logits[:, -1], atol=0.01, rtol=0)
        rows = torch.cat([rows, torch.arange(len(rows))[:, None] + 50 + step], dim=1)
        if step == 2:
            decoder.keep(kept := torch.tensor([0, 2]))
            rows = rows[kept]
        logits = decoder.step(rows[:, -1])


@pytest.mark.extended
def test_greedy_output_of_a_real_model_matches_stock_transformers(real_build):
    folder = real_build("w8a16")
    tokens, reference = Tokens(folder), stock(folder)
    prompt = tokens.encode("<|im_start|>user\nName three colours.<|im_end|>\n<|im_start|>assistant\n")
    expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :]
    found = complete(folder, prompt, temperature=0, max_output_tokens=24)
    assert found.model_output == transformers.AutoTokenizer.from_pretrained(folder).decode(
        expected, skip_special_tokens=True
    )


@torch.no_grad()
def test_the_fast_path_works_without_the_deprecated_operators(tiny_build, monkeypatch):
    monkeypatch.setattr(shared_decoder, "_FP16_MAX", 0)
    decoder = SharedDecoder(load_model(transformers.AutoModelForCausalLM, tiny_build, CPU))
    expected = stock(tiny_build)(torch.tensor([PROMPT])).logits[:, -1]
    torch.testing.assert_close(decoder.prefill(torch.tensor(PROMPT), 1, 1), expected, atol=1e-4, rtol=0)


def test_best_of_and_max_output_tokens_set_the_number_and_length_of_candidates(tiny_build):
    torch.manual_seed(0)
    short, long = (complete(tiny_build, PROMPT, best_of=5, max_output_tokens=most).candidates for most in (2, 40))
    assert len({each.text for each in long}) == len(short) == 5
    assert max(len(each.text) for each in short) < 25 < max(len(each.text) for each in long)


def test_a_candidate_stops_at_a_stop_word_that_spans_tokens(tiny_build):
    whole = complete(tiny_build, PROMPT, temperature=0)
    word = next(whole.model_output[n : n + 9] for n in range(5, 40) if "\ufffd" not in whole.model_output[n + 8])
    stopped = complete(tiny_build, PROMPT, temperature=0, stopping_words=(word,))
    assert stopped.model_output == whole.model_output.partition(word)[0]
    assert stopped.output_tokens < whole.output_tokens


@torch.no_grad()
def test_a_candidates_score_is_its_mean_log_probability(tiny_build):
    output = stock(tiny_build).generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.cat(output.logits).log_softmax(1).amax(1).mean().item()
    [found] = complete(tiny_build, PROMPT, temperature=0, max_output_tokens=5).candidates
    assert found.score == pytest.approx(expected, abs=0.01)


LOGITS = torch.tensor([0.5, 0.25, 0.15, 0.1]).log() + 2


def shares(replies=(), prompt=(3,), **params):
    torch.manual_seed(0)
    so_far = torch.tensor([replies] * 20_000, dtype=torch.long)
    chosen = sample(LOGITS.expand(20_000, -1), torch.tensor(prompt), so_far, GenerationParams(**params), None)
    counts = Counter(chosen.tolist())
    return [counts[token] / 20_000 for token in range(4)]


def softmax(logits):
    return pytest.approx(torch.as_tensor(logits).softmax(0).tolist(), abs=0.015)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.725, 0.181, 0.065, 0.029]),
        ({"top_k": 2}, [2 / 3, 1 / 3, 0, 0]),
        ({"top_k": -1}, [0.5, 0.25, 0.15, 0.1]),
        ({"top_p": 0.8}, [0.556, 0.278, 0.167, 0]),
        ({"top_p": 0.01, "top_k": 0}, [1, 0, 0, 0]),
        ({"min_p": 0.4}, [2 / 3, 1 / 3, 0, 0]),
        # top_p sees what top_k left, and min_p what temperature made.
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"temperature": 0.5, "min_p": 0.4}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_each_parameter_shapes_the_distribution(params, expected):
    assert shares(**params) == pytest.approx(expected, abs=0.015)


def test_presence_penalty_counts_a_token_of_the_reply_once():
    assert shares(replies=(0, 0, 1), presence_penalty=1) == softmax(LOGITS - torch.tensor([1, 1, 0, 0]))


def test_frequency_penalty_counts_each_use_in_the_reply():
    assert shares(replies=(0, 0, 1), frequency_penalty=1) == softmax(LOGITS - torch.tensor([2, 1, 0, 0]))


def test_repetition_penalty_counts_the_prompt_too_and_pushes_both_signs_down():
    assert shares(replies=(0,), repetition_penalty=2) == softmax(LOGITS * torch.tensor([0.5, 1, 1, 2]))
