"""Drives a sandbox as its users would. The benchmarks use it too."""

import os
import uuid
from contextlib import contextmanager
from functools import cached_property
from unittest import mock

import boto3
import psycopg

from slipway.client import Client, Conversation, Started, Turn
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE, SUBMISSION, label
from slipway.core.dags import SWEEP_DAG
from slipway_sandbox.home import Home
from slipway_sandbox.provisioning import kubectl
from slipway_sandbox.sandbox import Sandbox
from slipway_sandbox.stand_ins import admin_cluster
from tests.support.commands import slipway_json
from tests.support.faults import Faults
from tests.support.leaks import Leaks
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
    "SLIPWAY_MAX_REPLY_LOSS": "50",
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


class Stack(Leaks, Faults):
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
