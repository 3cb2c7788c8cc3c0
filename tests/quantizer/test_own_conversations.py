"""Builds that are calibrated on an owner's suite."""

import pytest
import transformers

from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.texts import calibration_texts
from slipway.storage.formats import Manifest
from slipway_modeling.tokens import Tokens
from slipway_quantizer.layerwise.samples import conversations_of, token_rows
from tests.support.evals import stored_suite
from tests.support.models import edit_json
from tests.support.repos import contents, quantized

pytestmark = pytest.mark.models

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No ' + m.content) }}{% endif %}"
    "[[{{ m.role }}]]{{ m.content }}{% endfor %}"
)


def chat(*said, system="Be brief."):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}, *turns]}


def shown(repo, suite, most=6144):
    edit_json(repo / "tokenizer_config.json", chat_template=TEMPLATE)
    rows = token_rows(calibration_texts(), Tokens(repo), length=128, most=most, own=conversations_of(suite))
    assert rows.shape == (most // 128, 128)
    return transformers.AutoTokenizer.from_pretrained(repo).decode(rows[:, 1:].flatten())


def test_a_small_suite_comes_first_with_its_replies_and_the_packages_text_fills_the_rest(repo, tmp_path):
    cases = [chat("Ping 1", "Pong 1"), chat("Ping 2", "Pong 2"), chat("Ping 3") | {"assert": [{"type": "is-json"}]}]
    text = shown(repo, stored_suite(tmp_path / "suite", cases))
    assert "[[user]]Ping 2[[assistant]]Pong 2" in text[:200]
    assert ("[[user]]Ping 3" in text[:200], text.count("Be brief."), text.count("Ping")) == (True, 1, 3)


def test_a_large_suite_is_sampled_from_end_to_end_and_no_long_conversation_crowds_out_the_others(repo, tmp_path):
    cases = [chat("word " * 3000, f"<{number}>", system="rule " * 3000) for number in range(100)]
    text = shown(repo, stored_suite(tmp_path / "suite", cases))
    seen = [number for number in range(100) if f"<{number}>" in text]
    assert (len(seen) >= 15, min(seen) < 30, max(seen) > 70) == (True, True, True)


def test_a_conversation_that_the_template_refuses_is_plain_text_and_is_not_logged(repo, tmp_path, caplog):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Secret"}]
    with_tool = {"messages": [*chat("Look it up")["messages"], *turns], "expected": "Done"}
    text = shown(repo, stored_suite(tmp_path / "suite", [with_tool, chat("Ping", "Pong")]))
    assert ("Tool: Secret" in text, "[[user]]Ping" in text, "Secret" in caplog.text) == (True, True, False)


def test_the_suite_and_its_owner_are_part_of_the_recipe_and_only_the_suite_changes_the_weights(tiny_llama, tmp_path):
    def built(name, suite):
        files = contents(quantized(tiny_llama, tmp_path / name, "w4a16", calibrate=True, suite=suite))
        return Manifest.read(files.pop("manifest.json")).calibration, files

    suite = stored_suite(tmp_path / "suite", [chat("7" * 300, "8" * 300)] * 20)
    plain, mine, theirs = built("a", None), built("b", suite), built("c", suite.model_copy(update={"owner": "bob"}))
    assert len({plain[0], mine[0], theirs[0]}) == 3
    assert plain[1] != mine[1] == theirs[1]


def test_a_suite_that_is_gone_or_damaged_is_named(tiny_llama, tmp_path):
    suite = stored_suite(folder := tmp_path / "suite", [chat("Ping", "Pong")])
    for change, code in (
        (lambda path: path.write_text("x"), Code.STORAGE_UNAVAILABLE),
        (lambda path: path.unlink(), Code.INVALID_SUBMISSION),
    ):
        change(folder / "cases.jsonl")
        with pytest.raises(SlipwayError, match="The suite") as raised:
            quantized(tiny_llama, tmp_path / "build", "w4a16", calibrate=True, suite=suite)
        assert raised.value.code is code
