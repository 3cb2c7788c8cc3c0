"""The platform's services, reached through Airflow's connections."""

import os
from functools import cache, cached_property

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from sqlalchemy import URL

from slipway.cluster.api import Cluster
from slipway.cluster.workloads import Workloads
from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.hub.hub_repo import HubRepo
from slipway.ledger.database import Ledger
from slipway.settings import Settings
from slipway.storage.s3 import CLIENT_CONFIG, S3Store, encryption_arguments, storage_errors


@cache
def _ledger(url: URL, _process: int) -> Ledger:
    """One pool for each process: connections do not survive a fork."""
    return Ledger(url)


class PlatformHook(BaseHook):
    """Connects to nothing until it is asked to."""

    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__()
        self.settings = settings or Settings.load()

    @cached_property
    def ledger(self) -> Ledger:
        if not (found := self._optional(self.settings.ledger_conn_id)):
            message = f"Airflow has no connection {self.settings.ledger_conn_id}."
            raise SlipwayError(Code.INTERNAL_ERROR, message, "Add it: a Postgres connection, for the ledger.")
        options = {key: str(value) for key, value in found.extra_dejson.items() if key.startswith(("ssl", "options"))}
        url = URL.create("postgresql", found.login, found.password, found.host, found.port, found.schema, options)
        return _ledger(url, os.getpid())

    @cached_property
    def cluster(self) -> Cluster:
        try:
            client = KubernetesHook(conn_id=self.settings.kubernetes_conn_id).api_client
        except Exception as error:  # Each way of configuring it fails in its own way.
            message = f"The connection {self.settings.kubernetes_conn_id} gives no Kubernetes client: {error}."
            raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Correct the connection.") from error
        return Cluster(client, self.settings.namespace)

    def workloads_of(self, ticket: Ticket) -> Workloads:
        return Workloads(self.cluster, self.ledger, ticket, self.settings)

    @cached_property
    def s3(self) -> S3Hook:
        return self._s3_hook(self.settings.s3_endpoint_url)

    @cached_property
    def s3_for_users(self) -> S3Hook:
        """It signs addresses that work from their machines."""
        return self._s3_hook(self.settings.s3_public_url) if self.settings.s3_public_url else self.s3

    def _s3_hook(self, url: str | None) -> S3Hook:
        settings = self.settings
        hook = S3Hook(
            settings.aws_conn_id,
            region_name=settings.s3_region,
            config=CLIENT_CONFIG,
            extra_args=encryption_arguments(settings),
        )
        hook.conn_config.endpoint_url = url or hook.conn_config.endpoint_url
        return hook

    @property
    def buckets(self) -> list[str]:
        return list(dict.fromkeys((self.settings.model_bucket, self.settings.reward_bucket)))

    def store(self, uri: str) -> S3Store:
        with storage_errors("S3"):
            return S3Store(self.s3.get_conn(), uri, self.settings)

    @cached_property
    def hub_token(self) -> str | None:
        found = self._optional(self.settings.hub_conn_id)
        return found.password if found else None

    def open_repo(self, name: str, revision: str) -> HubRepo:
        return HubRepo(name, revision, endpoint=self.settings.hub_endpoint, token=self.hub_token)

    def _optional(self, conn_id: str) -> Connection | None:
        try:
            return self.get_connection(conn_id)
        except AirflowNotFoundException:
            return None
