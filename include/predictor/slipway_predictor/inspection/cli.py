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

log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slipway-inspect",
        description="Ask transformers whether a build would load and run. No weights are downloaded.",
        epilog="Example: slipway-inspect HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    add_source_arguments(parser)
    parser.add_argument(
        "--native", type=TemplateCheck.from_argument, help="try the chat template too; Airflow sets this"
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    prepare_for_imports()
    with program("inspect"), open_sources(arguments) as (repo, base):
        layout = lay_out(read_checkpoint(repo, base=base), Profile(arguments.profile))
        from slipway_predictor.inspection.checks import inspect_build

        gc.freeze()
        gc.enable()
        inspect_build(layout, arguments.native)
        log.info("transformers loads %s as %s", repo.name, layout.profile)
