"""Two ordinary users, with no setting changed."""

import uuid
from collections import Counter
from functools import partial

import pytest

from slipway.client import Action, ApiError, Started
from slipway.cluster.api import Resource
from slipway.core.dags import DEPLOY_DAG, ENDPOINT_DAG, SCALE_DAG, TEARDOWN_DAG
from tests.support.models import edit_json, save_model
from tests.support.templates import CHATML


@pytest.fixture(scope="module")
def hers(stack, users, hub, tmp_path_factory):
    """Ada's model, with nothing but its repo and an endpoint given."""
    folder = save_model(tmp_path_factory.mktemp("chat"))
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    report = stack.succeed(users.ada.submit({"model_repo": hub.publish(folder).name, "endpoint": "hers"}))
    yield report
    stack.succeed(users.ada.delete_endpoint("hers"))
    stack.clear_away([report.submission_id])


def trigger(client, dag_id, **conf):
    started = Started(dag_id=dag_id, run_id=f"test__{uuid.uuid4().hex[:8]}")
    body = {"dag_run_id": started.run_id, "logical_date": None, "conf": conf}
    client.session.call("POST", f"/api/v2/dags/{dag_id}/dagRuns", json=body)
    return started


@pytest.mark.journey
def test_a_repos_name_gets_its_own_template_its_whole_window_and_no_place_on_the_ingress(stack, hers):
    served, stress = hers.submission, hers.stress
    assert (served.formatter.native, served.developer_uid, hers.submitted_by) == (True, "ada", "ada")
    assert (served.generation_params.window, served.generation_params.stopping_words) == (2048, ())
    assert (stress.workload.input_tokens, stress.workload.output_tokens, stress.full_window_s > 0) == (1024, 64, True)
    labels = stack.cluster.get(Resource.INFERENCE_SERVICE, hers.service.name)["metadata"]["labels"]
    assert labels["networking.kserve.io/visibility"] == "cluster-local"


def test_no_route_lets_another_user_alter_end_bill_or_displace_it(users, hers):
    eve, name = users.eve, hers.submission_id
    for attempt in (
        *(partial(eve.act, name, action, force=True) for action in set(Action) - {Action.RESUBMIT}),
        partial(eve.act, name, Action.RESUBMIT, {"developer_uid": "ada"}),
        partial(
            eve.session.call, "POST", "/slipway/api/submissions", json={"model_repo": "a/b", "developer_uid": "ada"}
        ),
        partial(eve.scale, name, 2),
        partial(eve.promote, name, "mine"),
        partial(eve.rollback, "hers"),
        partial(eve.delete_endpoint, "hers"),
    ):
        with pytest.raises(ApiError) as refused:
            attempt()
        assert (refused.value.kind, refused.value.code.owner) == ("not_allowed", "submitter"), attempt


def test_nor_does_triggering_a_dag(stack, users, hers):
    eve, name, before = users.eve, hers.submission_id, stack.steady_report(hers.submission_id)
    her_runs = [each.run_id for each in eve.runs(developer="ada").runs]
    runs = [
        trigger(eve, TEARDOWN_DAG, submission_id=name, force=True),
        trigger(eve, TEARDOWN_DAG, run_id=hers.run_id),
        trigger(eve, SCALE_DAG, submission_id=name, min_replicas=2),
        trigger(eve, ENDPOINT_DAG, endpoint="hers", action="delete"),
        trigger(eve, ENDPOINT_DAG, endpoint="mine", submission_id=name),
        trigger(eve, DEPLOY_DAG, **hers.submission.model_dump(mode="json")),
        trigger(eve, DEPLOY_DAG, model_repo="a/b", endpoint="hers"),
        trigger(eve, DEPLOY_DAG, model_repo="a/b", developer_uid="ada"),
    ]
    for started in runs:
        succeeded, report = eve.wait(started)
        assert (succeeded, "may not" in report.failure.message) == (False, True), report.failure
    assert stack.steady_report(name) == before
    assert [each.run_id for each in eve.runs(developer="ada").runs] == her_runs
    assert her_runs[0] == hers.run_id


@pytest.mark.soak
def test_a_resubmit_is_the_resubmitters_own_and_leaves_the_endpoint_where_it_is(stack, users, hers, tidy):
    def billed():
        return Counter({each.developer_uid: each.submissions for each in stack.client.usage()})

    before = billed()
    runs = {
        name: getattr(users, name).act(hers.submission_id, Action.RESUBMIT, {"temperature": "1.2"})
        for name in ("ada", "eve")
    }
    made = {name: stack.succeed(started) for name, started in runs.items()}
    assert [(each.submitted_by, each.submission.developer_uid) for each in made.values()] == [
        ("ada", "ada"),
        ("eve", "eve"),
    ]
    assert (stack.client.endpoint("hers").submission_id, made["eve"].submission.formatter.native) == (
        hers.submission_id,
        True,
    )
    assert billed() - before == {"ada": 1, "eve": 1}


def test_a_run_that_is_marked_failed_in_airflow_says_who_did_it(stack, tiny):
    with stack.node_full(), stack.client_as("on-call", "Op") as on_call:
        stack.await_task(started := stack.submit(tiny), "inspect", "deferred")
        on_call.session.call("PATCH", f"/api/v2/dags/{DEPLOY_DAG}/dagRuns/{started.run_id}", json={"state": "failed"})
        report = stack.end(started)
    reports = report, stack.client.report(report.submission_id)
    stack.clear_away([report.submission_id])
    for failure in (each.failure for each in reports):
        assert (failure.code, "on-call marked it failed" in failure.message) == ("cancelled", True), failure
