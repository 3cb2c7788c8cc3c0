"""Injects faults into a sandbox, from outside the product."""

import json
import time
from contextlib import contextmanager

import httpx
import psycopg

from slipway.cluster.api import Resource
from slipway.cluster.labels import KSERVE_SERVICE, PORT_ANNOTATION
from tests.support.serving import eventually


class Faults:
    """A part of `Stack`."""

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
        """Has the gateway send a deployed submission's requests elsewhere."""

        def set_ports(ports):
            for pod in pods:
                name = pod["metadata"]["name"]
                annotations = {"metadata": {"annotations": {PORT_ANNOTATION: ports[name]}}}
                self.cluster.call("PATCH", self.cluster.path(Resource.POD, name), annotations)
            time.sleep(1)  # For the gateway's pods to see it, which nothing shows.

        service = self.client.report(submission_id).service.name
        pods = self.cluster.find(Resource.POD, {KSERVE_SERVICE: service})
        before = {pod["metadata"]["name"]: pod["metadata"]["annotations"][PORT_ANNOTATION] for pod in pods}
        set_ports(dict.fromkeys(before, str(httpx.URL(url).port)))
        try:
            yield
        finally:
            set_ports(before)

    def failing(self, stages):
        """Has Postgres fail these tasks, by run id, as they begin. The product has no switch for that."""
        stage = f"'{json.dumps(stages)}'::json ->> (SELECT run_id FROM slipway_runs WHERE id = NEW.run)"
        return self.before_insert("slipway_stages", f"IF NEW.name = {stage} THEN RAISE 'an injected fault'; END IF")
