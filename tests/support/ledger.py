"""What runs do to the ledger, without Airflow."""

import uuid

import pytest

from slipway.core.dag_ids import DEPLOY_DAG, ENDPOINT_DAG, TEARDOWN_DAG
from slipway.core.endpoints import EndpointAction
from slipway.core.errors import Code, SlipwayError
from slipway.core.stored import Manifest
from slipway.core.submission import Submission
from slipway.ledger import admission, builds, cleanup, endpoints, progress, reports, runs
from slipway.settings import Settings
from slipway.stress.gate import judge
from slipway.stress.load import Outcome
from tests.support.plans import small_plan

SETTINGS = Settings()
MANIFEST = Manifest(repo="a/b", commit="c", profile="w8a16", source_bytes=1, files=(), layer_errors={})


def new_run(ledger, dag_id=DEPLOY_DAG, user=None):
    return runs.open_run(ledger, dag_id, uuid.uuid4().hex, "", user_name=user)


def admit(ledger, settings=SETTINGS, user=None, **fields):
    submission = Submission(**{"model_repo": "acme/chat"} | fields)
    return admission.admit(ledger, new_run(ledger, user=user), submission, (), settings)


def claim(ledger, ticket):
    progress.pin_plan(ledger, ticket, small_plan(progress.live_submission(ledger, ticket).content), ())
    builds.claim_builds(ledger, ticket, SETTINGS)
    return builds.builds_of(ledger, ticket)["model"]


def deploy(ledger, ticket, settings=SETTINGS):
    claim(ledger, ticket)
    builds.complete_build(ledger, ticket, "model", MANIFEST)
    progress.record_service(ledger, ticket, "http://service")
    progress.record_stress(ledger, ticket, judge([Outcome(1, "Hi.")], 4, SETTINGS).stress)
    progress.publish(ledger, ticket, settings)
    return ticket


def fail(ledger, ticket, code=Code.TOO_SLOW):
    runs.record_failure(ledger, ticket, SlipwayError(code, "Found.", "Do.").at("deploy"))
    return ticket


def withdraw(ledger, ticket, keep_builds=False, user=None, **options):
    run = new_run(ledger, TEARDOWN_DAG, user)
    return cleanup.withdraw(ledger, run, ticket.submission_id, keep_builds=keep_builds, **options)


def change_endpoint(ledger, action, name, submission_id=None, run=None, user=None, settings=SETTINGS):
    action, run = EndpointAction(action), run or new_run(ledger, ENDPOINT_DAG, user)
    run = endpoints.choose_target(ledger, run, action, name, submission_id, settings)
    endpoints.carry_out(ledger, run, action, name, settings)
    return run


def clean_up(ledger, ticket):
    cleanup.finish(ledger, ticket, cleanup.release(ledger, ticket, SETTINGS))
    return reports.submission_report(ledger, ticket.submission_id)


def code_of(action):
    with pytest.raises(SlipwayError) as raised:
        action()
    return raised.value.code
