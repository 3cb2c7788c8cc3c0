"""A ledger, a build and a spec that the released code wrote."""

import json

import pytest
import torch

from slipway.core.stored import Spec
from slipway.core.submission import Profile
from slipway.hub.folder import FolderRepo
from slipway.intake.resubmit import resubmission_conf
from slipway.intake.validate import validate
from slipway.ledger import admission, listing, progress, reports
from slipway.ledger.database import Ledger
from slipway.prompts.example import EXAMPLE
from slipway.settings import Settings
from slipway.storage.builds import fetch_build
from slipway.storage.folder import FolderStore
from slipway_predictor.predictor import Predictor
from slipway_predictor.tokens import Tokens
from slipway_predictor.torch_engine import TorchEngine
from slipway_quantizer.build import build
from tests.support.ledger import admit, claim, clean_up, deploy, withdraw

THEN = {"SLIPWAY_MAX_LATENCY_S": "9", "SLIPWAY_DEFAULT_REWARD_REPO": "old/reward"}
WRITE_LEDGER = """
import json, sys
from tests.sandbox.test_ledger import *

(ledger := Ledger(sys.argv[1])).migrate()
deploy(ledger, admit(ledger, submission_id="deployed"))
clean_up(ledger, withdraw(ledger, deploy(ledger, admit(ledger, submission_id="inactive")), keep_builds=True))
clean_up(ledger, fail(ledger, admit(ledger, submission_id="own", max_latency_s=2, reward_repo="my/reward")))
admit(ledger, submission_id="pending", model_name="Модель")
fail(ledger, new_run(ledger), Code.INVALID_SUBMISSION)
names = [row.submission_id for row in reports.list_submissions(ledger).submissions]
print(json.dumps({name: reports.submission_report(ledger, name).model_dump(mode="json") for name in names}))
"""
WRITE_BUILDS = """
import sys
from pathlib import Path
from slipway.core.stored import Spec
from slipway.core.submission import Profile, Submission
from slipway.hub.folder import FolderRepo
from slipway.storage.folder import FolderStore
from slipway_quantizer.build import build
from slipway_quantizer.journal import Journal

repo, out = FolderRepo(sys.argv[1]), Path(sys.argv[2])
build(repo, FolderStore(out / "whole"), Profile.W8A16)
(out / "spec.json").write_text(Spec.of(Submission(model_repo="a/b"), "chat", {"model": "m"}).model_dump_json())
Journal.discard = lambda _: None  # As if it was killed before its manifest.
build(repo, FolderStore(out / "half"), Profile.W8A16)
(out / "half/manifest.json").unlink()
"""


def without_clocks(report):
    return report | {"stages": [stage | {"seconds": 0} for stage in report["stages"]], "health": None}


def as_released(value, written):
    """Without the keys that have been added since."""
    if isinstance(value, dict) and isinstance(written, dict):
        return {key: as_released(value[key], each) for key, each in written.items()}
    if isinstance(value, list) and isinstance(written, list):
        return [as_released(*pair) for pair in zip(value, written, strict=True)]
    return value


@pytest.mark.parametrize("changed", ["before the migration", "after it"])
def test_a_released_ledger_opens_whole_and_new_defaults_refuse_none_of_it(release, database_url, changed):
    written = json.loads(release.python(WRITE_LEDGER, database_url, env=THEN))
    then = Settings(max_latency_s=9, default_reward_repo="old/reward")
    now = Settings(max_latency_s=3, default_reward_repo="new/reward")
    (ledger := Ledger(database_url)).migrate(now if changed == "before the migration" else then)
    assert len(written) == 4
    for name, report in written.items():
        found = as_released(reports.submission_report(ledger, name).model_dump(mode="json"), report)
        assert without_clocks(found) == without_clocks(report)

    listed = [(run.submission_id, run.status, run.failure_code) for run in listing.list_runs(ledger).runs]
    assert listed == [
        (None, "failed", "invalid_submission"),
        *((name, each["status"], each["failure"] and each["failure"]["code"]) for name, each in written.items()),
    ]
    assert [reports.submission_row(ledger, name).reserved_gpus for name in ("deployed", "inactive")] == [1, 0]

    def resubmitted(name):
        asked = reports.submission_row(ledger, name).asked
        pinned = validate(resubmission_conf(asked, {}, now), now).accepted().with_defaults(now)
        return pinned.max_latency_s, pinned.reward_repo

    assert resubmitted("own") == (2, "my/reward")
    # A default that changed before the migration cannot be told from a choice.
    assert resubmitted("deployed") == (3, "new/reward" if changed == "after it" else "old/reward")

    for conf in ({"model_repo": "acme/chat", "submission_id": "inactive"}, written["inactive"]["submission"]):
        again = validate(conf, admission.policy_for(ledger, "inactive", now)).accepted()
        ticket = deploy(ledger, admit(ledger, now, **dict(again)))
        served, before = progress.live_submission(ledger, ticket).served, written["inactive"]["submission"]
        assert as_released(served.model_dump(mode="json"), before) == before
        clean_up(ledger, withdraw(ledger, ticket, keep_builds=True))
    # A new submission finds the released build by its recipe.
    assert claim(ledger, admit(ledger)).uri == written["deployed"]["builds"][0]["uri"]
    ledger.engine.dispose()


@pytest.mark.models
def test_a_released_build_and_spec_are_served_and_a_half_made_build_is_finished(release, tiny_llama, tmp_path):
    release.python(WRITE_BUILDS, tiny_llama, tmp_path)
    manifest = fetch_build(FolderStore(tmp_path / "whole"), served := tmp_path / "served")
    for name in ("whole", "half", "new"):
        assert build(FolderRepo(str(tiny_llama)), FolderStore(tmp_path / name), Profile.W8A16) == manifest
    spec, tokens = Spec.read((tmp_path / "spec.json").read_bytes()), Tokens(served)
    assert spec.model_dump(mode="json") == json.loads((tmp_path / "spec.json").read_bytes())
    engine = TorchEngine(served, tokens, spec.generation_params, torch.device("cpu"))
    assert len(Predictor(spec, tokens, engine, None).predict(EXAMPLE).candidates) == 8
