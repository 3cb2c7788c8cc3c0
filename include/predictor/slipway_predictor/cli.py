"""`slipway-predict`, the predictor pod's program."""

import argparse
import gc
import os
import tempfile
from pathlib import Path

from slipway import __version__
from slipway.planning.plan import Batch
from slipway.pod_main import program, raise_file_limit
from slipway.serving.service import QueueLimits


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slipway-predict", description="Serve a spec over KServe's V1 protocol.")
    parser.add_argument("spec", metavar="SPEC", help="the spec's s3:// URI or path")
    parser.add_argument("--engine", choices=("vllm", "torch"), default="torch", help="default: torch")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto")
    parser.add_argument("--gpus", type=int, default=1, help="vLLM's tensor parallelism")
    batch, limits = Batch(), QueueLimits()
    parser.add_argument("--batch", type=int, default=batch.sequences, help="the most sequences in one of vLLM's steps")
    parser.add_argument("--batch-tokens", type=int, default=batch.tokens, help="and the most tokens")
    parser.add_argument("--max-wait-s", type=float, default=limits.wait_s, help="who would wait longer gets 429")
    parser.add_argument("--queue", type=int, default=limits.places, help="the most that may wait, however briefly")
    parser.add_argument(
        "--concurrency", type=int, default=limits.always_admitted, help="a caller's requests that may wait any time"
    )
    parser.add_argument("--host", default=os.environ.get("SLIPWAY_LISTEN_HOST", "127.0.0.1"))
    parser.add_argument("--port", type=int, default=os.environ.get("PORT", "8080"))
    parser.add_argument("--scratch", type=Path, help="keeps downloads across restarts; default: a temporary folder")
    parser.add_argument("--token-digest", help="answer only callers whose Slipway-Token has this SHA-256")
    parser.add_argument("--shared", help="serve all specs under the prefix SPEC; Airflow sets this")
    parser.add_argument("--cache", type=Path, help="a folder that keeps builds and kernels for all pods of the node")
    parser.add_argument("--cache-gb", type=float, default=500, help="the most that it holds")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def prepare_for_imports() -> None:
    """Call it before torch and transformers are imported."""
    # Loaders would fill the pod's log with progress bars, and some of them override TQDM_DISABLE.
    os.environ["TQDM_DELAY"] = "inf"
    # transformers, here and inside vLLM, would otherwise download kernels from the Hub and run them.
    os.environ["USE_HUB_KERNELS"] = "0"
    # Loading makes millions of objects and little garbage. `serve` turns collection on again when it is ready.
    gc.disable()


def main() -> None:
    arguments = _parser().parse_args()
    prepare_for_imports()
    raise_file_limit()
    with program("deploy"), tempfile.TemporaryDirectory(prefix="slipway-") as temporary:
        from slipway_predictor.startup import Options, serve

        arguments.scratch = arguments.scratch or Path(temporary)
        serve(Options(**vars(arguments)))
