"""Records shaped like the five failures that Slipway must not repeat."""

import json
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
ROOT = Path(__file__).parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def case(name, **changes):
    return json.loads((CASES / f"{name}.json").read_text()) | changes


def real_model(name):
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name, allow_patterns=["*.json", "*.jinja", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    )
