"""The files of a build that are not weights."""

import json

from slipway.builds.layout import Layout
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.vocabulary import tokenizer_files

# vLLM loads a multimodal model's processor, even to serve only text.
_PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def copied_files(layout: Layout) -> dict[str, bytes]:
    """Those that come from the repo, repaired where they needed it."""
    checkpoint = layout.checkpoint
    repos = dict.fromkeys(tokenizer_files(checkpoint.tokenizer_repo), checkpoint.tokenizer_repo)
    is_multimodal = checkpoint.architecture and checkpoint.architecture.text_type
    others = (GENERATION_CONFIG, *(_PROCESSOR_FILES if is_multimodal else ()))
    repos |= {name: checkpoint.repo for name in others if name in checkpoint.repo.files}
    repaired = checkpoint.repaired_files
    return {
        name: as_json(repaired[name]) if name in repaired else repo.read_small(name) for name, repo in repos.items()
    }
