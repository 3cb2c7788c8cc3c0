"""`make catalog`. With names of families as arguments, it tries only those again. It needs SLIPWAY_TEST_VLLM."""

import json
import logging
import multiprocessing
import os
import resource
import sys
import warnings
from functools import cache

import torch
import transformers

from slipway.checkpoint.family.architectures import ARCHITECTURES, CATALOG
from tools.catalog.family import Verdict, candidates, judge, vllm_classes, vllm_version
from tools.catalog.images import SEEING, judge_images
from tools.catalog.vllm_trial import Vllm, judge_on_vllm

# A config that the shrinking missed must fail by itself, and not take the machine down.
_MEMORY_BYTES = 8 << 30


@cache
def _vllm() -> Vllm:
    """One for each process of the pool. It ends with that process."""
    return Vllm(os.environ["SLIPWAY_TEST_VLLM"])


def _judge(family: tuple[str, str]) -> tuple[str, Verdict]:
    vllm, (model_type, class_name) = _vllm(), family
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    torch.set_num_threads(1)
    entry, note = judge(model_type, class_name)
    if not entry:
        return model_type, Verdict(None, f"Left out: {note}")
    more, vllm_note = judge_on_vllm(vllm, model_type, ARCHITECTURES[model_type])
    entry, note = entry | more, f"{note}. On vLLM: {vllm_note}"
    if model_type in SEEING:
        more, images_note = judge_images(model_type, os.environ["SLIPWAY_TEST_VLLM"])
        entry, note = entry | more, f"{note}. With images: {images_note}"
    return model_type, Verdict(entry, note)


def main(chosen: list[str]) -> None:
    if not os.environ.get("SLIPWAY_TEST_VLLM"):
        sys.exit("Set SLIPWAY_TEST_VLLM to a `vllm` program that runs on a CPU.")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    classes = candidates(vllm_classes())
    before = json.loads(CATALOG.read_bytes()) if chosen else {}
    entries, notes = before.get("families", {}), before.get("trials", {})
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 8), maxtasksperchild=20) as pool:
        for family, verdict in pool.imap_unordered(_judge, [(name, classes[name]) for name in chosen or classes]):
            entries[family], notes[family] = verdict
            print(f"{family}: {notes[family]}", flush=True)
    catalog = {
        "versions": {"transformers": transformers.__version__, "vllm": vllm_version()},
        "trials": dict(sorted(notes.items())),
        "families": {family: entry for family, entry in sorted(entries.items()) if entry},
    }
    CATALOG.write_text(json.dumps(catalog, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
