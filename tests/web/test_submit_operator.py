"""The operator that users' own DAGs submit with, against Airflow's API server."""

import asyncio
import json
import uuid
from types import SimpleNamespace

import pytest
from airflow.models import DagRun, TaskInstance
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred
from airflow.utils.session import create_session
from sqlalchemy import update

from slipway.client import SlipwayError
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code
from slipway.ledger.runs import run_log
from slipway.provider.connection import SlipwayHook
from slipway.provider.operators.submit import SubmitModelOperator
from tests.support.ledger import admit, clean_up, deploy, fail


@pytest.fixture
def task(site, monkeypatch):
    """Gives one try of one task of a new run."""
    connection = {"conn_type": "slipway", "host": site.url, "password": site.token_as("admin", "ADMIN")}
    monkeypatch.setenv("AIRFLOW_CONN_SLIPWAY_DEFAULT", json.dumps(connection))
    context = {"ti": SimpleNamespace(dag_id="train", run_id=uuid.uuid4().hex, task_id="ship", map_index=-1)}

    def execute(**submission):
        operator = SubmitModelOperator(
            task_id="ship", submission={"model_repo": "a/b"} | submission, poll_interval=0.05
        )
        try:
            return operator.execute(context)
        except TaskDeferred as deferred:
            trigger = deferred.trigger
            return SimpleNamespace(trigger=trigger, run_id=trigger.run_id, resume=lambda: resume(operator, trigger))

    def resume(operator, trigger):
        async def first_event():
            return await anext(type(trigger)(**trigger.serialize()[1]).run())

        return operator.execute_complete(context, asyncio.run(asyncio.wait_for(first_event(), 30)).payload)

    return execute


def carry_out(site, run_id, code=None):
    """As Slipway's own DAG would."""
    ticket = admit(site.ledger)
    site.sql("UPDATE slipway_runs SET run_id = %s WHERE id = %s", [run_id, ticket.run])
    if code:
        clean_up(site.ledger, fail(site.ledger, ticket, code))
    else:
        deploy(site.ledger, ticket)
    run_log.end_try(site.ledger, ticket)
    with create_session() as db:
        for table in (DagRun, TaskInstance):
            db.execute(update(table).filter_by(run_id=run_id).values(state="failed" if code else "success"))
    return ticket.submission_id


def test_a_retry_follows_the_first_trys_run_and_a_newly_trained_model_gets_its_own(site, task):
    first, retry = (task(labels={"try": number}) for number in (1, 2))
    assert first.run_id == retry.run_id != task(model_revision="v2").run_id
    submission_id = carry_out(site, first.run_id)
    report = retry.resume()
    assert (report["submission_id"], report["status"]) == (submission_id, "deployed")
    assert task()["submission_id"] == submission_id


def test_the_submitters_fault_fails_it_for_good_with_the_remedy(site, task):
    submission_id = carry_out(site, (first := task()).run_id, Code.TOO_SLOW)
    for attempt in (first.resume, task):
        with pytest.raises(AirflowFailException) as failed:
            attempt()
        assert str(failed.value) == str(site.client.report(submission_id).failure)
    with pytest.raises(AirflowFailException, match="There is no folder /nowhere"):
        task(model_repo="/nowhere")


def test_after_the_platforms_fault_a_retry_has_the_same_run_retried(site, task):
    carry_out(site, (first := task()).run_id, Code.NO_CAPACITY)
    with pytest.raises(SlipwayError):
        first.resume()
    assert task().run_id == first.run_id
    assert site.airflow("GET", f"dags/{DEPLOY_DAG}/dagRuns/{first.run_id}")["state"] == "queued"


@pytest.mark.usefixtures("task")
def test_airflow_knows_the_connection_type_and_can_test_it(monkeypatch):
    from airflow.sdk import BaseHook

    assert BaseHook.get_hook("slipway_default").test_connection()[0]
    monkeypatch.setenv("AIRFLOW_CONN_WRONG", json.dumps({"host": SlipwayHook.get_connection("slipway_default").host}))
    assert SlipwayHook("wrong").test_connection()[0] is False
