"""Looks for what a sandbox leaks, and tidies it between tests."""

import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime

from slipway.client import Action
from slipway.cluster.api import Resource
from slipway.cluster.labels import ROLE, SUBMISSION, is_going, label
from slipway.cluster.workloads import Workloads
from slipway.ledger.database import Ledger
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import cleanup
from slipway.settings import Settings
from slipway.storage.s3 import S3Store


class Leaks:
    """A part of `Stack`."""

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
        kept += tuple(uri for (uri,) in self.sql("SELECT uri FROM slipway_suite_versions"))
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
        assert leaks == [], leaks
