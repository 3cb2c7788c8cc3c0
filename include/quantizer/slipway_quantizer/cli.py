"""`slipway-quantize`, the quantizer pod's program."""

import argparse
import atexit
import ctypes
import gc
import os
import platform
import signal
import sys

from slipway import __version__
from slipway.planning.builds.sources import add_source_arguments, open_sources
from slipway.planning.plan import CalibrationSuite
from slipway.pod_main import program
from slipway.storage.uris import open_store
from slipway.submission.model import Profile
from slipway_quantizer.build import DEFAULT_SHARD_BYTES, build
from slipway_quantizer.unmerged import build_adapter

_M_MMAP_THRESHOLD = -3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slipway-quantize",
        description="Quantize a model to compressed-tensors, streaming. Run again, it goes on where it stopped.",
        epilog="Example: slipway-quantize HuggingFaceTB/SmolLM2-135M-Instruct ./smol --profile w4a16",
    )
    add_source_arguments(parser)
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder, or s3://bucket/prefix")
    parser.add_argument("--calibrate", action="store_true", help="quantize with GPTQ; only with w4a16")
    parser.add_argument(
        "--suite", type=CalibrationSuite.model_validate_json, help="a stored suite to calibrate on, as a run names it"
    )
    parser.add_argument("--measure", action="store_true", help="record what quantizing lost, in manifest.json")
    parser.add_argument("--unmerged", action="store_true", help="store only the adapter, for a shared service")
    parser.add_argument("--device", default="auto", help="auto (CUDA if there is one), cpu, cuda or cuda:N")
    parser.add_argument("--shard-mb", type=float, default=DEFAULT_SHARD_BYTES / 1e6, help="the largest shard")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def main() -> None:
    arguments = (parser := _parser()).parse_args()
    if arguments.calibrate and arguments.profile != Profile.W4A16:
        parser.error("--calibrate needs --profile w4a16")
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would otherwise download kernels from the Hub and run them.
    if arguments.calibrate or arguments.measure:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Page faults would take a fifth of torch's time on a CPU.
    if arguments.measure and not arguments.calibrate and platform.libc_ver()[0] == "glibc":
        # It would keep freed tensors of up to 32 MB for each thread, which makes memory creep up with the layers.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    # Unwinding on SIGTERM aborts the upload under way.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Importing torch, for a GPU or a pickle, makes a million objects and no garbage.
    # Collecting often meanwhile, and at exit, costs a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with program("quantize"), open_sources(arguments) as (repo, base):
        store, shard_bytes = open_store(arguments.destination), int(arguments.shard_mb * 1e6)
        if arguments.unmerged:
            if not base:
                parser.error("--unmerged needs an adapter")
            build_adapter(repo, base, store, device=arguments.device, measure=arguments.measure)
            return
        options = {
            name: getattr(arguments, name) for name in ("device", "skip_towers", "calibrate", "suite", "measure")
        }
        build(repo, store, Profile(arguments.profile), shard_bytes=shard_bytes, base=base, **options)
