"""Things die, and come back. Each run meets several faults, must end rightly and, after a sweep, leak nothing."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from slipway.cluster.api import Resource
from slipway.core.dags import SWEEP_DAG
from slipway_sandbox import processes
from tests.support.plans import small_pod
from tests.support.serving import eventually

pytestmark = [pytest.mark.second_sandbox, pytest.mark.timeout(900), pytest.mark.usefixtures("plain", "tidy")]


@pytest.fixture
def run(stack, tiny):
    """One whose quantizer is in the middle of its download."""
    tiny.hold_from = 0
    started = stack.submit(tiny)
    assert tiny.held.wait(180)
    yield started
    tiny.hold_from = None


def kill_one(stack, component, word):
    def find():
        with suppress(psutil.Error):  # One that has just ended.
            return [each for each in processes.family(stack.home, component) if word in " ".join(each.cmdline())]

    eventually(find, every_s=0.05)[0].kill()


def assert_deployed(stack, run):
    report = stack.end(run)
    assert report.status == "deployed", report.failure
    stack.sweep()
    assert stack.answers(report.submission_id).candidates


def test_a_run_outlives_its_quantizers_pod_being_killed_and_deleted_and_then_its_worker(stack, tiny, run):
    kill_one(stack, "node", "slipway_quantizer")
    eventually(lambda: stack.pods_started(run) == 2)
    stack.await_task(run, "quantize", "deferred")
    stack.kubectl("delete", "pods", "--selector=slipway/role=quantizer", "--grace-period=1")
    tiny.hold_from = None
    stack.await_task(run, "deploy", "running")
    kill_one(stack, "scheduler", f"worker -- {stack.tasks(run)['deploy']['id']}")
    assert_deployed(stack, run)
    assert (stack.pods_started(run), stack.tasks(run)["deploy"]["try_number"] >= 2) == (3, True)


def test_a_run_outlives_each_of_airflows_servers_and_its_database(stack, tiny, run):
    stack.await_task(run, "quantize", "deferred")
    with stack.without("api-server", stop_signal=signal.SIGKILL):
        time.sleep(5)
    with stack.without("postgres", stop_signal=signal.SIGINT):
        time.sleep(15)  # Airflow's processes exit, and the sandbox must start them again.
    with stack.without("triggerer", stop_signal=signal.SIGKILL):
        tiny.hold_from = None
    stack.await_task(run, "deploy", "running")
    assert processes.find(stack.home, "dag-processor")
    with stack.without("scheduler", stop_signal=signal.SIGKILL):
        pass
    assert_deployed(stack, run)


def test_an_outage_that_outlasts_the_retries_is_the_platforms_fault_and_leaks_nothing(stack, tiny, run):
    for component, cause in (("minio", "storage_unavailable"), ("kubernetes", "cluster_not_ready")):
        assert tiny.held.wait(180)
        with stack.without(component, stop_signal=signal.SIGKILL):
            tiny.hold_from = None
            failure = stack.end(run).failure
        assert (failure.code, failure.owner, failure.stage) == (cause, "platform", "quantize")
        stack.up()
        stack.sweep()
        assert stack.leaks() == []
        tiny.held.clear()
        tiny.hold_from = 0 if component == "minio" else None
        stack.clear(run, "admit")
    assert_deployed(stack, run)


@pytest.mark.soak
def test_a_frozen_predictor_is_restarted(stack, tiny):
    name = stack.deploy(tiny).submission_id
    [pod] = stack.pods(name)
    own = [each for each in processes.family(stack.home, "node") if f"/specs/{name}/" in " ".join(each.cmdline())]
    own[0].suspend()

    def restarts():
        status = stack.cluster.get(Resource.POD, pod["metadata"]["name"])["status"]["containerStatuses"][0]
        return status["ready"] and status["restartCount"]

    assert eventually(restarts, 300) == 1
    assert stack.answers(name).candidates


def test_a_sweep_that_cannot_read_the_ledger_deletes_nothing(stack):
    stack.cluster.create(Resource.POD, small_pod("orphan"))
    stack.sql("ALTER TABLE slipway_builds RENAME TO away")
    try:
        assert stack.state_at_end(stack.trigger(SWEEP_DAG)) == "failed"
    finally:
        stack.sql("ALTER TABLE away RENAME TO slipway_builds")
    assert stack.leaks() == ["orphan"]
    stack.sweep()
