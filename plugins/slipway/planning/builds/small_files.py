"""The files of a build that are not weights."""

import json

from slipway.checkpoint.adapter.lora import PROCESSOR_FILES
from slipway.checkpoint.repairs import GENERATION_CONFIG
from slipway.checkpoint.vocabulary import tokenizer_files
from slipway.planning.builds.layout import Layout


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def copied_files(layout: Layout) -> dict[str, bytes]:
    """Those that come from the repo, repaired where they needed it."""
    checkpoint, repo = layout.checkpoint, layout.checkpoint.small_files
    is_multimodal = checkpoint.architecture and checkpoint.architecture.text_type
    others = (GENERATION_CONFIG, *(PROCESSOR_FILES if is_multimodal else ()))
    names = [*tokenizer_files(repo), *(name for name in others if name in repo.files)]
    repaired = checkpoint.repaired_files
    return {name: as_json(repaired[name]) if name in repaired else repo.read_small(name) for name in names}
