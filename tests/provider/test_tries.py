"""Each run, and each try of one, keeps its own verdict."""

from slipway.cluster.api import ClusterError
from slipway.core.dags import SCALE_DAG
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
