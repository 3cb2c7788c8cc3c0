"""Runs in llmcompressor's own environment: SOURCE DEST TOKENS GROUP. TOKENS is a JSON file of rows of token ids.

It takes a GPU if there is one. Like Slipway, it leaves a router of experts as it is.
"""

import json
import sys
from pathlib import Path

import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier

source, destination, tokens, group = sys.argv[1:]
rows = json.loads(Path(tokens).read_text())
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | {"group_size": int(group)})
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
oneshot(
    model=model,
    processor=transformers.AutoTokenizer.from_pretrained(source),
    dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head", r"re:.*mlp\.gate$"]),
    num_calibration_samples=len(rows),
    max_seq_length=len(rows[0]),
    output_dir=destination,
)
