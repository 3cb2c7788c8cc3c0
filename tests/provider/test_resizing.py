"""`inspect` sizes the service by the cache that vLLM planned in the pod."""

from types import SimpleNamespace

import pytest

from slipway.core.errors import Code
from slipway.ledger.serving import services
from slipway.ledger.submissions import builds, progress, submission_queries
from slipway.planning.sizing import GIB, pin_sizes
from slipway.provider.operators.build_pods import InspectOperator
from slipway.settings import Settings
from tests.support.ledger import admit, code_of
from tests.support.plans import cache_need, small_plan

SETTINGS = Settings(max_gpus_per_developer=2)


def inspected(ledger, cache_gib, **fields):
    ticket = admit(ledger, developer_uid="ada", **fields)
    plan = small_plan(submission_queries.live_submission(ledger, ticket).content)
    plan = plan.model_copy(update={"builds": (plan.builds[0].model_copy(update={"max_parallel": 8}),)})
    progress.pin_plan(ledger, ticket, pin_sizes(plan, SETTINGS), ())
    builds.claim_builds(ledger, ticket, SETTINGS)
    services.reserve(ledger, ticket, SETTINGS)
    lines = [cache_need(gpus, cache_gib * GIB // gpus).as_log_line() for gpus in (1, 2, 4, 8)]
    log = "\n".join(["vLLM accepts it", *lines, "transformers loads it"])
    cluster = SimpleNamespace(get=lambda *_: {"kind": "Pod"}, log=lambda *_, **__: log, delete=lambda *_: None)
    operator = InspectOperator(task_id="inspect", kind="model")
    operator.await_end = lambda *_: SimpleNamespace(error=None)
    run = SimpleNamespace(cluster=cluster, ledger=ledger, ticket=ticket, settings=SETTINGS)
    operator.advance(run, SimpleNamespace(id="build"), had_pod=True)
    return submission_queries.live_submission(ledger, ticket)


def test_a_cache_that_needs_a_second_gpu_gets_it_and_is_charged_for_it(ledger):
    row = inspected(ledger, 100)
    assert (row.plan.service_size.gpus, row.reserved_gpus) == (2, 2)


def test_so_does_the_shared_service_that_is_made_for_it(ledger):
    assert inspected(ledger, 100, placement="shared").service.pool.size.gpus == 2


@pytest.mark.parametrize(("cache_gib", "code"), [(200, Code.QUOTA_EXCEEDED), (1000, Code.TOO_LARGE)])
def test_one_that_cannot_have_its_gpus_is_refused_before_any_is_used(ledger, cache_gib, code):
    assert code_of(lambda: inspected(ledger, cache_gib)) is code
