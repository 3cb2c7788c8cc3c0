"""`slipway-inspect`, the inspector pod's program."""

import argparse
import gc
import logging

from slipway import __version__
from slipway.checkpoint.reader import read_checkpoint
from slipway.planning.builds.layout import lay_out
from slipway.planning.builds.sources import add_source_arguments, open_sources
from slipway.planning.template_check import TemplateCheck
from slipway.pod_main import program
from slipway.submission.model import Profile
from slipway_predictor.cli import prepare_for_imports
from slipway_predictor.inspection.vllm_check import VllmCheck

log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slipway-inspect",
        description="Ask transformers, and vLLM if it is installed, whether a build would run. It reads no weights.",
        epilog="Example: slipway-inspect HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    add_source_arguments(parser)
    parser.add_argument(
        "--native", type=TemplateCheck.from_argument, help="try the chat template too; Airflow sets this"
    )
    parser.add_argument("--vllm-window", type=int, help="ask vLLM too, about a window of this many tokens")
    parser.add_argument("--vllm-gpus", type=int, default=1, help="and about this many GPUs")
    parser.add_argument(
        "--vllm-plan-for", type=int, action="append", default=[], metavar="GPUS", help="and have it plan the cache"
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    prepare_for_imports()
    with program("inspect"), open_sources(arguments) as (repo, base):
        layout = lay_out(
            read_checkpoint(repo, base=base, skip_towers=arguments.skip_towers), Profile(arguments.profile)
        )
        from slipway_predictor.inspection.checks import inspect_build

        gc.freeze()
        gc.enable()
        vllm = VllmCheck(arguments.vllm_window, arguments.vllm_gpus, arguments.vllm_plan_for)
        inspect_build(layout, arguments.native, vllm if vllm.window else None)
        log.info("transformers loads %s as %s", repo.name, layout.profile)
