"""Records shaped like the five failures that Slipway must not repeat."""

import json
from functools import cache
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
ROOT = Path(__file__).parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def case(name, **changes):
    return json.loads((CASES / f"{name}.json").read_text()) | changes


@cache
def real_model(name):
    """File by file, since `snapshot_download` lists a repo by commit, which some mirrors cannot."""
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    patterns = {"allow_patterns": ["*.json", "*.jinja", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
    files = filter_repo_objects(list_repo_files(name), **patterns)
    [folder] = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder
