"""Airflow's API server with the plugin, in this process. Its ledger is in Postgres, and no task ever runs."""

import json
import sys
from contextlib import contextmanager

import httpx
import psycopg

from slipway.client import Client
from slipway.cluster.hub_tokens import SECRET_NAME
from slipway.settings import Settings
from tests.support.hub import TOKEN
from tests.support.memory import merged
from tests.support.serving import serving, serving_app
from tests.support.sites import keys_of
from tests.support.stack import Stack
from tests.support.trigger_rules import dags


@contextmanager
def cluster_of_one_secret():
    """Airflow's connection to a cluster that has the users' tokens, and refuses everything else."""

    def answer(exchange):
        if SECRET_NAME not in exchange.path:
            return exchange.reply(403, {"message": "Forbidden"})
        secret.update(merged(secret, json.loads(exchange.body or "{}")))
        return exchange.reply(200, secret)

    secret, named = {}, {"name": "stub"}
    with serving(answer) as url:
        config = {"current-context": "stub", "clusters": [named | {"cluster": {"server": url}}]}
        config["contexts"] = [named | {"context": {"cluster": "stub"}}]
        yield json.dumps({"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(config)}})


def airflows_s3(home):
    """Its connection to that MinIO."""
    granted = keys_of(home, "airflow", Settings())
    extra = {
        name.lower(): granted[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    }
    return json.dumps(
        {"conn_type": "aws", "extra": extra | {"endpoint_url": home.url("minio"), "region_name": "us-east-1"}}
    )


@contextmanager
def running_site(database_url, hub, cluster, monkeypatch):
    for name, value in {
        "AIRFLOW_API_APPS": "core",
        "AIRFLOW_CONN_SLIPWAY_LEDGER": database_url,
        "AIRFLOW_CONN_KUBERNETES_DEFAULT": cluster,
        "AIRFLOW_CONN_SLIPWAY_HUB": f'{{"conn_type": "generic", "password": "{TOKEN}"}}',
        "SLIPWAY_HUB_ENDPOINT": hub.url,
        "SLIPWAY_ADMINS": '["admin"]',
    }.items():
        monkeypatch.setenv(name, value)
    dags()
    from airflow.api_fastapi.main import app

    ended = []

    async def recording(scope, receive, send):
        try:
            await app(scope, receive, send)
        finally:
            ended.append((scope.get("path"), sys.exception()))

    with serving_app(recording) as url, Client(url, token=Site.token_as("admin", "ADMIN")) as client:
        yield Site(url, client, database_url, ended)


class Site:
    def __init__(self, url, client, database_url, ended):
        self.url, self.client, self._database_url = url, client, database_url
        self.ended = ended
        """The path of each request that has ended, and the exception that it let through, if any."""

    @staticmethod
    def token_as(user, role="USER", **options):
        from airflow.api_fastapi.app import get_auth_manager
        from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser

        return get_auth_manager().generate_jwt(SimpleAuthManagerUser(username=user, role=role), **options)

    def http_as(self, user, role="USER"):
        return httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.token_as(user, role)}"}, timeout=60
        )

    def client_as(self, user, role="USER"):
        return Client(self.url, token=self.token_as(user, role))

    def env_as(self, user, role="USER"):
        """For the command."""
        return {"SLIPWAY_AIRFLOW_URL": self.url, "SLIPWAY_AIRFLOW_TOKEN": self.token_as(user, role)}

    def sql(self, statement, values=None):
        with psycopg.connect(self._database_url, autocommit=True) as db:
            cursor = db.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    airflow = Stack.airflow


def every_route():
    """Each method and path of the plugin, with the path's parameters in braces."""
    from slipway.web.app import ROUTERS

    routes = [(prefix, route) for prefix, routers in ROUTERS.items() for router in routers for route in router.routes]
    return [(method, f"/slipway{prefix}{route.path}") for prefix, route in routes for method in route.methods]
