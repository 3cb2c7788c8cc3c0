"""What on-call and submitters do to a submission, through Airflow's REST API."""

import json

import pytest
from standardwebhooks import Webhook

from slipway.client import Action, SlipwayError, Started
from slipway.cluster.api import Resource
from slipway.core.dags import DEPLOY_DAG, STAGES, TEARDOWN_DAG
from slipway.core.errors import Code
from slipway.settings import Settings
from slipway.storage.keys import split_uri
from tests.support.crowd import admin_http
from tests.support.plans import small_pod
from tests.support.serving import eventually

pytestmark = pytest.mark.usefixtures("tidy")


def run_of(report):
    return Started(dag_id=DEPLOY_DAG, run_id=report.run_id)


@pytest.mark.parametrize(
    "tasks",
    [pytest.param(["publish"], marks=pytest.mark.journey), pytest.param(STAGES[:-2], marks=pytest.mark.soak)],
    ids="+".join,
)
def test_each_task_can_fail_and_be_cleared_although_teardown_ran_in_between(stack, hub, tiny_llama, tasks):
    with stack.failing({f"fails_at_{task}": task for task in tasks}):
        # From one developer, so many would be over the quota.
        runs = {task: stack.submit(hub.publish(tiny_llama), f"fails_at_{task}", developer_uid=task) for task in tasks}
        failed = {task: stack.end(run) for task, run in runs.items()}
    for task, report in failed.items():
        assert (report.failure.code, report.failure.stage) == (Code.INTERNAL_ERROR, task)
        assert bool(report.builds) == (STAGES.index(task) > STAGES.index("quantize"))
        assert stack.retries(runs[task], task) > 0
        assert stack.tasks(runs[task])["record_teardown"]["state"] == "success"
    assert stack.leaks() == []

    for task, run in runs.items():
        stack.clear(run, task)
    for task, run in runs.items():
        report = stack.end(run)
        assert (report.status, report.failure, stack.state_at_end(run)) == ("deployed", None, "success"), task
        assert stack.answers(report.submission_id).candidates
        assert [each.failure for each in report.tries] == [failed[task].failure, None]
        assert "Unexpected" in stack.log(run, task)  # Its first tries' logs are still there.
        assert stack.log(run, "delete_service")
        assert stack.pods_started(run) == 1  # Before the failure or after it, and never both.


@pytest.mark.soak  # tests/provider/test_verdicts.py checks the same quickly.
def test_clearing_a_deployed_submission_never_takes_it_down_even_with_the_hub_down(stack, resident):
    before = stack.client.report(resident.id), stack.pods(resident.id)[0]["metadata"]["uid"]
    resident.repo.statuses += [503] * 99
    try:
        for task in ("stress_check", "delete_service"):
            assert stack.state_at_end(stack.clear(resident.run, task)) == "success"
        # Even where a cleared task fails, and the teardown branch runs.
        with stack.failing({resident.run.run_id: "admit"}):
            stack.state_at_end(stack.clear(resident.run, "admit"))
        assert stack.tasks(resident.run)["record_teardown"]["state"] == "success"
        assert len(resident.repo.statuses) == 99
    finally:
        resident.repo.statuses.clear()
    after = stack.client.report(resident.id)
    assert (after.status, after.history, after.stress) == ("deployed", before[0].history, before[0].stress)
    assert stack.pods(resident.id)[0]["metadata"]["uid"] == before[1]
    assert stack.answers(resident.id).candidates


@pytest.mark.soak  # tests/provider/test_requests.py checks the same rules quickly, without a scheduler.
def test_old_runs_that_are_cleared_neither_revive_a_submission_nor_harm_a_newer_run(stack, tiny):
    first = stack.deploy(tiny)
    name = first.submission_id
    inactive = stack.act(name, Action.DEACTIVATE)
    assert (inactive.status, inactive.service, inactive.builds, stack.pods(name)) == (
        "inactive",
        None,
        first.builds,
        [],
    )
    cleared = stack.end(stack.clear(run_of(first), "deploy"))
    assert (cleared.failure.code, stack.client.report(name).status) == (Code.CANCELLED, "inactive")

    original_commit, tiny.commit = tiny.commit, "f" * 40
    again = stack.act(name, Action.REDEPLOY)
    assert (again.status, again.submission_id, again.builds[0].commit) == ("deployed", name, original_commit)
    assert stack.pods_started(run_of(again)) == 0
    deactivation = Started(dag_id=TEARDOWN_DAG, run_id=inactive.run_id)
    for run in [stack.clear(run_of(first), "admit"), stack.clear(deactivation, "take_ownership")]:
        assert stack.end(run).failure.code is Code.CANCELLED
    assert stack.client.report(name).history == again.history
    assert stack.answers(name).candidates


def test_tearing_down_v1_leaves_v10_and_the_build_that_they_share(stack, tiny):
    runs = [stack.submit(tiny, submission_id=f"twins_v{version}") for version in (1, 10)]
    one, ten = map(stack.end, runs)
    assert one.builds[0].uri == ten.builds[0].uri
    assert sorted(report.builds[0].reused for report in (one, ten)) == [False, True]
    for _ in range(2):
        assert stack.act("twins_v1", Action.TEARDOWN).status == "torndown"
    assert stack.leaks() == []
    assert stack.end(stack.clear(runs[0], "publish")).status == "torndown"
    # A new pod proves that the spec and the build are whole.
    [old] = stack.pods("twins_v10")
    stack.cluster.delete(Resource.POD, old)
    eventually(
        lambda: [
            p
            for p in stack.pods("twins_v10")
            if p["metadata"]["uid"] != old["metadata"]["uid"]
            and p["status"].get("containerStatuses", [{}])[0].get("ready")
        ]
    )
    assert stack.answers("twins_v10").candidates

    bucket, prefix = ten.builds[0].uri.removeprefix("s3://").split("/", 1)
    for number in range(1050):
        stack.s3.put_object(Bucket=bucket, Key=f"{prefix}extra-{number}", Body=b"")
    stack.s3.create_multipart_upload(Bucket=bucket, Key=f"{prefix}unfinished")
    log = stack.log(
        Started(dag_id=TEARDOWN_DAG, run_id=stack.act("twins_v10", Action.TEARDOWN).run_id), "delete_objects"
    )
    assert f"Deleting s3://{bucket}/{prefix}extra-1049" in log
    assert f"Aborted the upload of s3://{bucket}/{prefix}unfinished" in log
    assert not [uri for uri in stack.objects() if prefix in uri]


@pytest.mark.journey
def test_a_resubmission_is_a_new_version_that_starts_no_pod_and_is_announced(stack, resident, outside):
    outside.broken = True
    try:
        report = stack.act(resident.id, Action.RESUBMIT, {"best_of": 3})
    finally:
        outside.broken = False
    assert (report.status, report.builds[0].reused) == ("deployed", True)
    assert report.submission_id != resident.id
    assert len(stack.answers(report.submission_id).candidates) == 3
    assert stack.pods_started(run_of(report)) == 0

    deliveries = [(headers, body) for headers, body in outside.webhooks if json.loads(body)["run_id"] == report.run_id]
    ours = [(h["webhook-id"], Webhook(outside.secret).verify(body, h)["status"]) for h, body in deliveries]
    assert ours == [(ours[0][0], "deployed")] * 3
    stack.sweep()  # The receiver is back.
    assert [headers["webhook-id"] for headers, body in outside.webhooks if body == deliveries[0][1]] == [ours[0][0]] * 4
    [event] = stack.airflow("GET", "assets/events", source_run_id=report.run_id)["asset_events"]
    assert (event["extra"]["submission_id"], event["extra"]["status"]) == (report.submission_id, "deployed")
    for metric in ("slipway.outcome.deployed.none.none:1", "slipway.stage.deploy:"):
        assert any(metric in line for line in outside.metrics)
    links = stack.on_run("GET", run_of(report), "/taskInstances/deploy/links")["extra_links"]
    assert links == {"Slipway report": f"{stack.url}/slipway/runs/{report.run_id}"}


@pytest.mark.soak  # tests/provider/test_verdicts.py checks the same quickly.
def test_a_deployed_run_is_green_even_if_airflow_cannot_store_its_event(stack, resident):
    with stack.before_insert("asset_event", "RAISE 'an injected fault'", database="airflow"):
        report = stack.act(resident.id, Action.RESUBMIT)
    assert (report.status, stack.tasks(run_of(report))["publish"]["state"]) == ("deployed", "failed")
    assert stack.state_at_end(run_of(report)) == "success"


def test_a_duplicate_changes_nothing_of_the_original(stack, resident, tiny):
    before = stack.steady_report(resident.id)
    for run in [stack.client.submit(before.submission), stack.submit(tiny, submission_id=resident.id)]:
        assert stack.end(run).failure.code is Code.DUPLICATE_SUBMISSION
    assert stack.steady_report(resident.id) == before
    assert stack.answers(resident.id).candidates


@pytest.mark.soak
def test_a_teardown_cancels_a_run_and_the_run_that_waited_for_its_build_takes_over(stack, tiny, outside):
    tiny.hold_from = 0
    builder = stack.submit(tiny, submission_id="builder_v1")
    assert tiny.held.wait(180)
    waiter = stack.submit(tiny)
    stack.await_task(waiter, "quantize", "deferred")
    assert stack.act("builder_v1", Action.TEARDOWN).status == "torndown"
    tiny.hold_from = None
    cancelled = stack.end(builder)
    assert (cancelled.status, cancelled.failure.code) == ("torndown", Code.CANCELLED)
    assert (stack.end(waiter).status, stack.end(waiter).builds[0].reused) == ("deployed", False)
    assert builder.run_id not in outside.pages.read_text()
    with pytest.raises(SlipwayError, match="on purpose"):
        stack.client.act("builder_v1", Action.RETRY)


@pytest.mark.soak
def test_a_service_that_crashes_is_reported_once_and_its_damaged_build_is_made_again(stack, tiny, outside):
    report = stack.deploy(tiny)
    name, (bucket, prefix) = report.submission_id, split_uri(report.builds[0].uri)
    [shard, *_] = [
        uri.removeprefix(f"s3://{bucket}/") for uri in stack.objects() if prefix in uri and uri.endswith("tensors")
    ]
    sound = stack.s3.get_object(Bucket=bucket, Key=shard)["Body"].read()
    stack.s3.put_object(Bucket=bucket, Key=shard, Body=sound[:-1] + b"!")
    for copy in (stack.home.path / "cache").rglob(shard.rpartition("/")[2]):  # Or the node's sound one would serve.
        copy.unlink()
    stack.cluster.delete(Resource.POD, *stack.pods(name))
    eventually(lambda: "SHA-256" in json.dumps(stack.pods(name)))
    for _ in range(2):
        stack.sweep()
    health = stack.client.report(name).health
    assert (report.health.ready, health.ready, "SHA-256" in health.reason) == (True, False, True)
    assert outside.pages.read_text().count(f"{name} is deployed, but not ready") == 1
    assert any("slipway.services.not_ready:1|" in line for line in outside.metrics)
    with admin_http(stack) as http:
        assert all("not ready" in http.get(f"/slipway/{path}").text for path in ("", f"submissions/{name}"))

    # The redeploy does not wait for the deactivation to finish.
    stack.await_task(ending := stack.client.act(name, Action.DEACTIVATE), "take_ownership", "success")
    again = stack.act(name, Action.REDEPLOY)
    assert (again.status, again.health.ready, again.builds[0].reused) == ("deployed", True, False)
    assert not [uri for uri in stack.objects() if prefix in uri]
    stack.state_at_end(ending)


@pytest.mark.soak
@pytest.mark.parametrize("wave", range(4))
def test_a_teardown_sent_right_after_a_redeploy_wins_5_times_of_5(stack, tiny, wave):
    names = [report.submission_id for report in map(stack.end, [stack.submit(tiny) for _ in range(5)])]
    for run in [stack.client.act(name, Action.DEACTIVATE) for name in names]:
        assert stack.state_at_end(run) == "success"
    sent = {name: (stack.client.act(name, Action.REDEPLOY), stack.client.act(name, Action.TEARDOWN)) for name in names}
    for name, (redeploy, teardown) in sent.items():
        assert [stack.state_at_end(run) for run in (redeploy, teardown)] == ["failed", "success"]
        assert "admin's request" in stack.end(redeploy).failure.message
        assert (stack.client.report(name).status, stack.pods(name)) == ("torndown", [])


@pytest.mark.soak
def test_retry_clears_a_failed_run_and_a_sweep_releases_builds_after_their_grace(stack, hub, tiny_llama):
    with stack.failing(dict.fromkeys(("retried", "expired"), "upload_spec")):
        retried, expired = map(
            stack.end, [stack.submit(hub.publish(tiny_llama), run_id=name) for name in ("retried", "expired")]
        )
    assert (expired.status, len(expired.builds)) == ("failed", 1)
    stack.sql("UPDATE slipway_submissions SET builds_expire_at = now() WHERE id = %s", [expired.submission_id])
    assert stack.sweep() == [f"end {expired.submission_id}: the grace period of its builds is over"]
    after = stack.client.report(expired.submission_id)
    assert (after.status, after.failure, after.builds) == ("torndown", expired.failure, ())
    again = stack.act(retried.submission_id, Action.RETRY)
    assert (again.status, again.run_id, again.builds) == ("deployed", "retried", retried.builds)


def test_a_sweep_removes_our_orphans_and_nothing_else(stack, resident, outside):
    for name, installation in (("orphan", "slipway"), ("foreign", "another")):
        stack.cluster.create(Resource.POD, small_pod(name, Settings(installation=installation)))
    uploads = [
        stack.s3.create_multipart_upload(Bucket="slipway-models", Key=f"{owner}/builds/dead/shard")
        for owner in ("slipway", "another")
    ]
    planned = stack.sweep(dry_run=True)
    assert planned == ["delete pods/orphan", "abort the uploads under s3://slipway-models/slipway/builds/dead/"]
    assert len(stack.leaks()) == 4
    assert stack.sweep() == planned
    eventually(lambda: stack.leaks() == ["foreign", "another/builds/dead/shard"])
    assert any("slipway.sweep.last_success" in line for line in outside.metrics)
    stack.kubectl("delete", "pod", "foreign")
    stack.s3.abort_multipart_upload(Bucket="slipway-models", Key=uploads[1]["Key"], UploadId=uploads[1]["UploadId"])


@pytest.mark.soak
def test_runs_that_are_marked_failed_or_deleted_are_swept_up(stack, hub, tiny_llama):
    repos = [hub.publish(tiny_llama, hold_from=0) for _ in range(3)]
    marked, deleted, living = runs = [stack.submit(repo, submission_id=f"swept_v{n}") for n, repo in enumerate(repos)]
    for run in runs:
        stack.await_task(run, "quantize", "deferred")
    stack.on_run("PATCH", marked, body={"state": "failed"})
    assert stack.state_at_end(marked) == "failed"
    # Airflow deletes only a run that has ended or is queued.
    stack.sql("DELETE FROM dag_run WHERE run_id = %s", [deleted.run_id], database="airflow")
    stack.sweep()
    for repo in repos:
        repo.hold_from = None
    for name in ("swept_v0", "swept_v1"):
        report = stack.client.report(name)
        assert (report.status, report.failure.code) == ("torndown", Code.CANCELLED)
    assert stack.end(living).status == "deployed"

    stack.kubectl("delete", "inferenceservice", "swept-v2")
    eventually(lambda: not stack.pods("swept_v2"))
    assert stack.sweep() == ["create inferenceservices/swept-v2"]
    eventually(lambda: stack.sweep() == [] and stack.client.report("swept_v2").health.ready)
    assert stack.answers("swept_v2").candidates


@pytest.mark.soak
def test_a_teardown_that_fails_halfway_wakes_on_call_and_the_sweeper_finishes_it(stack, tiny, outside):
    name = stack.deploy(tiny).submission_id
    body = {"dag_run_id": "halfway", "logical_date": None, "conf": {"submission_id": name}}
    with stack.failing({"halfway": "delete_objects"}):
        stack.airflow("POST", f"dags/{TEARDOWN_DAG}/dagRuns", body)
        succeeded, report = stack.client.wait(Started(dag_id=TEARDOWN_DAG, run_id="halfway"))
    assert (succeeded, report.failure.stage, stack.pods(name)) == (False, "delete_objects", [])
    assert report.status != "torndown"
    eventually(lambda: "halfway The teardown is unfinished" in outside.pages.read_text())
    stack.sweep()
    assert stack.client.report(name).status == "torndown"


@pytest.mark.soak  # tests/provider/test_verdicts.py checks the same quickly.
def test_a_teardown_of_nothing_or_with_a_misspelt_conf_is_refused(stack, resident):
    confs = [{"submission_id": "never_v1"}, {"submission_id": resident.id, "keep_build": True}]
    for run in [stack.trigger(TEARDOWN_DAG, **conf) for conf in confs]:
        assert stack.state_at_end(run) == "failed"
        assert "invalid_submission" in json.dumps(stack.result(run))
    assert stack.answers(resident.id).candidates
