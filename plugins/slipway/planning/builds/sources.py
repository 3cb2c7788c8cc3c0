"""The source of a build on a command line. The quantizer and the inspector take the same options."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager

from slipway.checkpoint.adapter.lora import open_base
from slipway.core.errors import Code, SlipwayError
from slipway.hub.folder_repo import FolderRepo, is_folder
from slipway.hub.repo import Repo
from slipway.submission.intake.repo_names import read_repo_name
from slipway.submission.model import Profile


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model or a LoRA adapter: a Hub repo or a folder")
    parser.add_argument("--profile", choices=list(map(str, Profile)), default="w8a16", help="default: w8a16")
    parser.add_argument("--revision", help="a branch, tag or commit; default: main")
    parser.add_argument("--base-repo", help="an adapter's base; default: the one that it names")
    parser.add_argument("--base-revision", help="a branch, tag or commit of that base")


@contextmanager
def open_sources(arguments: argparse.Namespace) -> Iterator[tuple[Repo, Repo | None]]:
    """The repo, and its base if it is an adapter."""
    with (
        closing(_open(arguments.source, arguments.revision)) as repo,
        open_base(repo, _open, arguments.base_repo, arguments.base_revision) as base,
    ):
        yield repo, base


def _open(source: str, revision: str | None) -> Repo:
    if is_folder(source):
        return FolderRepo(source)
    # Imported here, since a folder does without them.
    from huggingface_hub import get_token

    from slipway.hub.hub_repo import HubRepo
    from slipway.settings import HubSettings

    try:
        name, in_url = read_repo_name(source)
    except ValueError:
        message = f"{source} is neither a folder nor a Hub repo."
        raise SlipwayError(Code.REPO_NOT_FOUND, message, "Give owner/name, or a folder that exists.") from None
    endpoint = HubSettings.load().hub_endpoint
    return HubRepo(name, revision or in_url or "main", endpoint=endpoint, token=get_token(), tries=8)
