"""Has lm-eval score a file of questions through the chat API, by exact match."""

import json
import os
import sys
from pathlib import Path

import datasets
import lm_eval

CASES = list(map(json.loads, Path(sys.argv[1]).read_text().splitlines()))
TASK = {
    "task": "slipway_suite",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(CASES)},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "input",
    "doc_to_target": "expected",
    "generation_kwargs": {"until": [], "max_gen_toks": 64},
    "metric_list": [{"metric": "exact_match"}],
}
model = {"model": "default", "base_url": f"{os.environ['OPENAI_BASE_URL']}/chat/completions"}
found = lm_eval.simple_evaluate(
    "local-chat-completions", model, tasks=[TASK], apply_chat_template=True, bootstrap_iters=0
)
print(json.dumps([float(sample["exact_match"]) for sample in found["samples"][TASK["task"]]]))
