from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from slipway.core.dags import SCALE_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports
from slipway.ledger.serving import services
from slipway.ledger.submissions import progress, submission_queries
from slipway.planning.plan import Size
from slipway.serving.service import Replicas, default_replicas
from slipway.settings import Settings
from tests.support.ledger import admit, clean_up, code_of, deploy, new_run, withdraw
from tests.support.plans import small_plan

QUOTAS = Settings(max_gpus_per_developer=4, max_gpus=6)


def reserve(ledger, gpus=1, **fields):
    ticket = admit(ledger, **fields)
    plan = small_plan(submission_queries.live_submission(ledger, ticket).content)
    progress.pin_plan(ledger, ticket, plan.model_copy(update={"service_size": Size(gpus, 1, 1, 1)}), ())
    services.reserve(ledger, ticket, QUOTAS)
    return ticket


def scale(ledger, ticket, most, run=None, settings=QUOTAS):
    services.scale(ledger, run or new_run(ledger, SCALE_DAG), ticket.submission_id, Replicas(max=most), settings)
    return reports.submission_report(ledger, ticket.submission_id).replicas.max


def test_a_quota_counts_the_gpus_of_the_most_replicas_for_each_developer_and_overall(ledger):
    first = reserve(ledger, gpus=2, max_replicas=2, developer_uid="ada")
    assert code_of(lambda: reserve(ledger, developer_uid="ada")) is Code.QUOTA_EXCEEDED
    reserve(ledger, min_replicas=2)
    assert code_of(lambda: reserve(ledger, developer_uid="bo")) is Code.NO_CAPACITY
    clean_up(ledger, withdraw(ledger, first))
    reserve(ledger, gpus=4, developer_uid="ada")
    assert (
        code_of(lambda: reserve(ledger, submission_id=first.submission_id, max_replicas=2, developer_uid="ada"))
        is Code.QUOTA_EXCEEDED
    )


def test_submissions_that_race_never_pass_a_quota_together(ledger):
    def fits(_):
        with suppress(SlipwayError):
            return reserve(ledger)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(fits, range(8))))) == 4


def test_scaling_is_held_to_the_quota_and_the_last_request_wins_and_outlives_a_redeploy(ledger):
    ticket, older = deploy(ledger, reserve(ledger, gpus=2, submission_id="a")), new_run(ledger, SCALE_DAG)
    assert [code_of(lambda most=most: scale(ledger, ticket, most)) for most in (3, 9, 0)] == [
        Code.QUOTA_EXCEEDED,
        *[Code.INVALID_SUBMISSION] * 2,
    ]
    assert scale(ledger, ticket, 4, settings=Settings()) == 4
    assert scale(ledger, ticket, 3) == 3  # Still over the quota, but less so.
    assert scale(ledger, ticket, 2) == 2
    assert code_of(lambda: scale(ledger, ticket, 1, older)) is Code.CANCELLED
    clean_up(ledger, withdraw(ledger, ticket, keep_builds=True))
    services.reserve(ledger, admit(ledger, submission_id="a"), QUOTAS)
    assert str(reports.submission_report(ledger, "a").replicas) == "1 to 2 asked for"


@given(*[st.integers(1, 9)] * 2, *[st.none() | st.integers(1, 9)] * 2)
def test_replicas_that_are_given_win_over_the_platforms(our_min, our_max, least, most):
    found = default_replicas(Settings(min_replicas=our_min, max_replicas=our_max)).overridden(least, most)
    assert 1 <= found.min <= found.max
    assert least in (None, found.min)
    assert most in (None, found.max) or most < least


def test_scaling_warns_of_a_range_that_only_cpu_use_can_drive_as_preflight_does(ledger):
    ticket = deploy(ledger, admit(ledger))

    def warnings_at(most, **platform):
        scale(ledger, ticket, most, settings=Settings(**platform))
        return [each.code for each in reports.submission_report(ledger, ticket.submission_id).warnings]

    assert [warnings_at(8), warnings_at(4), warnings_at(1)] == [["scales_on_cpu"], ["scales_on_cpu"], []]
    assert warnings_at(8, prometheus_url="http://prometheus") == []
