"""A run's colour says what became of its request, whichever of its tasks failed."""

import pytest

from slipway.core.dags import TEARDOWN_DAG
from slipway.ledger import reports


@pytest.mark.parametrize("tasks_done", [0, 4, 6])
def test_a_cleared_task_that_fails_never_takes_a_deployed_submission_down(world, tasks_done):
    (run := world.deploy("chat")).advance()
    before = reports.submission_report(world.ledger, "chat")
    run.clear()
    run.advance(tasks_done)
    run.kill_next_task()
    run.advance()
    after = reports.submission_report(world.ledger, "chat")
    assert (after.status, after.history, after.stress) == ("deployed", before.history, before.stress)
    assert (world.attempts_in_cluster("chat"), len(world.objects), run.state) == ({1}, 2, "success")


def test_a_run_is_green_if_publish_fails_after_it_has_stored_the_status(world):
    (run := world.deploy("chat")).advance(5)
    while "publish" not in run.states:
        run.advance(1)
    run.states["publish"] = "failed"  # As when Airflow cannot store the task's event.
    run.advance()
    assert (world.status("chat"), run.state) == ("deployed", "success")


def test_a_teardown_whose_task_was_killed_is_red_and_says_which(world):
    world.deploy("chat").advance()
    (run := world.end("chat")).advance(1)
    run.kill_next_task()
    run.advance()
    failure = reports.run_report(world.ledger, run.run_id).failure
    assert (run.state, failure.code, failure.stage) == ("failed", "internal_error", "delete_service")
    world.sweep()
    assert world.status("chat") == "torndown"


@pytest.mark.parametrize("conf", [{"submission_id": "never"}, {"submission_id": "chat", "keep_build": True}])
def test_a_teardown_of_nothing_or_with_a_misspelt_conf_is_refused(world, conf):
    world.deploy("chat").advance()
    (run := world.trigger(TEARDOWN_DAG, **conf)).advance()
    assert (run.state, reports.run_report(world.ledger, run.run_id).failure.code) == ("failed", "invalid_submission")
    assert world.row("chat").should_serve
