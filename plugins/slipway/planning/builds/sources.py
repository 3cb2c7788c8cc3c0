"""The source of a build on a command line. The quantizer and the inspector take the same options."""

import argparse
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from slipway.checkpoint.adapter.lora import open_base
from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import FolderRepo, Repo, is_folder
from slipway.submission.intake.repo_names import is_in_s3, read_repo_name
from slipway.submission.model import Profile

OWN_TOKEN, OWN_REPOS = "SUBMITTER_HF_TOKEN", "SUBMITTER_REPOS"
"""In a pod: the submitter's token, and the repos that are read with it."""


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model or a LoRA adapter: a Hub repo, s3://… or a folder")
    parser.add_argument("--profile", choices=list(map(str, Profile)), default="w8a16", help="default: w8a16")
    parser.add_argument("--revision", help="a branch, tag or commit; default: main")
    parser.add_argument("--base-repo", help="an adapter's base; default: the one that it names")
    parser.add_argument("--base-revision", help="a branch, tag or commit of that base")
    parser.add_argument("--skip-towers", action="store_true", help="leave towers for images and sound as they are")


@contextmanager
def open_sources(arguments: argparse.Namespace) -> Iterator[tuple[Repo, Repo | None]]:
    """The repo, and its base if it is an adapter."""
    with (
        closing(open_source(arguments.source, arguments.revision)) as repo,
        open_base(repo, open_source, arguments.base_repo, arguments.base_revision) as base,
    ):
        yield repo, base


def open_source(source: str, revision: str | None) -> Repo:
    """With this machine's own credentials."""
    if is_folder(source):
        return FolderRepo(source)
    try:
        name, in_url = read_repo_name(source)
    except ValueError:
        message = f"{source} is neither a folder, a Hub repo nor a prefix in S3."
        raise SlipwayError(Code.REPO_NOT_FOUND, message, "Give owner/name, s3://…, or a folder that exists.") from None
    # Each imports its libraries only now, since the others do without them.
    return (_in_s3 if is_in_s3(name) else _on_hub)(name, revision or in_url or "main")


def _in_s3(name: str, revision: str) -> Repo:
    from slipway.settings import StorageSettings
    from slipway.storage.s3 import connect
    from slipway.storage.s3_repo import S3Repo

    return S3Repo(name, revision, connect(StorageSettings.load()))


def _on_hub(name: str, revision: str) -> Repo:
    from huggingface_hub import get_token

    from slipway.hub.hub_repo import HubRepo
    from slipway.settings import HubSettings

    is_own = name in os.environ.get(OWN_REPOS, "").split()
    token = os.environ.get(OWN_TOKEN) if is_own else get_token()
    return HubRepo(name, revision, endpoint=HubSettings.load().hub_endpoint, token=token, is_own=is_own, tries=8)
