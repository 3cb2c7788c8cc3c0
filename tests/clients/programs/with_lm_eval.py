"""Scores a multiple-choice task, whose questions are model-written, through the API and with transformers."""

import json
import os
import sys

import datasets
import lm_eval

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Madrid"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation", "north"]),
    ("A lighthouse guides", ["ships at night", "trains underground", "龍 and tea"]),
    ("Two plus two makes", ["four", "twenty-nine", "blue"]),
]
TASK = {
    "task": "slipway_choices",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list([{"q": q, "a": a} for q, a in QUESTIONS])},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "q",
    "doc_to_choice": "a",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def scores(kind, **arguments):
    found = lm_eval.simple_evaluate(kind, arguments, tasks=[dict(TASK)], device="cpu", bootstrap_iters=0)
    answers = [each for sample in found["samples"][TASK["task"]] for each in sample["filtered_resps"]]
    logprobs, greedy = zip(*answers, strict=True)
    return {"accuracy": found["results"][TASK["task"]]["acc,none"], "logprobs": logprobs, "greedy": greedy}


repo, url = sys.argv[1], os.environ["OPENAI_BASE_URL"]
api = scores("local-completions", model="default", tokenizer=repo, base_url=f"{url}/completions")
print(json.dumps({"api": api, "hf": scores("hf", pretrained=repo, dtype="float32")}))
