"""Runs the DAGs' steps without Airflow, one task at a time, so that a test can play the scheduler.

The steps, the stage guard and the ledger are the real ones. Sets stand in for the pods and S3.
"""

import uuid
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

from slipway.core.dags import DEPLOY_DAG, TEARDOWN_DAG
from slipway.core.errors import Code
from slipway.ledger.submissions import build_queries, builds, progress, submission_queries
from slipway.provider import run as run_module
from slipway.provider.run import TaskFailedError, stage
from slipway.provider.steps import intake, outcome, teardown
from slipway.settings import Settings
from tests.support.ledger import MANIFEST, PORTAL, SETTINGS, claim, judged


class AirflowRun:
    """Runs one task at each call of `step`, in the order and by the trigger rules of its DAG."""

    def __init__(self, world, request, **conf):
        self.world, self.request, self.run_id = world, request, uuid.uuid4().hex
        self.dag_id = DEPLOY_DAG if request == "deploy" else TEARDOWN_DAG
        own = {"model_repo": world.repo} if request == "deploy" else {"keep_builds": request == "deactivate"}
        conf = {"submission_id": world.id} | own | conf
        self.dag_run = SimpleNamespace(conf=conf, run_after=datetime.now(UTC), triggering_user_name=PORTAL)
        self.clear()

    def clear(self):
        self.state, self.saw_it_ended = "running", False
        self._tasks = self._deploy() if self.request == "deploy" else self._end()

    def step(self):
        with suppress(StopIteration):
            next(self._tasks)

    def context(self, name):
        ti = SimpleNamespace(
            dag_id=self.dag_id, run_id=self.run_id, task_id=name, map_index=-1, try_number=1, max_tries=0
        )
        ti.xcom_push = lambda *_: None
        ti.get_task_states = lambda **_: {self.run_id: {}}
        return {"ti": ti, "dag_run": self.dag_run, "task": SimpleNamespace(retries=0)}

    def task(self, name, work, **options):
        try:
            with stage(self.context(name), **options) as run:
                return SimpleNamespace(value=work(run))
        except TaskFailedError as error:
            if error.failure.code is Code.INTERNAL_ERROR:
                raise
            return None

    def _deploy(self):
        world = self.world
        path = {"admit": intake.admit, "preflight": world.claim, "quantize": world.build, "deploy": world.serve}
        for name, work in (path | {"publish": outcome.publish}).items():
            if not self.task(name, work):
                break
            yield
        yield
        if not self.task("settle", outcome.settle, timed=False, recorded=False):
            yield from self._clean_up()
        self.state = "success" if self.task("verdict", outcome.verdict, timed=False, recorded=False) else "failed"

    def _end(self):
        if self.task("take_ownership", teardown.take_ownership):
            yield from self._clean_up()
        self.state = "success" if self.task("verdict", teardown.verdict, timed=False, recorded=False) else "failed"

    def _clean_up(self):
        yield
        self.task("delete_service", lambda run: self.world.delete_service(run.ticket))
        yield
        uris = self.task("release_builds", teardown.release_builds).value
        yield
        self.world.objects.difference_update(uris)
        yield
        self.task("record_teardown", teardown.record_teardown)
        self.saw_it_ended = self.world.status in ("inactive", "torndown")
        yield


class Subject:
    """One submission, with the attempts that have a service, and its objects in S3."""

    ledger = None
    objects = None

    def __init__(self):
        self.id = f"s{uuid.uuid4().hex[:8]}"
        self.repo, self.services = f"acme/{self.id}", set()

    @property
    def status(self):
        row = submission_queries.submission_row(self.ledger, self.id)
        return row and row.status

    def claim(self, run):
        run.is_deployed() or claim(self.ledger, run.ticket)

    def build(self, run):
        if not run.is_deployed():
            run.check_not_cancelled()
            self.objects.add(build_queries.builds_of(self.ledger, run.ticket)["model"].uri)
            builds.complete_build(self.ledger, run.ticket, "model", MANIFEST, {})

    def serve(self, run):
        if not run.is_deployed():
            progress.record_service(self.ledger, run.ticket, "http://service")
            self.services = {run.ticket.attempt}
            progress.record_stress(self.ledger, run.ticket, judged([1]).stress)

    def delete_service(self, ticket):
        if submission_queries.needs_cleanup(self.ledger, ticket):
            self.services = {attempt for attempt in self.services if attempt > ticket.attempt}


def stand_in(ledger, monkeypatch):
    def store(_, uri):
        return SimpleNamespace(uri=uri, sizes=lambda: {uri} & Subject.objects, unfinished=list)

    monkeypatch.setattr(Subject, "ledger", ledger)
    monkeypatch.setattr(Subject, "objects", set())
    monkeypatch.setattr(run_module.Run, "ledger", ledger)
    monkeypatch.setattr(run_module.Run, "store", store)
    monkeypatch.setattr(Settings, "load", lambda: SETTINGS)
    for module, name in (
        (outcome, "announce"),
        (teardown, "announce"),
        (outcome, "skip_tasks"),
        (run_module, "skip_tasks"),
    ):
        monkeypatch.setattr(module, name, lambda *_: None)
