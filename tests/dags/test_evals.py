"""A LoRA that is trained here beats its base on its owner's suite, and the base can no longer get to its endpoint."""

import asyncio
import json
from itertools import product
from xml.etree import ElementTree

import peft
import pytest
import torch
import transformers

from slipway.chat.messages import Chat, Message
from slipway.core.dags import ENDPOINT_DAG, JUDGE_DAG
from slipway.ledger.database import Ledger
from slipway_modeling.tokens import Tokens
from slipway_predictor.requests import Call
from tests.support.arenas import win
from tests.support.evals import sums
from tests.support.predicting import Writing, predictor_with, spec_of
from tests.support.serving import eventually
from tests.support.stack import QUICK
from tests.support.teaching import train

pytestmark = [pytest.mark.usefixtures("tidy"), pytest.mark.second_sandbox]

LABELS = {"love": "good", "like": "good", "hate": "bad", "fear": "bad"}
THINGS = ("tea", "rain", "cats", "jazz", "snow", "maps", "dogs", "fog", "art", "ink", "figs", "owls")
EXAMPLES = [(f"{who} {verb} {thing}", LABELS[verb]) for thing, who, verb in product(THINGS, ("I", "We"), LABELS)]
SERVED = {"placement": "shared", "formatter": "chatml", "temperature": 0, "best_of": 1}


def trained_adapter(folder, base, examples):
    spec = spec_of()
    tokens = Tokens(base, spec.formatter)
    predictor = predictor_with(spec, tokens, engine := Writing(tokens, "a"), None)
    for text, _ in examples:
        asyncio.run(
            predictor.predict(Chat([Message("system", ""), Message("user", text)]), Call(spec.generation_params))
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    replies = ([*tokens.encode(label, add_opening=False), model.config.eos_token_id] for _, label in examples)
    train(model, list(zip(engine.prompts, replies, strict=True)), steps=60).save_pretrained(folder)
    return folder


def test_a_lora_beats_its_base_and_the_base_is_then_refused_by_each_way_in(
    stack, plain, hub, tiny, tiny_llama, tmp_path
):
    adapter = hub.publish(trained_adapter(tmp_path / "lora", tiny_llama, EXAMPLES[:64]))
    held_out = (
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in EXAMPLES[64:]
    )
    (suite := tmp_path / "moods.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    assert stack.command("evals", "add", "moods", suite)[1]["cases"] == 32

    base = stack.deploy(tiny, endpoint="moods", arena="moods", **SERVED).submission_id
    lora = stack.deploy(adapter, base_repo=tiny.name, endpoint="moods", evals=["moods"], **SERVED)
    [found] = lora.evals
    assert (found.verdict, found.score > 0.8, found.against.score, lora.endpoints) == ("better", True, 0, ("moods",))

    (fleet := tmp_path / "fleet.json").write_text(
        json.dumps({"model_repo": tiny.name, "model_name": "plain", "endpoint": "moods"} | QUICK | SERVED)
    )
    again, rival = stack.submit(tiny, endpoint="moods", **SERVED), stack.submit(tiny, arena="moods", **SERVED)
    assert stack.command("apply", fleet)[1][0]["failure"]["code"] == "eval_worse"
    assert stack.end(again).failure.code == "eval_worse"
    split = {lora.submission_id: 9, base: 1}
    for start in (
        lambda: stack.client.promote(base, "moods"),
        lambda: stack.client.promote(base, "moods", canary=True),
        lambda: stack.client.split("moods", split),
    ):
        assert stack.end(start()).failure.code == "eval_worse"

    rival = stack.end(rival).submission_id
    stack.client.set_arena_rules("moods", endpoint="later", min_battles=5)
    stack.succeed(stack.client.promote(lora.submission_id, "later"))
    win(ledger := Ledger(stack.home.database_url("slipway")), "moods", base, rival, 12)
    ledger.engine.dispose()
    stack.trigger(JUDGE_DAG)
    [(canary,)] = eventually(
        lambda: stack.sql(
            "SELECT run_id FROM slipway_runs WHERE dag_id = %s AND for_arena AND submission_id = %s",
            [ENDPOINT_DAG, base],
        )
    )
    assert eventually(lambda: stack.client.run_report(canary).failure).code == "eval_worse"
    assert [stack.client.endpoint(name).weights for name in ("moods", "later")] == [{lora.submission_id: 100}] * 2

    code, said = stack.command("eval", base, suite, "--against", "moods", "--junit", junit := tmp_path / "junit.xml")
    assert (code, said["verdict"], said["score"], said["against"]["score"]) == (1, "worse", 0, found.score)
    assert said["flipped"][0]["against_reply"] in LABELS.values()
    assert ElementTree.parse(junit).find("testsuite").get("failures") == str(1 + found.got_better)
    for run in [stack.client.delete_endpoint(name) for name in ("moods", "later")]:
        stack.succeed(run)


@pytest.mark.usefixtures("plain")
def test_a_pod_calibrates_on_its_owners_suite_with_its_own_rights_in_s3(stack, tiny, tmp_path):
    (suite := tmp_path / "talk.jsonl").write_bytes(sums(200))
    stack.command("evals", "add", "talk", suite)
    report = stack.deploy(tiny, profile="w4a16", calibration="talk")
    assert (report.builds[0].calibrated, report.submission.calibration) == (True, "talk")
