"""What runs do to the ledger, without Airflow."""

import uuid

import pytest

from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, TEARDOWN_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.check import judge
from slipway.evaluation.gate.load import Answer
from slipway.evaluation.gate.quality import Fidelity
from slipway.ledger import reports
from slipway.ledger.runs import run_log
from slipway.ledger.serving import endpoints, services, sightings
from slipway.ledger.submissions import admission, builds, cleanup, progress, submission_queries
from slipway.ledger.tables import now
from slipway.serving.endpoints import EndpointRequest
from slipway.serving.service import Health
from slipway.settings import Settings
from slipway.storage.formats import Manifest
from slipway.submission.model import Submission
from tests.support.plans import small_plan

PORTAL = "portal"
"""The user of every run that names no other. It may charge any developer."""
SETTINGS = Settings(portals=[PORTAL])
MANIFEST = Manifest(repo="a/b", commit="c", profile="w8a16", source_bytes=1, files=(), layer_errors={})


def judged(latencies, limit_s=4, settings=SETTINGS):
    return judge([Answer(seconds, "Hi.") for seconds in latencies], ["Hi."], limit_s, settings, Fidelity())


def new_run(ledger, dag_id=DEPLOY_DAG, user=PORTAL):
    return run_log.open_run(ledger, dag_id, uuid.uuid4().hex, "", now(), user)


def admit(ledger, settings=SETTINGS, user=PORTAL, **fields):
    settings = settings.model_copy(update={"portals": (*settings.portals, PORTAL)})
    submission = Submission(**{"model_repo": "acme/chat"} | fields)
    return admission.admit(ledger, new_run(ledger, user=user), submission, (), settings)


def claim(ledger, ticket):
    progress.pin_plan(ledger, ticket, small_plan(submission_queries.live_submission(ledger, ticket).content), ())
    builds.claim_builds(ledger, ticket, SETTINGS)
    return submission_queries.builds_of(ledger, ticket)["model"]


def deploy(ledger, ticket, settings=SETTINGS):
    claim(ledger, ticket)
    if (
        asked := submission_queries.live_submission(ledger, ticket).content
    ).placement == "shared" or asked.min_replicas == 0:
        services.reserve(ledger, ticket, settings)
    builds.complete_build(ledger, ticket, "model", MANIFEST, {})
    services.start(ledger, ticket)
    seen = sightings.Sighting(
        submission_queries.live_submission(ledger, ticket).service,
        1,
        Health(ready=True, reason=None, at=now()),
        "http://service",
    )
    sightings.record_services(ledger, [seen], now())
    progress.record_stress(ledger, ticket, judged([1]).stress)
    progress.publish(ledger, ticket, settings)
    return ticket


def fail(ledger, ticket, code=Code.TOO_SLOW):
    run_log.record_failure(ledger, ticket, SlipwayError(code, "Found.", "Do.").at("deploy"))
    return ticket


def withdraw(ledger, ticket, keep_builds=False, user=PORTAL, settings=SETTINGS, force=False):
    run = new_run(ledger, TEARDOWN_DAG, user)
    return cleanup.withdraw(ledger, run, ticket.submission_id, settings, keep_builds=keep_builds, force=force)


def change_endpoint(ledger, action, name, submission_id=None, run=None, user=PORTAL, settings=SETTINGS, **more):
    request = EndpointRequest(endpoint=name, action=action, submission_id=submission_id, **more)
    run = endpoints.choose_target(ledger, run or new_run(ledger, ENDPOINT_DAG, user), request, settings)
    endpoints.carry_out(ledger, run, request, settings)
    return run


def clean_up(ledger, ticket):
    cleanup.finish(ledger, ticket, cleanup.release(ledger, ticket, SETTINGS))
    return reports.submission_report(ledger, ticket.submission_id)


def code_of(action):
    with pytest.raises(SlipwayError) as raised:
        action()
    return raised.value.code
