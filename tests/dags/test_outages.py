"""Things die, and come back. Each run must end rightly and, after a sweep, leak nothing."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from slipway.cluster.api import Resource
from slipway.cluster.objects.manifests import image_probe
from slipway.core.dags import SWEEP_DAG
from slipway.settings import Settings
from slipway_sandbox import processes
from tests.support.serving import eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900), pytest.mark.usefixtures("plain", "tidy")]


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


@pytest.mark.parametrize("how", ["killed", "deleted"])
def test_the_quantizers_pod_dies(stack, tiny, run, how):
    if how == "killed":
        kill_one(stack, "node", "slipway_quantizer")
    else:
        stack.await_task(run, "quantize", "deferred")
        stack.kubectl("delete", "pods", "--selector=slipway/role=quantizer", "--grace-period=1")
    tiny.hold_from = None
    assert_deployed(stack, run)
    assert stack.pods_started(run) == 2


def test_the_worker_is_killed(stack, tiny, run):
    tiny.hold_from = None
    stack.await_task(run, "deploy", "running")
    kill_one(stack, "scheduler", f"worker -- {stack.tasks(run)['deploy']['id']}")
    assert_deployed(stack, run)
    assert stack.tasks(run)["deploy"]["try_number"] >= 2


def test_the_scheduler_is_killed_with_its_workers(stack, tiny, run):
    tiny.hold_from = None
    stack.await_task(run, "deploy", "running")
    with stack.without("scheduler", stop_signal=signal.SIGKILL):
        pass
    assert_deployed(stack, run)


def test_the_triggerer_is_killed(stack, tiny, run):
    stack.await_task(run, "quantize", "deferred")
    with stack.without("triggerer", stop_signal=signal.SIGKILL):
        tiny.hold_from = None
    assert_deployed(stack, run)


@pytest.mark.parametrize(("component", "stop_signal"), [("api-server", signal.SIGKILL), ("postgres", signal.SIGINT)])
def test_a_run_that_is_waiting_outlives_a_restart_of_airflows_servers(stack, tiny, run, component, stop_signal):
    stack.await_task(run, "quantize", "deferred")
    with stack.without(component, stop_signal=stop_signal):
        time.sleep(10)
    # Airflow's processes exit when their database goes. Kubernetes would restart them.
    stack.up()
    tiny.hold_from = None
    assert_deployed(stack, run)


@pytest.mark.parametrize(
    ("component", "cause"), [("minio", "storage_unavailable"), ("kubernetes", "cluster_not_ready")]
)
def test_an_outage_that_outlasts_the_retries_is_the_platforms_fault_and_leaks_nothing(
    stack, tiny, run, component, cause
):
    with stack.without(component, stop_signal=signal.SIGKILL):
        tiny.hold_from = None
        failure = stack.end(run).failure
    assert (failure.code, failure.owner, failure.stage) == (cause, "platform", "quantize")
    stack.up()
    stack.sweep()
    assert stack.leaks() == []
    assert_deployed(stack, stack.clear(run, "admit"))


def test_a_sweep_that_cannot_read_the_ledger_deletes_nothing(stack):
    stack.cluster.create(Resource.POD, image_probe("orphan", "quantizer", Settings()))
    stack.sql("ALTER TABLE slipway_builds RENAME TO away")
    try:
        assert stack.state_at_end(stack.trigger(SWEEP_DAG)) == "failed"
    finally:
        stack.sql("ALTER TABLE away RENAME TO slipway_builds")
    assert stack.leaks() == ["orphan"]
    stack.sweep()
