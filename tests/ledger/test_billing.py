"""Who pays for a shared service, and the charges that are stored."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import func, select, text

from slipway.accounts.usage import Period, PodLifetime, Span, Stay, divide, joined
from slipway.core.dags import SCALE_DAG
from slipway.ledger import reports
from slipway.ledger.accounts import billing, transfers, usage_queries
from slipway.ledger.serving import services
from slipway.ledger.tables import ChargeRow, PodRow, now
from slipway.serving.service import Replicas
from slipway.settings import Settings
from tests.support.ledger import SETTINGS, admit, deploy, new_run

START = datetime(2030, 1, 1, tzinfo=UTC)


def span(start, end):
    return Span(START + timedelta(seconds=start), START + timedelta(seconds=end))


def bills(pods, stays, in_use=None):
    paid = dict.fromkeys((each.submission_id for each in stays), 0)
    for charge in divide([(each, 1) for each in pods], stays, in_use or {}):
        paid[charge.submission_id] += charge.share * (charge.span.end - charge.span.start).total_seconds()
    return paid


def stay(name, least, most, during=span(0, 100)):  # noqa: B008
    return Stay(name, name, least, most, during)


def test_whoever_asked_for_more_replicas_pays_for_them_and_for_their_drain():
    stays = [stay("a", 1, 1), stay("b", 3, 3, span(0, 50)), stay("b", 1, 1, span(50, 100))]
    assert bills([span(0, 100), span(0, 60), span(0, 60)], stays) == {"a": 50, "b": 170}


def test_a_member_that_may_sleep_pays_only_while_it_is_in_use():
    assert bills([span(0, 100)], [stay("a", 0, 1), stay("b", 1, 1)], {"a": [span(10, 30)]}) == {"a": 10, "b": 90}
    assert bills([span(0, 100)] * 2, [stay("a", 0, 2), stay("b", 0, 2)], {"b": [span(0, 100)]}) == {"a": 0, "b": 200}


SPANS = st.builds(lambda start, length: span(start, start + length), st.integers(0, 50), st.integers(1, 50))


@given(
    st.lists(SPANS, max_size=5),
    st.lists(st.tuples(st.integers(0, 2), st.integers(2, 3), SPANS), min_size=1, max_size=3),
    st.lists(SPANS, max_size=3),
)
def test_every_second_is_paid_for_once(pods, asked, used):
    stays = [stay(str(number), *each) for number, each in enumerate(asked)]
    held = sum((each.end - each.start).total_seconds() for each in pods)
    assert sum(bills(pods, stays, {"0": joined(used)}).values()) == pytest.approx(held)


def served(ledger, *names):
    return [reports.submission_report(ledger, name).gpu_seconds.serve for name in names]


def test_a_neighbour_that_scales_leaves_ones_bill_alone_and_storing_the_charges_changes_none(ledger):
    for user in ("ada", "eve"):
        deploy(ledger, admit(ledger, user=user, submission_id=user, placement="shared"))
    services.scale(ledger, new_run(ledger, SCALE_DAG, "eve"), "eve", Replicas(min=3, max=3), SETTINGS)
    with ledger.writing() as db:
        for column in ("began_at", "ended_at"):
            db.execute(text(f"UPDATE slipway_stays SET {column} = {column} - interval '3 days'"))
    service, at = reports.submission_report(ledger, "ada").service.name, now()
    pods = [PodLifetime(str(n), service, "predictor", 1, at - timedelta(days=2), at) for n in range(3)]
    pods += [PodLifetime("past", service, "predictor", 1, at - timedelta(days=2, seconds=100), at - timedelta(days=2))]
    billing.record_pods(ledger, pods, at, None)
    since, day = (at - timedelta(days=3)).date(), 86_400
    before = usage_queries.usage(ledger, since, at.date(), Period.DAY)
    for _ in range(3):
        assert served(ledger, "ada", "eve") == [day + 50, 5 * day + 50]
        billing.store_charges(ledger, SETTINGS)
        billing.record_pods(ledger, pods, now(), None)  # A pod that has ended may be listed for long after.
    assert usage_queries.usage(ledger, since, at.date(), Period.DAY) == before
    with ledger.reading() as db:
        assert db.scalars(select(PodRow.uid).filter_by(is_billed=True)).all() == ["past"]
        assert db.scalar(select(func.sum(ChargeRow.seconds))) == pytest.approx(6 * day + 100 - 3 * 3600, abs=60)


def test_after_a_transfer_the_time_so_far_stays_on_the_old_owners_bill(ledger):
    deploy(ledger, admit(ledger, user="ada", submission_id="hers"))
    billing.record_pods(
        ledger, [PodLifetime("p", "hers", "predictor", 100, now() - timedelta(seconds=1000), None)], now(), None
    )
    transfers.transfer(ledger, "ada", "bob", "root", Settings(admins=["root"]))
    paid = {"ada": 0, "bob": 0}
    for row in usage_queries.usage(ledger, now().date() - timedelta(days=1), now().date(), Period.DAY):
        paid[row.developer_uid] += row.gpu_seconds.serve
    assert (paid["ada"] == pytest.approx(100_000, rel=0.01), 0 < paid["bob"] < 1000) == (True, True)
