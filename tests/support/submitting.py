"""A run's steps for one folder, in this process."""

import os

from slipway.checkpoint.adapter.lora import open_base
from slipway.checkpoint.reader import read_checkpoint
from slipway.hub.repo import FolderRepo
from slipway.planning.builds.layout import lay_out
from slipway.planning.preflight import run_preflight
from slipway.settings import Settings
from slipway.submission.intake.validate import validate
from slipway.submission.model import Profile
from slipway_predictor.inspection.checks import inspect_build
from tests.support.predicting import complete


def open_folder(name, _revision=None):
    return FolderRepo(name)


def check(folder, settings=None, open_repo=open_folder, suite=None, **conf):
    settings = settings or Settings()
    submission = validate({"model_repo": str(folder), **conf}, settings, is_folder=os.path.isdir).accepted()
    return run_preflight(submission.with_defaults(settings), settings, open_repo, asked=submission, suite=suite)


def codes(found):
    return [each.code for each in (*found.errors, *found.warnings)]


def inspect(folder, profile="w8a16", template=None):
    with open_base(repo := FolderRepo(str(folder)), open_folder, None, None) as base:
        inspect_build(lay_out(read_checkpoint(repo, base=base), Profile(profile)), template)


def greedy_reply(build):
    return complete(build, "Who keeps the lighthouse?", temperature=0, max_output_tokens=12).model_output
