"""Each run, and each try of one, keeps its own verdict."""

from slipway.cluster.api import ClusterError
from slipway.core.dags import SCALE_DAG, TEARDOWN_DAG
from slipway.ledger import reports


def refuse():
    raise ClusterError(403, "Not now.")


def verdicts(report):
    return [(each.run_id, each.number, each.status, each.failure and each.failure.stage) for each in report.tries]


def test_neither_a_retry_nor_a_later_run_erases_how_a_try_ended(world):
    world.cluster.before_write = [refuse]
    (first := world.deploy("chat")).advance()
    first.clear()
    first.advance()
    (scaling := world.trigger(SCALE_DAG, submission_id="chat", min_replicas=2)).advance()
    (ending := world.end("chat", keep_builds=True)).advance()
    (second := world.deploy("chat")).advance()
    world.end("chat").advance()

    own = [(first.run_id, 1, "failed", "deploy"), (first.run_id, 2, "deployed", None)]
    assert verdicts(reports.submission_report(world.ledger, "chat")) == [*own, (second.run_id, 1, "deployed", None)]
    assert verdicts(reports.run_report(world.ledger, first.run_id)) == own
    failed = reports.try_report(world.ledger, first.run_id, 1)
    assert ("Not now." in failed.failure.message, failed.stages[-1].name) == (True, "record_teardown")
    statuses = [reports.run_report(world.ledger, run.run_id).status for run in (first, scaling, ending)]
    assert statuses == ["deployed", "deployed", "inactive"]
    assert reports.try_report(world.ledger, first.run_id, 3) is None


def test_a_run_that_died_without_a_verdict_keeps_its_failure_when_it_is_retried(world):
    (run := world.deploy("chat")).advance(3)
    run.state = "dead"
    world.sweep()
    world.deploy("chat").advance()
    assert verdicts(reports.run_report(world.ledger, run.run_id)) == [(run.run_id, 1, "torndown", "inspect")]


def test_clearing_a_deployed_run_makes_no_new_try(world):
    (run := world.deploy("chat")).advance()
    run.clear()
    run.advance()
    assert verdicts(reports.run_report(world.ledger, run.run_id)) == [(run.run_id, 1, "deployed", None)]


def test_a_refusal_stands_though_the_verdict_starts_before_airflow_has_marked_its_task_failed(world, monkeypatch):
    (run := world.trigger(TEARDOWN_DAG, submission_id="chat", run_id="both")).advance(2)
    assert (run.states["take_ownership"], run.states["record_teardown"]) == ("failed", "success")

    def context(task, make=run._context):
        late = run.states | {"take_ownership": "running", "verdict": "running"}
        (made := make(task))["ti"].get_task_states = lambda **_: {run.run_id: late}
        return made

    monkeypatch.setattr(run, "_context", context)
    run.advance()
    assert (run.state, reports.run_report(world.ledger, run.run_id).failure.code) == ("failed", "invalid_submission")
