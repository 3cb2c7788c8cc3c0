"""A submission whose repo was read with its submitter's own rights."""

import pytest

from slipway.ledger import reports
from slipway.ledger.tables import SubmissionRow
from slipway.provider.operators.step import StepOperator
from slipway.provider.steps import intake
from slipway.settings import Settings
from tests.support import scheduler

REPO = "s3://team-models/portal/chat"


@pytest.fixture
def private(world, monkeypatch):
    allowed = scheduler.SETTINGS.model_copy(update={"sources": ("s3://team-models/{user}/",)})
    monkeypatch.setattr(Settings, "load", lambda: allowed)
    (run := world.deploy("private", model_repo=REPO, formatter="chatml")).advance(2)
    with world.ledger.writing() as db:
        row = db.query(SubmissionRow).one()
        builds = tuple(each.model_copy(update={"repo": REPO}) for each in row.plan.builds)
        row.plan = row.plan.model_copy(update={"builds": builds, "restricted_repos": (REPO,)})
    run.advance()
    return run


def test_it_is_not_redeployed_once_its_prefix_is_no_longer_allowed(world, private, monkeypatch):
    world.end("private", keep_builds=True).advance()
    monkeypatch.setattr(Settings, "load", lambda: scheduler.SETTINGS)
    monkeypatch.setitem(scheduler._WITHOUT_A_MODEL, "preflight", StepOperator(step=intake.preflight))
    world.deploy("private", model_repo=REPO, formatter="chatml").advance()
    report = reports.submission_report(world.ledger, "private")
    assert (report.status, "not under a prefix that you may read" in report.failure.message) == ("inactive", True)


def test_its_runs_result_which_any_reader_of_airflow_can_see_has_none_of_its_text(world, private):
    result, report = private.results["verdict"], reports.submission_report(world.ledger, "private")
    assert (result["status"], result["stress"]["sample_replies"], "im_start" in str(result)) == ("deployed", [], False)
    assert (report.stress.sample_replies, "im_start" in str(report)) == (("Hi.",), True)
