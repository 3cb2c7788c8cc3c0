import csv
import io
from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.accounts.usage import GpuSeconds, Period, PodLifetime, Usage, as_csv
from slipway.cluster.objects.manifests import inspector_pod, quantizer_pod
from slipway.cluster.state.pods import lifetimes
from slipway.cluster.usage import record_usage
from slipway.ledger import reports
from slipway.ledger.accounts import billing, usage_queries
from slipway.settings import Settings
from tests.support.ledger import admit
from tests.support.plans import TICKET, small_plan

MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC)  # A Sunday.


def at(seconds):
    return MIDNIGHT + timedelta(seconds=seconds)


def pod(uid, start, end=None, role="predictor", gpus=1, owner="a"):
    return PodLifetime(uid, owner, role, gpus, at(start), None if end is None else at(end))


@pytest.fixture
def record(ledger):
    for name, developer in (("a", "ada"), ("b", None)):
        admit(ledger, submission_id=name, developer_uid=developer)
    return lambda seconds, *pods, of=None: billing.record_pods(ledger, pods, at(seconds), of)


def used(ledger, name="a"):
    return reports.submission_report(ledger, name).gpu_seconds


def test_a_pod_counts_once_however_often_it_is_seen_and_a_retrys_pod_counts_too(ledger, record):
    record(5, pod("first", 0, role="quantizer"))
    for seen in (20, 21, 99):
        record(
            seen, pod("first", 0, 10, "quantizer"), pod("second", 12, 19, "quantizer"), pod("x", 0, 9, owner="foreign")
        )
    record(6, pod("first", 0, role="quantizer"))  # A slow sweep's listing.
    assert used(ledger) == GpuSeconds(quantize=17, serve=0)


def test_a_running_pod_counts_until_now_and_one_that_vanished_until_about_then(ledger, record):
    record(100, pod("gone", 0, gpus=4), pod("running", 0, owner="b"))
    record(102, of="a")
    assert used(ledger).serve == 4 * 101
    assert used(ledger, "b").serve == pytest.approx((datetime.now(UTC) - MIDNIGHT).total_seconds(), abs=5)


def test_a_predictor_that_went_unwatched_counts_until_the_kubelet_stopped_it_and_it_had_drained(ledger, record):
    record(100, pod("scaled away", 0), pod("no event", 0, owner="b"))
    event = {"involvedObject": {"uid": "scaled away"}, "lastTimestamp": at(110).isoformat()}
    record_usage(SimpleNamespace(find=lambda *_: [event]), ledger, Settings(), [], at(400), None)
    assert (used(ledger).serve, used(ledger, "b").serve) == (pytest.approx(115, abs=1), 250)


def test_a_pod_is_split_among_the_periods_that_it_spans_in_utc(ledger, record):
    record(10**6, pod("long", -100, 86_400 + 50, gpus=2), pod("short", 5, 15, "quantizer", owner="b"))
    with ledger.engine.begin() as db:
        db.exec_driver_sql(f"ALTER DATABASE {ledger.engine.url.database} SET timezone = 'Pacific/Auckland'")
    ledger.engine.dispose()

    def rows(period, since=date(2026, 2, 1), until=date(2026, 3, 31), developer=None):
        found = usage_queries.usage(ledger, since, until, period, developer)
        return [
            (str(row.period)[5:], row.developer_uid, row.gpu_seconds.quantize + row.gpu_seconds.serve) for row in found
        ]

    assert rows(Period.MONTH) == [("03-01", "ada", 172_900), ("03-01", "portal", 10), ("02-01", "ada", 200)]
    assert rows(Period.WEEK, developer="ada") == [("03-02", "ada", 100), ("02-23", "ada", 173_000)]
    assert rows(Period.DAY, date(2026, 3, 1), date(2026, 3, 1)) == [("03-01", "ada", 172_800), ("03-01", "portal", 10)]


def test_a_lifetime_runs_from_placement_to_the_end_and_only_pods_with_gpus_have_one():
    build, ended = small_plan().builds[0], {"terminated": {"finishedAt": "2026-03-01T00:01:40Z"}}
    statuses = [
        {"phase": "Pending"},
        {"phase": "Pending", "startTime": "2026-03-01T00:00:00Z"},
        {"phase": "Failed", "startTime": "2026-03-01T00:00:00Z", "containerStatuses": [{"state": ended}]},
        {
            "phase": "Failed",
            "startTime": "2026-03-01T00:00:00Z",
            "conditions": [{"lastTransitionTime": "2026-03-01T00:00:30Z"}],
        },
    ]

    def seconds(manifest, settings=Settings()):  # noqa: B008
        pods = [manifest | {"status": status, "metadata": manifest["metadata"] | {"uid": "u"}} for status in statuses]
        return [
            each.ended_at and (each.ended_at - each.started_at).total_seconds() for each in lifetimes(pods, settings)
        ]

    on_cpu = quantizer_pod("p", build, "s3://b/k/", TICKET, Settings(quantizer_gpus=0))
    assert seconds(quantizer_pod("p", build, "s3://b/k/", TICKET, Settings())) == [None, 100, 30]
    assert seconds(on_cpu) == seconds(inspector_pod("p", small_plan(), "model", TICKET, Settings())) == []
    assert seconds(on_cpu, Settings(predictor_device="cpu")) == [None, 100, 30]


@given(st.text(st.sampled_from("=+-@ ,;\"'a1é\uff1d"), min_size=1))
def test_no_developers_name_becomes_a_formula_or_a_second_cell(name):
    row = Usage(developer_uid=name, period=date(2026, 3, 1), submissions=1, gpu_seconds=GpuSeconds(serve=2))
    [_, (cell, *rest)] = csv.reader(io.StringIO(as_csv([row])))
    assert (cell in (name, f"'{name}"), rest) == (True, ["2026-03-01", "1", "0", "2.0"])
    assert not cell.strip().startswith(tuple("=+-@\uff1d"))
