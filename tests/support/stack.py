"""Drives a sandbox as its users would, and looks for what it leaks. The benchmarks use it too."""

import json
import os
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from unittest import mock

import boto3
import psycopg

from slipway.client import Action, Client, Conversation, Started, Turn
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE, SUBMISSION, is_going, label
from slipway.cluster.workloads import Workloads
from slipway.core.dags import SWEEP_DAG
from slipway.ledger.database import Ledger
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import cleanup
from slipway.settings import Settings
from slipway.storage.s3 import S3Store
from slipway_sandbox.home import Home
from slipway_sandbox.provisioning import kubectl
from slipway_sandbox.sandbox import Sandbox
from slipway_sandbox.stand_ins import admin_cluster
from tests.support.commands import slipway_json
from tests.support.serving import eventually

QUICK = {"max_input_tokens": 96, "max_output_tokens": 12, "best_of": 2}
SETTINGS = {
    "SLIPWAY_RETRIES": "2",
    "SLIPWAY_RETRY_DELAY_S": "1",
    "SLIPWAY_SWEEP_INTERVAL_S": "0",
    "SLIPWAY_JUDGE_INTERVAL_S": "0",
    "SLIPWAY_SWEEP_MIN_AGE_S": "0",
    "SLIPWAY_PREDICTOR_CPUS": "1",
    "SLIPWAY_STRESS_MIN_REQUESTS": "3",
    "SLIPWAY_STRESS_MAX_REQUESTS": "3",
    "SLIPWAY_CAPACITY_BUDGET_S": "0",
    "SLIPWAY_MAX_BITS_PER_BYTE": "50",  # The tiny models are random.
}
_PATIENCE_S = 480


@contextmanager
def running_stack(path, environment, production=False):
    stack = Stack(path, environment, production)
    try:
        stack.up()
        yield stack
        stack.client.close()
    finally:
        stack.sandbox.down()


class Stack:
    def __init__(self, path, environment, production=False):
        self.home, self.environment, self.production = Home(path), environment, production
        self.sandbox = Sandbox(self.home)

    def up(self):
        with mock.patch.dict(os.environ, self.environment):
            self.sandbox.up(production=self.production)
        self.connect()

    def connect(self):
        vars(self.home).pop("state", None)  # The command may have changed it.
        self.exports = exports = self.home.exports()
        self.url = exports["SLIPWAY_AIRFLOW_URL"]
        self.client = Client(self.url, "admin", exports["SLIPWAY_AIRFLOW_PASSWORD"])
        self.cluster = admin_cluster(self.home)
        keys = exports["AWS_ACCESS_KEY_ID"], exports["AWS_SECRET_ACCESS_KEY"]
        self.s3 = boto3.Session(*keys, region_name="us-east-1").client("s3", endpoint_url=exports["AWS_ENDPOINT_URL"])

    @cached_property
    def key(self):
        """It opens all that the admin submits."""
        return self.client.create_key(f"tests-{uuid.uuid4().hex[:8]}").key

    @property
    def with_key(self):
        return {"Authorization": f"Bearer {self.key}"}

    def client_as(self, user, role="User"):
        """A new user of the FAB auth manager."""
        names = dict.fromkeys(("username", "first_name", "last_name"), user) | {"email": f"{user}@example.com"}
        login = {"password": (password := uuid.uuid4().hex), "roles": [{"name": role}]}
        self.client.session.call("POST", "/auth/fab/v1/users", json=names | login)
        return Client(self.url, user, password)

    def command(self, *arguments, **options):
        return slipway_json(*arguments, env={"SLIPWAY_HOME": str(self.home.path)}, **options)

    def kubectl(self, *arguments, stdin=None):
        return kubectl(self.home, *arguments, stdin=stdin)

    def sql(self, statement, values=None, database="slipway"):
        with psycopg.connect(self.home.database_url(database), autocommit=True) as db:
            cursor = db.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def airflow(self, method, path, body=None, **params):
        return self.client.session.call(method, f"/api/v2/{path}", json=body, params=params)

    def on_run(self, method, run, path="", body=None, **params):
        return self.airflow(method, f"dags/{run.dag_id}/dagRuns/{run.run_id}{path}", body, **params)

    def submit(self, repo, run_id=None, **conf):
        return self.client.submit({"model_repo": repo.name} | QUICK | conf, run_id=run_id)

    def end(self, run):
        return self.client.wait(run, timeout_s=_PATIENCE_S).report

    def deploy(self, repo, **conf):
        report = self.end(self.submit(repo, **conf))
        assert report.status == "deployed", report.failure
        return report

    def refused_at_once(self, run, code, stage="preflight"):
        report, tasks = self.end(run), self.tasks(run)
        assert (report.failure.code, report.failure.stage) == (code, stage), report.failure
        assert (tasks[stage]["try_number"], tasks["quantize"]["try_number"]) == (1, 0)
        assert self.on_run("GET", run)["state"] == "failed"
        return report

    def act(self, submission_id, action, changes=None):
        return self.succeed(self.client.act(submission_id, action, changes))

    def succeed(self, run):
        succeeded, report = self.client.wait(run, timeout_s=_PATIENCE_S)
        assert succeeded, report.failure or self.log(run)
        return report

    def steady_report(self, submission_id):
        """Without the GPU time, which grows while it serves, and the time at which it was last seen."""
        report = self.client.report(submission_id)
        return report.model_copy(update={"gpu_seconds": None, "health": report.health and report.health.ready})

    def answers(self, submission_id):
        return self.client.chat(submission_id, Conversation(chat_history=[Turn(sender="user", message="Hello")]))

    def tasks(self, run):
        """The last instance of each, where a task is mapped."""
        return {each["task_id"]: each for each in self.on_run("GET", run, "/taskInstances")["task_instances"]}

    def await_task(self, run, task, *states):
        eventually(lambda: self.tasks(run).get(task, {}).get("state") in states, every_s=0.5)

    def clear(self, run, task):
        """With its downstream tasks, as Airflow's UI does."""
        options = {"dry_run": False, "only_failed": False, "include_downstream": True}
        self.airflow(
            "POST", f"dags/{run.dag_id}/clearTaskInstances", {"dag_run_id": run.run_id, "task_ids": [task], **options}
        )
        return run

    def log(self, run, task=None):
        return "\n".join(line for _, lines in self.client.logs(run, task) for line in lines)

    def times_logged(self, run, task, text):
        """Over all tries. Counting tries would not do: a busy Airflow repeats one whose trigger fires at once."""
        folder = self.home.path / f"airflow/logs/dag_id={run.dag_id}/run_id={run.run_id}/task_id={task}"
        return sum(path.read_text().count(text) for path in folder.rglob("*.log"))

    def pods_started(self, run):
        return self.times_logged(run, "quantize", "Building pod")

    def retries(self, run, task):
        """Those that Slipway asked for."""
        return self.times_logged(run, task, "Airflow will try again")

    def trigger(self, dag_id, **conf):
        run = Started(dag_id=dag_id, run_id=f"test__{uuid.uuid4().hex[:8]}")
        self.airflow("POST", f"dags/{dag_id}/dagRuns", {"dag_run_id": run.run_id, "logical_date": None, "conf": conf})
        return run

    def state_at_end(self, run):
        ended = {"success": "success", "failed": "failed"}
        return eventually(lambda: ended.get(self.on_run("GET", run)["state"]), _PATIENCE_S, 0.5)

    def result(self, run, task="verdict"):
        return self.on_run("GET", run, f"/taskInstances/{task}/xcomEntries/return_value")["value"]

    def sweep(self, **conf):
        run = self.trigger(SWEEP_DAG, **conf)
        assert self.state_at_end(run) == "success", self.log(run)
        return self.result(run, "sweep")

    def pods(self, submission_id=None, role=None):
        """Those of submissions."""
        wanted = {SUBMISSION: submission_id, ROLE: role}
        found = self.cluster.find(Resource.POD, {key: value for key, value in wanted.items() if value})
        return [pod for pod in found if label(pod, ROLE) not in ("gateway", "cache")]

    def buckets(self):
        return [bucket["Name"] for bucket in self.s3.list_buckets()["Buckets"] if bucket["Name"].startswith("slipway")]

    def objects(self):
        pages = self.s3.get_paginator("list_objects_v2")
        return [
            f"s3://{bucket}/{item['Key']}"
            for bucket in self.buckets()
            for page in pages.paginate(Bucket=bucket)
            for item in page.get("Contents", [])
        ]

    def uploads(self, *buckets):
        stores = (S3Store(self.s3, f"s3://{bucket}", Settings()) for bucket in buckets or self.buckets())
        return [upload["Key"] for store in stores for upload in store.unfinished()]

    def leaks(self):
        """All that exists without a deployed submission, or a claim on a complete build, to account for it."""
        deployed = dict(self.sql("SELECT id, spec_uris FROM slipway_submissions WHERE status = 'deployed'"))
        claimed = self.sql(
            "SELECT uri FROM slipway_builds JOIN slipway_claims ON id = build_id WHERE state IN ('complete', 'damaged')"
        )
        kept = (*(uri for (uri,) in claimed), *(uri for uris in deployed.values() for uri in uris))
        services, budgets = (
            [each for each in self.cluster.find(resource, {}) if each["metadata"]["name"] != "slipway-gateway"]
            for resource in (Resource.SERVICE, Resource.DISRUPTION_BUDGET)
        )
        workloads = [*self.pods(), *self.cluster.find(Resource.INFERENCE_SERVICE, {})]
        workloads += [each for each in services if label(each, ROLE) != "endpoint"]
        endpoints = self.sql("SELECT name || '-endpoint' FROM slipway_endpoints WHERE submission_id IS NOT NULL")
        targets = "slipway_targets JOIN slipway_submissions ON id = submission_id"
        promoted = self.sql(f"SELECT unnest(ARRAY[id, service_name]) FROM {targets}")
        shared = "SELECT service_name FROM slipway_submissions WHERE status = 'deployed' AND service_name ^@ 'shared-'"
        deployed |= {name: () for (name,) in self.sql(shared)}
        return [
            *(each["metadata"]["name"] for each in budgets if (label(each, SUBMISSION),) not in promoted),
            *(
                name
                for each in services
                if each not in workloads and (name := each["metadata"]["name"],) not in endpoints
            ),
            *(
                w["metadata"]["name"]
                for w in workloads
                if label(w, SUBMISSION) not in deployed or label(w, ROLE) != "predictor"
            ),
            *(uri for uri in self.objects() if not uri.startswith(kept)),
            *self.uploads(),
        ]

    def standing(self):
        return [found for (found,) in self.sql("SELECT id FROM slipway_submissions WHERE status != 'torndown'")]

    def tear_down(self):
        for run in [self.client.act(found, Action.TEARDOWN) for found in self.standing()]:
            assert self.state_at_end(run) == "success", self.log(run)

    def clear_away(self, submission_ids):
        """Between tests: the steps of a teardown, without the seconds that a run and a drain take."""
        ledger, settings = Ledger(self.home.database_url("slipway")), Settings(admins=["admin"])
        for submission_id in submission_ids:
            ticket = run_log.open_run(ledger, "tests", uuid.uuid4().hex, "", datetime.now(UTC), "admin")
            ticket = cleanup.withdraw(ledger, ticket, submission_id, settings, keep_builds=False, force=True)
            while not Workloads(self.cluster, ledger, ticket, settings).remove():
                for pod in filter(is_going, self.pods()):
                    self.cluster.delete(Resource.POD, pod, gracePeriodSeconds=0)
                time.sleep(0.1)
            uris = cleanup.release(ledger, ticket, settings)
            for store in (S3Store(self.s3, uri, settings) for uri in uris):
                store.empty()
            cleanup.finish(ledger, ticket, uris)
        ledger.engine.dispose()

    @contextmanager
    def tidying(self):
        """Afterwards nothing has leaked, and the submissions that were made meanwhile are gone."""
        before = {*self.standing(), "resident_v1"}
        yield
        leaks = self.leaks()
        self.clear_away(set(self.standing()) - before)
        assert leaks == []

    @contextmanager
    def node_full(self, room=0):
        """It takes no more pods than `room`, beside those that it has."""
        pods = str(room and room + len(self.cluster.find(Resource.POD, {})))
        self.cluster.call("PATCH", "/api/v1/nodes/sandbox/status", {"status": {"allocatable": {"pods": pods}}})
        try:
            yield
        finally:
            self.cluster.call("PATCH", "/api/v1/nodes/sandbox/status", {"status": {"allocatable": {"pods": "110"}}})

    def evict(self, pod):
        """Has the node evict it, for filling its disk."""
        with (self.home.path / "pods" / pod["metadata"]["uid"] / "sparse").open("wb") as file:
            file.truncate(1 << 40)
        eventually(lambda: self.cluster.get(Resource.POD, pod["metadata"]["name"])["status"]["phase"] == "Failed")

    @contextmanager
    def holding(self, stage):
        """Keeps a task from beginning its work."""
        wait = f"IF NEW.name = '{stage}' THEN PERFORM pg_advisory_xact_lock(1); END IF"
        with self.before_insert("slipway_stages", wait), psycopg.connect(self.home.database_url("slipway")) as db:
            db.execute("SELECT pg_advisory_xact_lock(1)")
            yield

    @contextmanager
    def reconfigured(self, **settings):
        """Restarts the scheduler, whose tasks then have these settings. It needs the plain sandbox."""
        variables = self.home.state.airflow_environment
        try:
            self.home.state.airflow_environment = variables | settings
            self.sandbox.stop("scheduler")
            self.sandbox.start("scheduler")
            yield
        finally:
            self.home.state.airflow_environment = variables
            self.sandbox.stop("scheduler")
            self.sandbox.start("scheduler")

    @contextmanager
    def without(self, *components, **how):
        self.sandbox.stop(*components, **how)
        try:
            yield
        finally:
            self.sandbox.start(*components)

    @contextmanager
    def before_insert(self, table, statement, database="slipway"):
        """Has Postgres run a statement before each insert, to fail or delay it."""
        self.sql(
            f"""CREATE FUNCTION fault() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {statement}; RETURN NEW; END $$;
            CREATE TRIGGER fault BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION fault()""",
            database=database,
        )
        try:
            yield
        finally:
            self.sql("DROP FUNCTION fault CASCADE", database=database)

    @contextmanager
    def readdressed(self, submission_id, url):
        """Sends a deployed submission's chats elsewhere."""
        its = "WHERE name = (SELECT service_name FROM slipway_submissions WHERE id = %s)"
        [(before,)] = self.sql(f"SELECT url FROM slipway_services {its}", [submission_id])
        update = f"UPDATE slipway_services SET url = %s {its}"
        self.sql(update, [url, submission_id])
        try:
            yield
        finally:
            self.sql(update, [before, submission_id])

    def failing(self, stages):
        """Has Postgres fail these tasks, by run id, as they begin. The product has no switch for that."""
        stage = f"'{json.dumps(stages)}'::json ->> (SELECT run_id FROM slipway_runs WHERE id = NEW.run)"
        return self.before_insert("slipway_stages", f"IF NEW.name = {stage} THEN RAISE 'an injected fault'; END IF")
