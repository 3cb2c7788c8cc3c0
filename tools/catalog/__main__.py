"""`make catalog`. With names of families as arguments, it tries only those again."""

import json
import logging
import multiprocessing
import os
import resource
import sys
import warnings

import torch
import transformers

from slipway.checkpoint.family.architectures import CATALOG
from tools.catalog.candidates import candidates, vllm_classes, vllm_version
from tools.catalog.family import Verdict, judge

# A config that the shrinking missed must fail by itself, and not take the machine down.
_MEMORY_BYTES = 8 << 30


def _judge(family: tuple[str, str]) -> tuple[str, Verdict]:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    torch.set_num_threads(1)
    return family[0], judge(*family)


def main(chosen: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    classes = candidates(vllm_classes())
    before = json.loads(CATALOG.read_bytes()) if chosen else {}
    entries, notes = before.get("families", {}), before.get("trials", {})
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 8), maxtasksperchild=4) as pool:
        for family, verdict in pool.imap_unordered(_judge, [(name, classes[name]) for name in chosen or classes]):
            entries[family], notes[family] = (
                verdict.entry,
                verdict.note if verdict.entry else f"Left out: {verdict.note}",
            )
            print(f"{family}: {notes[family]}", flush=True)
    catalog = {
        "versions": {"transformers": transformers.__version__, "vllm": vllm_version()},
        "trials": dict(sorted(notes.items())),
        "families": {family: entry for family, entry in sorted(entries.items()) if entry},
    }
    CATALOG.write_text(json.dumps(catalog, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
