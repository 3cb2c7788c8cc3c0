"""Runs the real DAGs in this process, one task at a time, so that a test chooses which run goes next.

Airflow decides which tasks may run, and the ledger is in Postgres. The cluster and S3 are in memory, and the tasks
that need a repo or a model only record what they would have found.
"""

import uuid
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow.sdk.exceptions import TaskDeferred
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import SkipDownstreamTasks
from sqlalchemy import text

from slipway.cluster.api import Resource
from slipway.cluster.labels import SUBMISSION, attempt_of
from slipway.core.dags import DEPLOY_DAG, SWEEP_DAG, TEARDOWN_DAG
from slipway.core.errors import SlipwayError
from slipway.evaluation.gate import sharing
from slipway.ledger.serving import services
from slipway.ledger.submissions import builds, submission_queries
from slipway.ledger.tables import Base, GatewayConfigRow, SecretRow
from slipway.provider import notifications
from slipway.provider.hooks import PlatformHook
from slipway.provider.operators import service, stress_check
from slipway.provider.operators.s3 import DeleteObjectsOperator
from slipway.provider.operators.step import StepOperator
from slipway.provider.run import TaskFailedError
from slipway.settings import Settings
from tests.support.ledger import MANIFEST, PORTAL, claim, judged
from tests.support.memory import MemoryCluster, MemoryS3Hook, MemoryStore
from tests.support.trigger_rules import dags, decide

SETTINGS = Settings(portals=[PORTAL], defer_after_s=0, poll_s=0.001, sweep_min_age_s=0, max_gpus=5)


def preflight(run):
    if not run.is_deployed():
        claim(run.ledger, run.ticket)
        services.reserve(run.ledger, run.ticket, run.settings)
    return ["model"]


def inspect(run):
    run.check_not_cancelled()


def quantize(run):
    if not run.is_deployed():
        run.check_not_cancelled()
        run.store(submission_queries.builds_of(run.ledger, run.ticket)["model"].uri).write()
        builds.complete_build(run.ledger, run.ticket, "model", MANIFEST, {})


_WITHOUT_A_MODEL = {step.__name__: StepOperator(step=step) for step in (preflight, inspect, quantize)}


class AirflowRun:
    def __init__(self, world, dag_id, conf):
        self.world, self.dag_id, self.run_id, self.tries = world, dag_id, uuid.uuid4().hex, 0
        self.dag_run = SimpleNamespace(conf=conf, run_after=datetime.now(UTC), triggering_user_name=PORTAL)
        self.clear()

    def clear(self):
        self.state, self.states, self.results, self.deferred, self.tries = "running", {}, {}, None, self.tries + 1

    def advance(self, tasks=20):
        """It stops early while it waits for something else."""
        self.world.busy.append(self)
        for _ in range(tasks):
            if self.state == "running":
                self._step()
        self.world.busy.pop()

    def kill_next_task(self):
        name = self._decide().ready[0]
        self.states[name] = "failed"

    def _step(self):
        if self.deferred:
            name, deferral = self.deferred
            with suppress(SlipwayError):  # It would wake the task too.
                if not deferral.trigger.is_due():
                    return
            self._execute(name, deferral.method_name, event=None, **deferral.kwargs or {})
        else:
            self._execute(self._decide().ready[0], "execute")
        self._decide()

    def _decide(self):
        lengths = {(task, min(len(value), 1)) for task, value in self.results.items() if isinstance(value, list)}
        decision = decide(self.dag_id, frozenset(self.states.items()), frozenset(lengths))
        self.states, self.state = dict(decision.states), decision.run_state
        return decision

    def _execute(self, name, method, **arguments):
        task, self.deferred = dags()[self.dag_id].task_dict[name], None
        operators = [_WITHOUT_A_MODEL.get(name, task)]
        if name == "delete_objects":
            operators = [DeleteObjectsOperator(task_id=name, uri=uri) for uri in self.results["release_builds"]]
        try:
            for operator in operators:
                self.results[name] = getattr(operator, method)(self._context(task), **arguments)
            self.states[name] = "success"
        except TaskDeferred as deferral:
            self.states[name], self.deferred = "deferred", (name, deferral)
        except TaskFailedError as error:
            if error.failure.message.startswith("Unexpected"):
                raise
            self.states[name] = "failed"

    def _context(self, task):
        def count_running(_dag_id, run_ids, states):
            return sum(run.run_id in run_ids and run.state in states for run in self.world.runs)

        ti = SimpleNamespace(dag_id=self.dag_id, run_id=self.run_id, task_id=task.task_id, map_index=-1)
        ti.try_number, ti.max_tries = self.tries, self.tries - 1  # So a task that fails is not tried again.
        ti.xcom_push = lambda *_, **__: None
        ti.xcom_pull = lambda name, run_id=None, **_: next(
            (run.results.get(name) for run in self.world.runs if run.run_id == run_id), None
        )
        ti.get_task_states, ti.get_dr_count = lambda **_: {self.run_id: self.states}, count_running
        params = {"dry_run": False, "trust_ledger": False} | self.dag_run.conf
        task = SimpleNamespace(retries=0, upstream_task_ids=task.upstream_task_ids)
        return {"ti": ti, "dag_run": self.dag_run, "task": task, "params": params}


class World:
    """An empty platform. Making one replaces the one before."""

    ledger = current = None
    latency_s = 1

    def __init__(self):
        World.current, self.cluster, self.objects, self.runs, self.busy = self, MemoryCluster(), set(), [], []
        with self.ledger.writing() as db:
            for table in reversed(Base.metadata.sorted_tables):
                if table not in (SecretRow.__table__, GatewayConfigRow.__table__):
                    db.execute(text(f"DELETE FROM {table.name}"))

    @property
    def running(self):
        return [run for run in self.runs if run.state == "running" and run not in self.busy]

    def trigger(self, dag_id, **conf):
        self.runs.append(run := AirflowRun(self, dag_id, conf))
        return run

    def deploy(self, name, **conf):
        return self.trigger(DEPLOY_DAG, **{"submission_id": name, "model_repo": f"acme/{name}"} | conf)

    def end(self, name, **conf):
        return self.trigger(TEARDOWN_DAG, submission_id=name, **conf)

    def finish(self):
        for _ in range(100):
            for run in self.running[::-1]:  # The newest first, which is the worst order.
                run.advance()
        assert self.running == []

    def sweep(self, **params):
        (run := AirflowRun(self, SWEEP_DAG, params)).advance(1)
        return run

    def row(self, name):
        return submission_queries.submission_row(self.ledger, name)

    def status(self, name):
        return (row := self.row(name)) and row.status

    def attempts_in_cluster(self, name):
        return {attempt_of(each) for each in self.cluster.find(Resource.INFERENCE_SERVICE, {SUBMISSION: name})}

    def send(self, message):
        """What a task asks of its supervisor."""
        if isinstance(message, SkipDownstreamTasks):
            run = self.busy[-1]
            run.states = dict.fromkeys(set(message.tasks) & dags()[run.dag_id].task_dict.keys(), "skipped") | run.states
        else:
            run = self.trigger(message.dag_id, **message.conf)
            run.run_id, run.dag_run.run_after = message.run_id, message.run_after


def stand_in(ledger, monkeypatch):
    dags()
    monkeypatch.setattr(World, "ledger", ledger)
    monkeypatch.setattr(PlatformHook, "ledger", ledger)
    monkeypatch.setattr(PlatformHook, "cluster", property(lambda _: World.current.cluster))
    monkeypatch.setattr(PlatformHook, "store", lambda _, uri: MemoryStore(World.current.objects, uri))
    monkeypatch.setattr(PlatformHook, "s3", property(lambda _: MemoryS3Hook(World.current.objects)))
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS)
    monkeypatch.setattr(notifications, "_announce", lambda *_: None)
    monkeypatch.setattr(stress_check, "check_service", lambda *_, **__: judged([World.current.latency_s]))
    for module in (sharing, service):
        monkeypatch.setattr(module, "attach", lambda *_: 0)
    supervisor = SimpleNamespace(send=lambda message: World.current.send(message))
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", supervisor, raising=False)
