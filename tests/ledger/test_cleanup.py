import pytest

from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from slipway.core.errors import Code
from slipway.ledger import reports
from slipway.ledger.runs import run_log
from slipway.ledger.serving import services
from slipway.ledger.submissions import admission, builds, cleanup
from slipway.ledger.tables import now
from slipway.submission.model import Submission
from tests.support.ledger import (
    MANIFEST,
    PORTAL,
    SETTINGS,
    admit,
    claim,
    clean_up,
    code_of,
    deploy,
    fail,
    new_run,
    withdraw,
)


def test_a_task_left_from_an_earlier_attempt_can_write_nothing(ledger):
    stale = fail(ledger, admit(ledger))
    current = admission.readmit(ledger, stale, SETTINGS)
    assert code_of(lambda: services.start(ledger, stale)) is Code.CANCELLED
    assert clean_up(ledger, fail(ledger, stale)).status == "pending"
    assert reports.run_report(ledger, current.run_id).failure is None


@pytest.mark.parametrize(("code", "status"), [(Code.NO_CAPACITY, "failed"), (Code.TOO_SLOW, "torndown")])
def test_only_a_platform_fault_keeps_its_builds(ledger, code, status):
    claim(ledger, ticket := admit(ledger))
    builds.complete_build(ledger, ticket, "model", MANIFEST, {})
    report = clean_up(ledger, fail(ledger, ticket, code))
    assert (report.status, len(report.builds)) == (status, int(status == "failed"))


def test_a_failed_redeploy_comes_back_to_inactive(ledger):
    inactive = clean_up(ledger, withdraw(ledger, deploy(ledger, admit(ledger)), keep_builds=True))
    report = clean_up(ledger, fail(ledger, admit(ledger, **dict(inactive.submission))))
    assert (report.status, report.builds) == ("inactive", inactive.builds)


@pytest.mark.parametrize("has_a_row", [True, False])
def test_a_run_that_is_cancelled_before_it_has_a_submission_never_gets_one(ledger, has_a_row):
    def open_run(requested_at, fingerprint=""):
        return run_log.open_run(ledger, DEPLOY_DAG, "early", fingerprint, requested_at, PORTAL)

    def admit_run(ticket):
        return admission.admit(ledger, ticket, Submission(model_repo="a/b"), (), SETTINGS)

    requested_at = now()
    if has_a_row:
        open_run(requested_at)
    cleanup.cancel(ledger, new_run(ledger, TEARDOWN_DAG), "early", SETTINGS)
    assert code_of(lambda: admit_run(open_run(requested_at))) is Code.CANCELLED
    assert admit_run(open_run(now(), "the id is used again")).submission_id


def test_cancelling_ends_a_new_submission_and_leaves_a_redeployed_one_its_builds(ledger):
    def cancel(ticket):
        report = clean_up(ledger, cleanup.cancel(ledger, new_run(ledger, TEARDOWN_DAG), ticket.run_id, SETTINGS))
        return report.status, report.failure.code

    assert cancel(admit(ledger)) == ("torndown", Code.CANCELLED)
    clean_up(ledger, withdraw(ledger, deploy(ledger, admit(ledger, submission_id="a")), keep_builds=True))
    assert cancel(admit(ledger, submission_id="a")) == ("inactive", Code.CANCELLED)
