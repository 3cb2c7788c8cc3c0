"""Long waits. A trigger decides nothing. It wakes its task, which looks again."""

import asyncio
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from slipway.cluster.api import Resource
from slipway.cluster.checks import has_quota
from slipway.cluster.objects.manifests import quantizer_pod_name
from slipway.cluster.state.status import is_retrying_pull, judge_quantizer
from slipway.cluster.workloads import REMOVAL_TIMEOUT_S
from slipway.core.errors import SlipwayError
from slipway.core.ticket import Ticket
from slipway.ledger import reports
from slipway.ledger.evals.evaluations import EvalJob
from slipway.ledger.serving import canary_queries
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import BuildState
from slipway.provider.evals import evaluate
from slipway.provider.hooks import PlatformHook
from slipway.serving.canary import CanaryState
from slipway.submission.status import Status

# A trigger waits out an outage this long, so that it does not cost the task a retry.
_OUTAGE_S = 30


class PollingTrigger(BaseTrigger):
    executor: ThreadPoolExecutor | None = None
    """Without one of its own, it shares the triggerer's few threads."""

    def __init__(self, ticket: dict[str, Any], **arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ticket = Ticket.model_validate(ticket)
        self.arguments = arguments

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {"ticket": self.ticket.model_dump(), **self.arguments}

    @cached_property
    def hook(self) -> PlatformHook:
        return PlatformHook()

    @abstractmethod
    def is_due(self) -> bool:
        """Blocks, so it runs in a thread."""

    async def run(self) -> AsyncIterator[TriggerEvent]:
        last_answer = time.monotonic()
        while True:
            try:
                if await sync_to_async(self.is_due, thread_sensitive=False, executor=self.executor)():
                    break
                last_answer = time.monotonic()
            except SlipwayError as error:
                if not error.retryable or time.monotonic() - last_answer > _OUTAGE_S:
                    break
                self.log.warning("%s", error.message)
            await asyncio.sleep(self.hook.settings.poll_s)
        yield TriggerEvent(True)


class ServiceTrigger(PollingTrigger):
    """Until the service is ready, or cannot be. Arguments: `name`, `running_s`, `since`."""

    def is_due(self) -> bool:
        return self.hook.workloads_of(self.ticket).service_state(**self.arguments).known


class RemovalTrigger(PollingTrigger):
    """Until the attempt's pods and service are gone, or should be. Argument: `since`, a Unix time."""

    def is_due(self) -> bool:
        late: bool = time.time() > self.arguments["since"] + REMOVAL_TIMEOUT_S
        return late or self.hook.workloads_of(self.ticket).remove()


class BuildTrigger(PollingTrigger):
    """Until another run's pod has made the build, or has left it to be taken over. Argument: `kind`."""

    def is_due(self) -> bool:
        ledger, kind = self.hook.ledger, self.arguments["kind"]
        is_open = submission_queries.lease_is_open(ledger, self.ticket, kind)
        build = submission_queries.builds_of(ledger, self.ticket)[kind]
        if build.state is BuildState.COMPLETE:
            return True
        pod = self.hook.cluster.get(Resource.POD, quantizer_pod_name(build.id))
        return is_open if pod is None else pod.get("status", {}).get("phase") == "Succeeded"


class PullTrigger(PollingTrigger):
    """Until a quantizer's image is pulled, or will not be. Argument: `name`.

    The Kubernetes provider's own trigger would wake the task at every failed pull.
    """

    def is_due(self) -> bool:
        pod = self.hook.cluster.get(Resource.POD, self.arguments["name"])
        return not (pod and is_retrying_pull(pod)) or judge_quantizer(pod, datetime.now(UTC), self.hook.settings).known


class QuotaTrigger(PollingTrigger):
    """Until the namespace's quota has room. Arguments: `resource`, `manifest`, and `until`, a Unix time."""

    def is_due(self) -> bool:
        submission_queries.live_submission(self.hook.ledger, self.ticket)  # Raises if the run was cancelled meanwhile.
        late: bool = time.time() > self.arguments["until"]
        return late or has_quota(self.hook.cluster, Resource[self.arguments["resource"]], self.arguments["manifest"])


class ReplicasTrigger(PollingTrigger):
    """Until the submission's service has the replicas that were asked for. Argument: `until`, a Unix time."""

    def is_due(self) -> bool:
        late: bool = time.time() > self.arguments["until"]
        return late or self.hook.workloads_of(self.ticket).has_its_replicas()


class RedeployTrigger(PollingTrigger):
    """Until the submission is no longer being deployed. Argument: `run_id`, of the run that was started for it."""

    def is_due(self) -> bool:
        run = reports.run_report(self.hook.ledger, self.arguments["run_id"])
        row = submission_queries.submission_row(self.hook.ledger, str(self.ticket.submission_id))
        return all(each is not None and each.status is not Status.PENDING for each in (run, row))


class CanaryTrigger(PollingTrigger):
    """Until the run's canary has a step to take, or has been ended by another run."""

    def is_due(self) -> bool:
        canary, step = canary_queries.look(self.hook.ledger, self.ticket.run, self.hook.settings)
        return bool(step) or canary is None or canary.state is not CanaryState.RUNNING


class EvaluationTrigger(PollingTrigger):
    """Goes on asking a suite's cases, until all are answered or it fails. Arguments: `job`, `user`."""

    def __init__(self, ticket: dict[str, Any], **arguments: Any) -> None:
        super().__init__(ticket, **arguments)
        self._is_stopped = threading.Event()

    def is_due(self) -> bool:
        job = EvalJob.model_validate(self.arguments["job"])
        evaluate(self.hook, job, self.arguments["user"], self._is_stopped.is_set)
        return True

    async def run(self) -> AsyncIterator[TriggerEvent]:
        self.executor = ThreadPoolExecutor(1, "slipway-suite")
        work = asyncio.ensure_future(anext(super().run()))
        try:
            # Cancelling the work itself would wait for its thread, which would not know to stop.
            yield await asyncio.shield(work)
        finally:
            self._is_stopped.set()
            self.executor.shutdown(wait=False)
