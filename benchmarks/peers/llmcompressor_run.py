"""Runs in llmcompressor's own environment: SOURCE DEST PROFILE GROUP DEVICE."""

import os
import sys

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq

source, destination, profile, group, device = sys.argv[1:]
scheme = preset_name_to_scheme({"fp8": "FP8_DYNAMIC"}.get(profile, profile.upper()), ["Linear"])
# Its presets choose the granularity. Both tools must do the same job.
strategy = (
    {"strategy": "group", "group_size": int(group)} if int(group) else {"strategy": "channel", "group_size": None}
)
scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | strategy)
workers = int(os.environ.get("OMP_NUM_THREADS", "2"))
ignored = ["lm_head", "model.embed_tokens"]
model_free_ptq(source, destination, scheme=scheme, ignore=ignored, max_workers=workers, device=device)
